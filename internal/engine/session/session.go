// Package session turns reliable queue pairs into connections that many goroutines can use, for packages qp, socket, group
// and shmem. It owns the handshake, the receive buffers and their credits, keep-alive and teardown. docs/wire.md has its protocol.
//
// Package sendq is a connection's sending half, package bufpool has its copy buffers, and package reactor delivers its completions.
package session

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
)

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

var background = context.Background()

// A Result is the outcome of a receive.
type Result struct {
	Err     error
	Len     int
	Imm     uint32
	HasImm  bool
	IsWrite bool // a write with immediate: the buffer is untouched, and Len is 0
}

// A Receiver learns that a receive of SubmitRecv has ended, and that its buffer is free.
//
// Receivers and Handlers run as a reactor.Sink does. They may submit, release and call Fail, but must not wait.
type Receiver interface {
	Received(Result)
}

// A Handler is given a connection's messages in place of Next and Recv.
type Handler interface {
	// Message must lead to one call of Release, now or later.
	Message(*Conn, Message)
	// Ended is called with io.EOF if the peer calls Shutdown, and last of all with the connection's error.
	Ended(*Conn, error)
}

// kernelCalls bounds the goroutines that set up or tear down at once. Each blocks
// in system calls, so a thousand connections failing together would cost as many threads.
var kernelCalls = make(chan struct{}, 4)

// inKernel does not bound devices in process. They block no thread, and a wait for the channel would stop the clock of a synctest bubble.
func (c Config) inKernel(run func()) {
	if c.system() == kernel.Host() {
		kernelCalls <- struct{}{}
		defer func() { <-kernelCalls }()
	}
	run()
}
