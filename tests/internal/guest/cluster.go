package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/pureverbs/pureverbs/internal/test/testbed/cluster"
)

// errPowerCut ends a boot without failing it.
var errPowerCut = errors.New("the power was cut")

// A clusterRun is one run of a job on several hosts.
type clusterRun struct {
	job         *Job
	layout      cluster.Layout
	kvm         bool
	switches    []*ethernetSwitch // the management network's, then each rail's
	coordinator *cluster.Coordinator
	printing    sync.Mutex // one host at a time writes lines
}

// runCluster returns the highest status of all hosts.
func (j *Job) runCluster(ctx context.Context) (int, error) {
	layout := cluster.Layout{Size: j.config.Hosts, Rails: j.config.Rails}
	r := &clusterRun{job: j, layout: layout, kvm: j.usesKVM(ctx), coordinator: cluster.NewCoordinator(layout)}
	for range 1 + layout.Rails {
		r.switches = append(r.switches, newEthernetSwitch())
	}
	for name, text := range clusterCommands {
		if err := os.WriteFile(filepath.Join(j.dir, "bin", name), []byte(text), 0o755); err != nil {
			return 0, err
		}
	}
	if err := j.writeScripts(clusterMachine(layout)); err != nil {
		return 0, err
	}
	ctx, stop := j.withTimeLimit(ctx)
	defer stop()

	var hosts sync.WaitGroup
	statuses, faults := make([]int, layout.Size), make([]error, layout.Size)
	for rank := range layout.Size {
		hosts.Go(func() { statuses[rank], faults[rank] = r.runHost(ctx, rank) })
	}
	hosts.Wait()
	worst := 0
	if r.coordinator.Failed() { // perhaps on a host that has lost its power since
		worst = 1
	}
	for rank, fault := range faults {
		worst = max(worst, statuses[rank])
		if fault != nil {
			faults[rank] = fmt.Errorf("%s: %w", layout.Name(rank), fault)
		}
	}
	return worst, errors.Join(faults...)
}

// runHost boots a host, and again whenever the others need it after a power cut.
func (r *clusterRun) runHost(ctx context.Context, rank int) (int, error) {
	for {
		status, wasCut, err := r.bootHost(ctx, rank)
		if err != nil || !wasCut {
			r.coordinator.Ended(rank, err != nil || status != 0)
			return status, err
		}
		if !r.coordinator.AwaitPower(rank) {
			return 0, nil
		}
	}
}

func (r *clusterRun) bootHost(ctx context.Context, rank int) (status int, wasCut bool, err error) {
	ctx, cut := context.WithCancelCause(ctx)
	defer cut(nil)
	m := clusterMachine(r.layout)
	m.kernelArgs = []string{fmt.Sprint("RANK=", rank)}
	var peripherals sync.WaitGroup // each ends once the machine's end of its socket is closed
	defer peripherals.Wait()
	defer func() { closeFiles(m.files) }()
	for network, ethernet := range r.switches {
		cable, err := m.addCard(rank, network)
		if err != nil {
			return 0, false, err
		}
		peripherals.Go(func() { ethernet.serve(cable) })
	}
	control, err := m.addControlPort()
	if err != nil {
		return 0, false, err
	}
	peripherals.Go(func() { r.coordinator.Serve(rank, control, func() { cut(errPowerCut) }) })

	prefix := r.layout.Name(rank) + ": "
	output := &linePrefixer{to: r.job.config.Output, prefix: prefix, mu: &r.printing}
	defer output.flush()
	b := boot{machine: m, kernel: r.job.kernels[rank%len(r.job.kernels)], kvm: r.kvm, output: output}
	if r.job.config.Console != nil {
		b.console = &linePrefixer{to: r.job.config.Console, prefix: prefix, mu: &r.printing}
	}
	// The others may still be talking to this host's kernel, or to programs that its command left behind.
	b.linger = func(status int) {
		output.flush()
		r.coordinator.Ended(rank, status != 0)
		r.coordinator.AwaitEnd()
	}
	status, err = r.job.boot(ctx, b)
	return status, errors.Is(context.Cause(ctx), errPowerCut), err
}
