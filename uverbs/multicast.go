package uverbs

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// MulticastQPN is the queue pair number to which datagrams for a group are sent.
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

// Attach has a UD queue pair receive what is sent to the group with the given GID,
// and on InfiniBand LID. It tells only the device: the switches learn of a member
// through IGMP or MLD on RoCE, and through the subnet manager on InfiniBand.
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

// Detach undoes Attach. Close does so for every group.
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
