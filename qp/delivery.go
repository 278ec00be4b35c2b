package qp

import (
	"context"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/lease"
)

// A Delivery is a message on one of a Domain's connections, or a report that no more messages will come on that
// connection.
type Delivery struct {
	_ struct{}

	Conn *Conn
	// Message describes the message, and Data is its bytes, which are valid until Release.
	Message
	Data []byte
	// Err is nil for a message. It is io.EOF after the last message of a peer that has called Shutdown. When the connection
	// has ended, Err is the connection's error. That Delivery is the connection's last, and the program should then close the
	// connection.
	Err error

	lease lease.Lease[loan]
}

// A loan is a receive buffer that the program has not released yet.
type loan struct {
	conn    *session.Conn
	message session.Message
}

var loans lease.Pool[loan]

// Recv waits for the next message on any of the domain's connections, and lends it to the caller without a copy. One
// goroutine, or a few, can thus serve all clients. Each connection's messages come in order, and the connections take
// turns. Recv ignores connections that use DirectRecv, and those that the program has closed.
//
// Recv returns an error only if the domain is closed or ctx ends. No message is lost when ctx ends.
func (d *Domain) Recv(ctx context.Context) (Delivery, error) {
	a, err := d.domain.Next(ctx)
	if err != nil {
		return Delivery{}, fmt.Errorf("receive: %w", err)
	}
	delivery := Delivery{Conn: a.Owner.(*Conn), Err: a.Err}
	if a.Err == nil {
		delivery.Message, delivery.Data = Message{Len: len(a.Data), Imm: a.Imm, HasImm: a.HasImm, IsWrite: a.IsWrite}, a.Data
		delivery.lease = loans.Grant(loan{a.Conn, a.Message})
	} else if a.Err != io.EOF {
		delivery.Conn.meter.failed(a.Err)
	}
	return delivery, nil
}

// Release gives the message's buffer back, which lets the peer send another message. It does nothing on a second call, or
// if Err is set.
func (d Delivery) Release() {
	if l, held := d.lease.End(); held {
		l.conn.Release(&l.message)
	}
}
