package guest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"
)

// awaitFunction defines "await COMMAND...", which waits until the command succeeds.
const awaitFunction = `await() {
	tries=0
	until "$@"; do
		[ $((tries += 1)) -lt 1000 ] || { echo "gave up waiting for: $*"; return 1; }
		sleep 0.02
	done
}`

// mainScript runs as process 1 on the guest's root. The command writes to a
// pipe, because the port can be opened only once, and only by root. The exit
// status follows its output, so the host knows that it has seen all of it even
// if the command has left children behind.
const mainScript = `set -e
. ` + jobMount + `/environment
` + awaitFunction + `
ulimit -l unlimited
ulimit -n 1048576
echo 0 >/proc/sys/net/ipv6/conf/all/accept_dad
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
# Every C program would load all of rdma-core's providers, which is slow in an emulator.
for driver in /etc/libibverbs.d/*; do
	case $driver in */rxe.* | */"$kind".*) ;; *) set -- "$@" "$driver" ;; esac
done
rm -f "$@"
ip link set lo up
. ` + jobMount + `/setup
. ` + jobMount + `/paths
cd "$work"
port_exists() { set -- /dev/vport*p1; [ -e "$1" ] && port=$1; }
await port_exists
mkfifo -m 666 /run/output
cat /run/output >$port &
exec 3>/run/output
set +e
/bin/sh ` + jobMount + `/command </dev/null >&3 2>&3 3>&-
status=$?
sync
printf '\0%s%03d' "$token" $status >&3
wait
`

// writeScripts puts what mainScript reads into the job's directory.
func (j *Job) writeScripts(m *machine) error {
	environment := shellWords(
		"PATH="+jobMount+"/bin:/usr/sbin:/usr/bin:/sbin:/bin:"+os.Getenv("PATH"),
		"HOME=/run/tmp",
		"TMPDIR=/run/tmp",
		"PUREVERBS_TEST_DEVICES="+strings.Join(m.devices, ","),
		"PUREVERBS_TEST_ADDRS="+strings.Join(m.addrs, ","),
	)
	for name, text := range map[string]string{
		"main":        mainScript,
		"environment": "export " + environment + "\ntoken=" + j.token + "\nkind=" + j.config.Device,
		"paths":       "work=" + shellWords(j.config.Dir) + "\ncheckout=" + shellWords(j.checkout),
		"setup":       m.setup,
		"command":     j.script,
	} {
		if err := os.WriteFile(filepath.Join(j.dir, name), []byte(text+"\n"), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// A boot is one life of one guest.
type boot struct {
	machine *machine
	kernel  *kernel
	kvm     bool
	output  io.Writer
	console io.Writer        // may be nil
	linger  func(status int) // if set, the guest outlives its command until this returns
}

func (j *Job) withTimeLimit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, j.config.Timeout, fmt.Errorf("%w after %v", ErrTimeout, j.config.Timeout))
}

// bootAlone runs the job on m, as its only host.
func (j *Job) bootAlone(ctx context.Context, m *machine, kvm bool) (int, error) {
	defer closeFiles(m.files)
	if err := j.writeScripts(m); err != nil {
		return 0, err
	}
	return j.boot(ctx, boot{machine: m, kernel: j.kernels[0], kvm: kvm, output: j.config.Output, console: j.config.Console})
}

// boot runs the scripts in the job's directory, and returns when QEMU has ended.
func (j *Job) boot(ctx context.Context, b boot) (int, error) {
	m := b.machine
	initramfs, err := b.kernel.initramfs(ctx, j.cache, j.root, m.modules)
	if err != nil {
		return 0, err
	}
	stream, streamEnd, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer closeFiles([]*os.File{stream, streamEnd})

	ctx, stop := j.withTimeLimit(ctx)
	defer stop()
	qemu := hostCommand(ctx, "", architectures[j.config.Arch].qemu, j.qemuArgs(b, initramfs, firstFile+len(m.files))...)
	qemu.ExtraFiles = append(qemu.ExtraFiles, m.files...)
	qemu.ExtraFiles = append(qemu.ExtraFiles, streamEnd)
	var console bytes.Buffer
	qemu.Stdout = &console
	if b.console != nil {
		qemu.Stdout = io.MultiWriter(&console, b.console)
	}
	qemu.Stderr = qemu.Stdout
	qemu.SysProcAttr = dieWithParent()
	runtime.LockOSThread() // keeps QEMU's parent thread alive
	defer runtime.UnlockOSThread()
	if err := qemu.Start(); err != nil {
		return 0, errors.Join(context.Cause(ctx), err)
	}
	closeFiles(qemu.ExtraFiles)

	status, err := copyUntilStatus(b.output, stream, j.token)
	switch cause := context.Cause(ctx); {
	case err == nil && b.linger != nil:
		b.linger(status)
	case errors.Is(cause, errPowerCut):
		err = nil
	case errors.Is(err, errNoStatus) && cause != nil:
		err = cause
	}
	stop()
	_ = qemu.Wait() // killed just now, or its last words are on the console
	return status, verdict(console.String(), err)
}

func closeFiles(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}

func (j *Job) usesKVM(ctx context.Context) bool {
	return j.config.Arch == hostArch && !j.config.Emulate && !j.config.CountInstructions && j.kvmWorks(ctx)
}

// kvmWorks reports whether a guest boots under KVM. Inside another virtual
// machine /dev/kvm may open and still run no kernel, so the first call tries.
func (j *Job) kvmWorks(ctx context.Context) bool {
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return false
	}
	device.Close()
	const works = "works\n"
	path := filepath.Join(j.cache, "kvm")
	_ = cached(j.cache, path, func(path string) error { // without a verdict, emulate
		probe := *j
		probe.script = "true"
		probe.config = Config{Dir: j.config.Dir, Timeout: 10 * time.Second, Output: io.Discard}
		m, err := startRXE(probe.config)
		if err := errors.Join(err, probe.config.complete()); err != nil {
			return err
		}
		result := works
		if _, err := probe.bootAlone(ctx, m, true); err != nil {
			result = err.Error() + "\n"
		}
		return errors.Join(ctx.Err(), os.WriteFile(path, []byte(result), 0o644))
	})
	result, _ := os.ReadFile(path)
	return string(result) == works
}
