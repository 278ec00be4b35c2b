package s3rdma

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/uverbs"
)

// A Client is a DC target, through which servers reach its buffers. It posts nothing, and
// needs no goroutine. One serves any number of servers, and is safe for concurrent use.
type Client struct {
	adapter adapter
	cqs     []*uverbs.CQ
	target  uverbs.Endpoint
	closed  atomic.Bool
}

// NewClient returns a client. On a host without DC, it returns one whose buffers have no tokens; see Fallback.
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
		Target: uverbs.TargetConfig{Key: config.Key, Deny: uverbs.RemoteAtomic, Path: config.Path, MTU: config.MTU},
	})
	if err != nil {
		return err
	}
	c.target = target.Endpoint()
	return nil
}

// Fallback returns nil if the client can use RDMA, and otherwise why not.
func (c *Client) Fallback() error { return c.adapter.fallback }

// Close revokes all the client's tokens.
func (c *Client) Close() error {
	c.closed.Store(true)
	return c.adapter.close(c.cqs...)
}
