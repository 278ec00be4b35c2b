package socket

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"time"
)

// greet exchanges preambles over TCP, and returns the peer's and the reader of its messages.
func greet(ctx context.Context, conn *net.TCPConn, own greeting) (peer greeting, frames *frameReader, err error) {
	from := bufio.NewReader(conn)
	err = whileAlive(ctx, conn, func() error {
		_, writeErr := conn.Write(own.preamble())
		peer, err = readPreamble(from)
		return cmp.Or(err, writeErr)
	})
	return peer, &frameReader{from: from, limit: own.limit}, err
}

// whileAlive calls transfer, and closes conn if ctx ends first. The connection is unusable then, because part of a message
// may have been sent.
func whileAlive(ctx context.Context, conn io.Closer, transfer func() error) error {
	if ctx.Done() == nil {
		return transfer()
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() }) // transfer reports it
	err := transfer()
	if !stop() {
		return fmt.Errorf("%w while waiting for the peer, which ended the connection", ctx.Err())
	}
	return err
}

// greetingTime is how long a Receiver waits for a TCP peer's preamble.
const greetingTime = 10 * time.Second
