package uverbs

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// MulticastQPN is the queue pair number to pass to [AH.Dest] for a multicast group.
const MulticastQPN = 0xffffff

type multicastGroup struct {
	gid [16]byte
	lid uint16
}

func (q *QP) multicastGroup(group Endpoint) (multicastGroup, error) {
	switch {
	case !q.node.device.features.Multicast:
		return multicastGroup{}, fault.Unsupported("the device has no multicast (see Features.Multicast)")
	case !q.service.Addressed || q.service.Reliable:
		return multicastGroup{}, fault.Invalid("only a UD queue pair can be in a multicast group")
	case !group.GID.IsMulticast():
		return multicastGroup{}, fault.Invalid("%v is not a multicast address", group.GID)
	}
	return multicastGroup{gid: group.GID.As16(), lid: group.LID}, nil
}

// Attach has a UD queue pair receive the datagrams that are sent to a multicast group. The GID of group names the
// group, and on InfiniBand so does its LID.
//
// Attach tells only the device. The switches learn of a member through IGMP or MLD on RoCE, and through the subnet
// manager on InfiniBand, which the program must arrange itself.
func (q *QP) Attach(group Endpoint) error {
	return q.transition("attach to a multicast group", func() error {
		g, err := q.multicastGroup(group)
		if err == nil {
			err = q.node.device.kernel.AttachMulticast(q.queue.Handle(), g.gid, g.lid)
		}
		if err != nil {
			return err
		}
		if q.groups == nil {
			q.groups = map[multicastGroup]struct{}{}
		}
		q.groups[g] = struct{}{}
		return nil
	})
}

// Detach removes the queue pair from a multicast group. Close removes it from all of its groups.
func (q *QP) Detach(group Endpoint) error {
	return q.transition("detach from a multicast group", func() error {
		g, err := q.multicastGroup(group)
		if err != nil {
			return err
		}
		if _, attached := q.groups[g]; !attached {
			return fault.Invalid("the queue pair is not attached to %v", group.GID)
		}
		return q.detach(g)
	})
}

func (q *QP) detach(g multicastGroup) error {
	err := q.node.device.kernel.DetachMulticast(q.queue.Handle(), g.gid, g.lid)
	if err == nil {
		delete(q.groups, g)
	}
	return err
}

// detachAll comes before destroying the queue pair, which the kernel would refuse.
func (q *QP) detachAll() error {
	var errs []error
	for g := range q.groups {
		errs = append(errs, q.detach(g))
	}
	return errors.Join(errs...)
}
