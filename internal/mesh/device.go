package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Each member uses one device. If a member's address belongs to no device, the members look for a rail, a network that
// they all share. The lowest rank collects the others' offers of ports and picks its own device, and each other member
// then takes the device that reaches that one. job_device.go has the choice for members without a list of addresses.

// keepDevice stands in for giving back a device that is the caller's.
func keepDevice() error { return nil }

// device returns this member's device, and the function that gives it back.
func (c Config) device(ctx context.Context) (device *uverbs.Device, giveBack func() error, err error) {
	if c.Device != nil {
		return c.Device, keepDevice, nil
	}
	own, err := routing.LookUp(ctx, c.Members[c.Rank])
	if err != nil {
		return nil, nil, fmt.Errorf("look up this member's address: %w", err)
	}
	for _, addr := range own.Addrs {
		if listed, found := routing.DeviceWith(kernel.Host(), addr); found && !c.MeetOverTCP {
			device, giveBack, err = session.BorrowDevice(listed.Name, nil)
			if !errors.Is(err, uverbs.ErrUnsupported) {
				return device, giveBack, err
			}
		}
	}
	name, err := c.agreeOnDevice(ctx)
	if err != nil {
		return nil, nil, err
	}
	return session.BorrowDevice(name, nil)
}

func (c Config) agreeOnDevice(ctx context.Context) (name string, err error) {
	names, err := session.UsableDevices(c.lane())
	if err != nil {
		return "", err
	}
	if len(names) == 1 || len(c.Members) == 1 {
		return names[0], nil
	}
	ranks := slices.Sorted(maps.Keys(c.Members))
	choice := &railChoice{awaited: ranks[1:], worst: map[string]session.Rating{}, chosen: make(chan string, 1)}
	listening := c.lane()
	listening.Narrow = func([]byte, map[string]session.Rating) ([]string, error) { return nil, errChoosing }
	listening.Accept = func(context.Context, *session.Conn) ([]byte, error) { return nil, errChoosing }
	if c.Rank == ranks[0] {
		listening.Narrow, listening.Accept = choice.narrow, choice.settle
	}
	listener, err := listen(c.Members[c.Rank], listening)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, listener.Close()) }()
	if c.Rank == ranks[0] {
		return choice.await(ctx, c.Members)
	}
	return c.follow(ctx, ranks[0])
}

var errChoosing = fault.Explain(session.ErrTryAgain, "it is still choosing its device")

// A railChoice is the lowest rank's search for the device that reaches all the others best.
type railChoice struct {
	mu      sync.Mutex
	awaited []int                     // the ranks that have not made an offer
	worst   map[string]session.Rating // each device's lowest rating of any member
	last    int                       // the rank that dialed last
	chosen  chan string
}

// awaitingFormat is the reason for a rejection. Dialers parse it to name the missing member, so it must not change.
const awaitingFormat = "it waits for member %d, to choose a device that reaches all"

// awaitedBy returns the rank that the lowest member still waits for, if err is its rejection for that reason.
func awaitedBy(err error) (rank int, found bool) {
	rejected, is := errors.AsType[*session.RejectError](err)
	if !is {
		return 0, false
	}
	_, err = fmt.Sscanf(rejected.Reason, awaitingFormat, &rank)
	return rank, err == nil
}

// narrow is the listener's Narrow hook. Once every member has dialed, it allows the devices whose worst rating is the best.
func (r *railChoice) narrow(peerData []byte, devices map[string]session.Rating) ([]string, error) {
	theirs, err := parseGreeting(peerData)
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.Index(r.awaited, theirs.from); i >= 0 {
		r.awaited, r.last = slices.Delete(r.awaited, i, i+1), theirs.from
		for name, rating := range devices {
			if worst, rated := r.worst[name]; !rated || rating < worst {
				r.worst[name] = rating
			}
		}
	}
	if len(r.awaited) > 0 {
		return nil, fault.Explain(session.ErrTryAgain, awaitingFormat, r.awaited[0])
	}
	best := slices.Max(slices.Collect(maps.Values(r.worst)))
	return slices.DeleteFunc(slices.Collect(maps.Keys(r.worst)), func(name string) bool { return r.worst[name] < best }), nil
}

// settle is the listener's Accept hook, and chooses the device of the first connection that works.
// It rejects that connection too, so that its dialer tries again once the mesh itself listens.
func (r *railChoice) settle(_ context.Context, conn *session.Conn) ([]byte, error) {
	select {
	case r.chosen <- conn.Domain().Device().Name():
	default:
	}
	return nil, errChoosing
}

func (r *railChoice) await(ctx context.Context, members map[int]string) (string, error) {
	select {
	case name := <-r.chosen:
		return name, nil
	case <-ctx.Done():
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.awaited) > 0 {
		return "", notJoined(r.awaited[0], members[r.awaited[0]], ctx.Err(), "")
	}
	return "", notJoined(r.last, members[r.last], ctx.Err(), "; every member has dialed, but no RDMA path to one worked; see their errors")
}

// follow returns the device that reaches the member of rank lowest.
func (c Config) follow(ctx context.Context, lowest int) (name string, err error) {
	config := c.lane()
	config.UserData = greeting{from: c.Rank, to: lowest, lanes: cmp.Or(c.Lanes, 1), incarnation: 1}.bytes()
	var obstacle error
	for pause := firstPause; ctx.Err() == nil; pause = backOff(ctx, pause) {
		attempt, cancel := context.WithTimeout(ctx, dialTime)
		name, err = session.FindDevice(attempt, c.Members[lowest], config)
		cancel()
		switch {
		case err == nil:
			return name, nil
		case ctx.Err() != nil:
			obstacle = cmp.Or(obstacle, err) // an earlier attempt that ctx did not cut short says more
		case isFinal(err):
			return "", &MemberError{Rank: lowest, Err: err}
		default:
			obstacle = err
		}
	}
	if rank, found := awaitedBy(obstacle); found && c.Members[rank] != "" {
		return "", notJoined(rank, c.Members[rank], ctx.Err(), "")
	}
	return "", notJoined(lowest, c.Members[lowest], ctx.Err(), fmt.Sprintf("; the last attempt: %v", obstacle))
}
