package pingpong

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/uverbs"
)

// done is the client's last word. Its first message follows.
const done = "done\x00"

// Dial runs the client against its server.
func Dial(ctx context.Context, client rendezvous.Client, config Config) (err error) {
	if err := config.Try(); err != nil { // or the server would be used up for nothing
		return err
	}
	conn, err := client.Dial(ctx)
	if err != nil {
		return fmt.Errorf("reach the server: %w; check the host, and start pingpong there, with the same -p", err)
	}
	h := newHandshake(ctx, conn, &config)
	defer h.close()
	s, err := newSide(&config, rendezvous.PeerAddr(conn), true)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := h.writeRecords(s.endpoints()); err != nil {
		return err
	}
	remotes, err := h.readRecords()
	if err != nil {
		return err
	}
	if err := s.connect(remotes); err != nil {
		return err
	}
	if err := h.write([]byte(done)); err != nil {
		return err
	}
	h.close()
	return s.run(ctx, remotes)
}

// Serve runs the server for one client. It closes the listener.
func Serve(ctx context.Context, listener net.Listener, config Config) (err error) {
	conn, err := rendezvous.Accept(ctx, listener)
	if err != nil {
		return err
	}
	h := newHandshake(ctx, conn, &config)
	defer h.close()
	remotes, err := h.readRecords()
	if err != nil {
		return err
	}
	// The GID says more than the TCP connection does, unless it is link-local and so lacks a zone, or absent as on InfiniBand.
	peer := remotes[0].GID
	if met := rendezvous.PeerAddr(conn); !peer.IsValid() || peer.IsLinkLocalUnicast() && met.IsLinkLocalUnicast() {
		peer = met
	}
	s, err := newSide(&config, peer, false)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.connect(remotes); err != nil {
		return err
	}
	if err := h.writeRecords(s.endpoints()); err != nil {
		return err
	}
	if err := h.readDone(); err != nil {
		return err
	}
	h.close()
	return s.run(ctx, remotes)
}

// A handshake is the TCP connection over which addresses are swapped.
type handshake struct {
	conn   net.Conn
	config *Config
	stop   func() bool
}

func newHandshake(ctx context.Context, conn net.Conn, config *Config) *handshake {
	return &handshake{conn, config, context.AfterFunc(ctx, func() { _ = conn.Close() })}
}

func (h *handshake) close() {
	h.stop()
	_ = h.conn.Close()
}

// allowTime starts the time limit. It fails only on a closed connection, as the next read or write then does.
func (h *handshake) allowTime() { _ = h.conn.SetDeadline(time.Now().Add(h.config.Timeout)) }

func (h *handshake) records() int {
	if h.config.SRQ {
		return srqRecords
	}
	return 1
}

func (h *handshake) write(b []byte) error {
	h.allowTime()
	_, err := h.conn.Write(b)
	return h.explain("send to the peer over TCP", err)
}

func (h *handshake) writeRecords(endpoints []uverbs.Endpoint) error {
	var b []byte
	for _, e := range append(endpoints, make([]uverbs.Endpoint, h.records()-len(endpoints))...) {
		b = appendRecord(b, e)
	}
	return h.write(b)
}

// readRecords returns the address of the peer of each queue pair.
func (h *handshake) readRecords() (remotes []uverbs.Endpoint, err error) {
	h.allowTime()
	for i := range h.records() {
		e, err := h.readRecord()
		if err != nil {
			return nil, err
		}
		if e.QPN != 0 && len(remotes) == i {
			remotes = append(remotes, e)
		}
	}
	switch {
	case len(remotes) == 0:
		return nil, errors.New("the peer's address has the QP number 0, which no queue pair has")
	case len(remotes) != h.config.QueuePairs:
		return nil, fmt.Errorf("the peer has %d queue pairs and this side %d; give both the same -q", len(remotes), h.config.QueuePairs)
	}
	return remotes, nil
}

// readRecord refuses junk as soon as it comes, without waiting for a record's worth.
func (h *handshake) readRecord() (uverbs.Endpoint, error) {
	var record [recordSize]byte
	for have := 0; have < recordSize; {
		n, err := h.conn.Read(record[have:])
		have += n
		if err != nil {
			return uverbs.Endpoint{}, h.explain("read the peer's address", err)
		}
		if err := checkRecordStart(record[:have]); err != nil {
			return uverbs.Endpoint{}, err
		}
	}
	return parseRecord(record[:])
}

func (h *handshake) readDone() error {
	h.allowTime()
	var got [len(done)]byte
	_, err := io.ReadFull(h.conn, got[:])
	switch {
	case err != nil:
		return h.explain("wait for the client to connect", err)
	case string(got[:]) == done:
		return nil
	case checkRecordStart(got[:]) == nil:
		return errors.New("the client sent more addresses than this side takes; give --srq to both sides or neither")
	}
	return fmt.Errorf("the client sent %q in place of %q; check that it runs pingpong", got, done)
}

func (h *handshake) explain(action string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%s: the peer was silent for %v; check that it runs pingpong, and give --srq to both sides or neither", action, h.config.Timeout)
	}
	return fmt.Errorf("%s: the peer hung up (%w); see its output, and mind that on RoCE the C programs need -g", action, err)
}
