package mesh

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// The members of a job choose their devices by trial connections, since addresses alone cannot tell separate InfiniBand
// fabrics apart or reveal a dead switch. Rank 0 offers one of its devices at a time, best first. Each other member
// looks for its own best device from which traffic reaches that one. The first offer that suits all members stands.

// chooseDevice returns the name of this member's device.
func (j jobMember) chooseDevice(ctx context.Context) (name string, err error) {
	preferred, err := j.preferredDevices(j.localRank())
	if err != nil {
		return "", err
	}
	counts, err := j.exchange(ctx, uint16(len(preferred)))
	if err != nil {
		return "", err
	}
	if len(counts) == 1 || slices.Max(counts) == 1 {
		return preferred[0], nil
	}
	var obstacle error
	// Pairs of devices without a route cost seconds to try, so they come last.
	for _, guess := range []bool{false, true} {
		for i := range int(counts[0]) {
			var failure error
			if j.Rank == 0 {
				name = preferred[i]
				err = j.offer(ctx, name)
			} else {
				name, failure, err = j.answerOffer(ctx, preferred, guess)
			}
			if err != nil {
				return "", fmt.Errorf("choose a device: %w", err)
			}
			rank, err := j.firstToFail(ctx, failure)
			switch {
			case err != nil:
				return "", err
			case rank < 0:
				return name, nil
			case failure != nil:
				obstacle = fmt.Errorf("no device of member 0 reaches every member; the last attempt: %w", failure)
			case obstacle == nil:
				obstacle = &MemberError{Rank: rank, Err: errors.New("no RDMA path leads from it to member 0; see its error")}
			}
		}
	}
	return "", obstacle
}

// localRank returns this member's number among those on its host.
func (j jobMember) localRank() (before int) {
	for rank := range j.Rank {
		if j.meeting.Host(rank) == j.meeting.Host(j.Rank) {
			before++
		}
	}
	return before
}

// firstToFail returns the lowest rank that has a failure, or -1.
func (j jobMember) firstToFail(ctx context.Context, own error) (int, error) {
	var failed uint16
	if own != nil {
		failed = 1
	}
	all, err := j.exchange(ctx, failed)
	return slices.IndexFunc(all, func(failed uint16) bool { return failed != 0 }), err
}

// offer takes trial connections on one device, until every member has tried.
func (j jobMember) offer(ctx context.Context, name string) (err error) {
	device, giveBack, err := j.borrow(name)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, giveBack()) }()
	config := j.lane()
	config.Device = device
	listener, err := session.Listen(j.listenAddr(), config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, listener.Close()) }()
	if _, err := j.exchange(ctx, listener.Addr().Port()); err != nil {
		return err
	}
	return j.meeting.During(ctx, func(context.Context) error { return nil })
}

// answerOffer returns a failure if no device reaches the one that rank 0 offers, and an error if another offer cannot help.
func (j jobMember) answerOffer(ctx context.Context, preferred []string, guess bool) (name string, failure, err error) {
	ports, err := j.exchange(ctx, 0)
	if err != nil {
		return "", nil, err
	}
	err = j.meeting.During(ctx, func(ctx context.Context) error {
		name, failure = j.seek(ctx, j.addr(0, ports[0]), preferred, guess)
		if ctx.Err() != nil || isFinal(failure) {
			return errors.Join(failure, ctx.Err())
		}
		return nil
	})
	return name, failure, err
}

// borrow returns the device with a name, and the function that gives it back.
func (j jobMember) borrow(name string) (*uverbs.Device, func() error, error) {
	if j.Device != nil {
		return j.Device, keepDevice, nil
	}
	return session.BorrowDevice(name, nil)
}

var errNoRoute = fault.Explain(session.ErrTryAgain, "no device of this member has a route to the device of member 0")

// seek tries this member's best device that has a route to rank 0, and then the others together.
func (j jobMember) seek(ctx context.Context, addr string, preferred []string, guess bool) (string, error) {
	var others []string
	best := func(_ []byte, ratings map[string]session.Rating) ([]string, error) {
		routed := slices.DeleteFunc(slices.Clone(preferred), func(name string) bool { return !guess && session.Way{Rating: ratings[name]}.IsGuess() })
		if len(routed) == 0 {
			return nil, errNoRoute
		}
		others = routed[1:]
		return routed[:1], nil
	}
	name, err := j.try(ctx, addr, best)
	if err == nil || isFinal(err) || len(others) == 0 {
		return name, err
	}
	return j.try(ctx, addr, func([]byte, map[string]session.Rating) ([]string, error) { return others, nil })
}

func (j jobMember) try(ctx context.Context, addr string, narrow func([]byte, map[string]session.Rating) ([]string, error)) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTime)
	defer cancel()
	config := j.lane()
	config.Device, config.Narrow = j.Device, narrow
	return session.FindDevice(ctx, addr, config)
}
