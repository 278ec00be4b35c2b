// Package session turns reliable queue pairs into connections that many goroutines can use. Packages qp, socket, group and
// shmem are built on it. It implements the handshake, the receive buffers, flow control, keep-alive and teardown.
// docs/wire.md describes its protocol.
//
// Flow control works with credits. Each side announces a window, which is the number of messages that its peer may send
// ahead. Sending a message spends one credit, and the receiver returns that credit after the program has released the
// message.
//
// Package sendq is a connection's sending half, package bufpool has its copy buffers, and package reactor delivers its
// completions.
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

// A Receiver is told when a receive from SubmitRecv has ended, and so when its buffer may be reused.
//
// Receivers and Handlers are called by whichever goroutine is polling, under the rules for a reactor.Sink. They may submit
// requests, release messages and call Fail, but must not block.
type Receiver interface {
	Received(Result)
}

// A Handler receives a connection's messages as they arrive, instead of Next and Recv.
type Handler interface {
	// Message is called for each message. The Handler must call Release once for it, now or later.
	Message(*Conn, Message)
	// Ended is called with io.EOF if the peer calls Shutdown, and last of all with the connection's error.
	Ended(*Conn, error)
}

// kernelCalls limits how many goroutines set up or tear down a connection at once. Each of them blocks in system calls, so
// a thousand connections that fail together would otherwise cost a thousand threads.
var kernelCalls = make(chan struct{}, 4)

// inKernel calls run within the limit of kernelCalls. Simulated devices are exempt: they block no thread, and waiting on a
// global channel would stop the clock of a synctest bubble.
func (c Config) inKernel(run func()) {
	if c.system() == kernel.Host() {
		kernelCalls <- struct{}{}
		defer func() { <-kernelCalls }()
	}
	run()
}
