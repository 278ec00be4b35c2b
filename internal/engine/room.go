package engine

import (
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A cqRoom is a CQ and the part of it that is promised. Every request that a
// connection can have pending has its place, so a CQ never overruns.
type cqRoom struct {
	cq             *uverbs.CQ
	size, reserved int
}

// reserve finds room for a connection's completions: in a CQ that has it, in the
// last one enlarged, or in a new one. d.mu is held.
func (d *Domain) reserve(need int) (*cqRoom, error) {
	rooms := *d.cqs.Load()
	for i, room := range rooms {
		wanted := room.reserved + need
		if wanted > room.size && wanted <= d.attr.MaxCQSize && i == len(rooms)-1 {
			// Doubling keeps set-up linear. If it fails, a new CQ may still work, or will say why not.
			if room.cq.Resize(min(max(2*room.size, wanted), d.attr.MaxCQSize)) == nil {
				room.size = room.cq.Config().Size
			}
		}
		if wanted <= room.size {
			room.reserved = wanted
			return room, nil
		}
	}

	// All the shared buffers might complete on this one CQ.
	if d.shared != nil {
		need += d.shared.count
	}
	if need > d.attr.MaxCQSize {
		return nil, fault.Exceeded("Size", need, d.attr.MaxCQSize, "the connection needs room for %d completions, and the device's CQs hold %d; lower its depths", need, d.attr.MaxCQSize)
	}
	cq, err := d.Device().NewCQ(uverbs.CQConfig{Size: need})
	if err != nil {
		return nil, fmt.Errorf("make room for completions: %w", err)
	}
	room := &cqRoom{cq: cq, size: cq.Config().Size, reserved: need}
	verbs.Watch(cq, d.events)
	d.cqs.Store(new(append(slices.Clone(rooms), room)))
	poke(d.events) // so that the sentry arms it
	return room, nil
}

func (d *Domain) unreserve(room *cqRoom, size int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	room.reserved -= size
}
