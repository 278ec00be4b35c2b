// Package demo runs every RDMA operation between two queue pairs of one device, and checks all their memory after each.
package demo

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

// stepTimeout bounds a step, since an unreliable transport can lose a message without reporting it.
const stepTimeout = 30 * time.Second

// A Result is an operation that passed, or that the device lacks.
type Result struct {
	Operation string `json:"operation"`
	Bytes     int    `json:"bytes"`
	Supported bool   `json:"supported"`
}

// Run stops at the first operation that fails, and returns the results before it.
func Run(ctx context.Context, device *uverbs.Device) (results []Result, err error) {
	port, err := device.Port(0)
	if err != nil {
		return nil, err
	}
	if port.State != uverbs.PortActive {
		return nil, fmt.Errorf("port %d of %s is %v; bring its link up, or name another device with -d", port.Number, device.Name(), port.State)
	}
	var p *pair
	defer func() { err = errors.Join(err, p.close()) }()
	for _, step := range steps(device) {
		if step.missing {
			results = append(results, Result{Operation: step.name})
			continue
		}
		if p == nil || p.transport != step.transport {
			if err := p.close(); err != nil {
				return results, err
			}
			p, err = newPair(device, step.transport)
			if err != nil {
				return results, err
			}
		}
		step.bytes = p.fit(step)
		if err := p.try(ctx, step); err != nil {
			return results, fmt.Errorf("%s: %w", step.name, err)
		}
		results = append(results, Result{Operation: step.name, Bytes: step.bytes, Supported: true})
	}
	return results, nil
}

// try runs a step on fresh random memory, and then compares all of it, so that
// a byte written in the wrong place shows as well as a wrong one.
func (p *pair) try(ctx context.Context, s step) error {
	ctx, cancel := context.WithTimeoutCause(ctx, stepTimeout, fmt.Errorf("no completion in %v", stepTimeout))
	defer cancel()
	p.near.scramble()
	p.far.scramble()
	if err := s.run(ctx, p, s.bytes); err != nil {
		return err
	}
	return errors.Join(p.near.compare("requester"), p.far.compare("responder"))
}
