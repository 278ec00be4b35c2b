package session

import (
	"cmp"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
)

const (
	// windowBytes keeps a link of 400 Gb/s with a round trip of 5 µs busy. That holds 250 kB, credits
	// go back half a window at a time, and as much again is left for the receiver to be working on.
	windowBytes = 1 << 20
	// widestWindow is a default send queue's worth of messages.
	widestWindow = DefaultSendDepth
)

// A windowShare is what a connection's window takes of the memory that others could use. Its methods work on nil.
type windowShare struct {
	grant  *bufpool.Grant // for buffers of its own
	shared *sharedBuffers // or else
	window int
	once   sync.Once
}

// sizeWindow sets a default RecvDepth to what fills a fast link, if the memory for that can be had. It must come before a hello is sent.
func (c *Config) sizeWindow() *windowShare {
	if c.windowSized || c.Foreign || c.DirectRecv {
		return nil
	}
	c.windowSized = true
	size := c.withDefaults(c.Domain).MaxMessage
	least, wide := cmp.Or(c.RecvDepth, LeastRecvDepth), cmp.Or(c.RecvDepth, min(max(windowBytes/size, LeastRecvDepth), widestWindow))
	c.RecvDepth = least
	if c.Domain != nil && c.sharesBuffers() {
		c.RecvDepth = c.Domain.shared.promise(least, wide)
		return &windowShare{shared: c.Domain.shared, window: c.RecvDepth}
	}
	if wide == least {
		return nil
	}
	grant := bufpool.Reserve(c.system(), (wide-least)*size)
	if grant == nil {
		return nil
	}
	c.RecvDepth = wide
	return &windowShare{grant: grant}
}

// release does nothing the second time.
func (s *windowShare) release() {
	if s == nil {
		return
	}
	s.once.Do(func() {
		if s.grant != nil {
			s.grant.Release()
		} else {
			s.shared.withdrawPromise(s.window)
		}
	})
}

// takeWindowShare gives the connection a share that was made before it.
func (c *Conn) takeWindowShare(share *windowShare) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state == ended {
		share.release()
	} else {
		c.windowShare = share
	}
}
