package s3rdma

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/uverbs"
)

// A Client lets servers reach its Buffers. It owns one DC target, which serves any number of servers without the help
// of a goroutine. It is safe for concurrent use.
type Client struct {
	adapter adapter
	cqs     []*uverbs.CQ
	target  uverbs.Endpoint
	closed  atomic.Bool
	meter   meter
}

// NewClient returns a client. On a host without the DC transport it still succeeds: the client's buffers then have no
// tokens, and Fallback says why.
func NewClient(config Config) (*Client, error) {
	c := new(Client)
	if err := c.open(&config); err != nil {
		return nil, fmt.Errorf("s3rdma: create a client: %w", errors.Join(err, c.Close()))
	}
	return c, nil
}

func (c *Client) open(config *Config) (err error) {
	if err := config.complete(); err != nil {
		return err
	}
	c.adapter, err = openAdapter(config.Device)
	if err != nil || c.adapter.fallback != nil {
		return err
	}
	pd := c.adapter.pd
	cq, err := pd.Device().NewCQ(uverbs.CQConfig{Size: 1})
	if err != nil {
		return err
	}
	c.cqs = append(c.cqs, cq)
	srq, err := pd.NewSRQ(uverbs.SRQConfig{Depth: 1})
	if err != nil {
		return err
	}
	target, err := pd.NewQP(uverbs.QPConfig{
		Transport: uverbs.DCT, RecvCQ: cq, SRQ: srq, Port: config.Port, Source: config.Source,
		Target: uverbs.TargetConfig{Key: config.DCKey, Deny: uverbs.RemoteAtomic, Path: config.Path, MTU: config.MTU},
	})
	if err != nil {
		return err
	}
	c.target = target.Endpoint()
	return nil
}

// Fallback returns nil if the client can use RDMA, and otherwise why not.
func (c *Client) Fallback() error { return c.adapter.fallback }

// Close revokes all the client's tokens. Once it returns, no server can reach the memory of its Buffers.
func (c *Client) Close() error {
	c.closed.Store(true)
	return c.adapter.close(c.cqs...)
}
