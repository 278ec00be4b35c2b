package control

import (
	"context"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// InjectError makes the next send request that the QP executes complete with
// the given syndrome and vendor syndrome, and move no data. The QP then fails
// as it would after a real error.
func InjectError(qpn uint32, syndrome, vendor uint8) error {
	_, err := call(Request{Verb: VerbInject, QPN: qpn, Syndrome: syndrome, Vendor: vendor})
	return err
}

// Fatal stops card 0 dead. The driver notices at its next health poll, within
// about three seconds, raises the fatal event, and removes and restarts the device.
func Fatal() error {
	_, err := call(Request{Verb: VerbFatal})
	return err
}

// AwaitRestart returns once the driver has begun to restart the device after
// [Fatal]. The guest's command mlx5-up then waits for the port.
func AwaitRestart(ctx context.Context) error {
	for {
		if reply, err := call(Request{Verb: VerbHalted}); err != nil || !reply.Halted {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("ConnectX model: the driver has not restarted the device: %w", ctx.Err())
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// SetDelay switches delayed execution on or off, and returns the former setting.
func SetDelay(on bool) (was bool, err error) {
	reply, err := call(Request{Verb: VerbDelay, On: on})
	return reply.WasOn, err
}

// StartRecording keeps the WQEs of a QP, or of [AllQPs] including future ones.
func StartRecording(qpn uint32) error {
	_, err := call(Request{Verb: VerbRecord, QPN: qpn, On: true})
	return err
}

// StopRecording undoes StartRecording with the same argument. What was recorded stays.
func StopRecording(qpn uint32) error {
	_, err := call(Request{Verb: VerbRecord, QPN: qpn})
	return err
}

// TakeRecording returns and forgets what was recorded for a QP, which may be destroyed by now.
func TakeRecording(qpn uint32) (Recording, error) {
	reply, err := call(Request{Verb: VerbRecorded, QPN: qpn})
	return reply.Recording, err
}

// Counters returns the counts of one QP, or of [AllQPs], the kernel's included.
func Counters(qpn uint32) (Counts, error) {
	reply, err := call(Request{Verb: VerbCounters, QPN: qpn})
	return reply.Counts, err
}

// TakeMisuse returns and forgets the misuse reports, so that they do not fail the run.
func TakeMisuse() ([]string, error) {
	reply, err := call(Request{Verb: VerbMisuse})
	return reply.Misuse, err
}

// PathOf returns the path of an RC or UC QP that is connected now.
func PathOf(qpn uint32) (Path, error) {
	reply, err := call(Request{Verb: VerbPath, QPN: qpn})
	if err != nil {
		return Path{}, err
	}
	return reply.Paths[0], nil
}

// TakePaths returns and forgets the path of every RC and UC QP that was connected
// since the last call, oldest first. The QPs may be destroyed by now. One that only
// receives has no timeout or retry count. The model keeps at least the last 10,000.
func TakePaths() ([]Path, error) {
	reply, err := call(Request{Verb: VerbPaths})
	return reply.Paths, err
}

// Regions returns the regions that are registered now, by all processes, in the order of their keys.
func Regions() ([]Region, error) {
	reply, err := call(Request{Verb: VerbRegions})
	return reply.Regions, err
}

// RelaxedOrdering reports whether the region with a local or remote key has relaxed ordering.
func RelaxedOrdering(key uint32) (bool, error) {
	regions, err := Regions()
	if err != nil {
		return false, err
	}
	for _, region := range regions {
		if region.Key == key {
			return region.RelaxedOrdering, nil
		}
	}
	return false, fmt.Errorf("ConnectX model: no region has the key %#x", key)
}

// UARs returns how many UARs of a card are allocated, the kernel's included.
func UARs(card int) (int, error) {
	reply, err := call(Request{Verb: VerbUARs, Card: card})
	return reply.Number, err
}

// LimitUARs sets how many UARs each card gives out, as the flag --uars does, and
// returns the former limit. Zero lifts the limit.
func LimitUARs(limit int) (was int, err error) {
	reply, err := call(Request{Verb: VerbLimitUARs, Number: limit})
	return reply.Number, err
}

// SetPartitions replaces the partition table of a card's InfiniBand port, as a subnet
// manager does. The kernel hears of it by an event, so its own copy, in sysfs, follows later.
func SetPartitions(card int, pkeys ...uint16) error {
	_, err := call(Request{Verb: VerbPartitions, Card: card, PKeys: pkeys})
	return err
}

// SetLink pulls the cable of a card's InfiniBand port, or puts it back. The kernel hears of it by an event.
func SetLink(card int, up bool) error {
	_, err := call(Request{Verb: VerbLink, Card: card, On: up})
	return err
}

// Corrupt has a card change one byte in the nth long message that it sends or writes from now on, without any error.
// Zero withdraws the order. The result says whether an earlier order was still waiting for its message.
func Corrupt(card, n int) (wasWaiting bool, err error) {
	reply, err := call(Request{Verb: VerbCorrupt, Card: card, Number: n})
	return reply.WasOn, err
}

func call(request Request) (reply Reply, err error) {
	reply, err = pci.Call[Reply](PortName, request)
	if err != nil {
		return Reply{}, fmt.Errorf("ConnectX model: %s: %w", request.Verb, err)
	}
	return reply, nil
}
