package session

import (
	"cmp"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
)

const (
	// windowBytes is enough to keep a link of 400 Gb/s with a round trip of 5 µs busy. Such a link holds 250 kB. That doubles
	// because credits return half a window at a time, and doubles again for the messages that the receiver is working on.
	windowBytes = 1 << 20
	// widestWindow is as many messages as a default send queue holds.
	widestWindow = DefaultSendDepth
)

// A windowShare is the memory that is reserved for a connection's window. Its methods accept a nil pointer.
type windowShare struct {
	grant  *bufpool.Grant // if the connection has its own buffers
	shared *sharedBuffers // if it uses the domain's buffers
	window int
	once   sync.Once
}

// sizeWindow raises a default RecvDepth to what a fast link needs, if the memory for that can be reserved. It must be
// called before the hello is sent.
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

// takeWindowShare gives the connection a share that was reserved before the connection existed.
func (c *Conn) takeWindowShare(share *windowShare) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state == ended {
		share.release()
	} else {
		c.windowShare = share
	}
}
