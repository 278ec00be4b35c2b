package qp

import (
	"context"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/lease"
)

// A Delivery is a message on one of a Domain's connections, or the news that no more will come on it.
type Delivery struct {
	_ struct{}

	Conn *Conn
	// Message describes the message, and Data is its bytes, which are valid until Release.
	Message
	Data []byte
	// Err is nil for a message. It is io.EOF after the last message of a peer that has called Shutdown.
	// Once the connection has ended it is Conn.Err: that Delivery is the connection's last, and the time to close it.
	Err error

	lease lease.Lease[loan]
}

// A loan is a receive buffer that the program has.
type loan struct {
	conn    *session.Conn
	message session.Message
}

var loans lease.Pool[loan]

// Recv waits for the next message on any of the domain's connections, and lends it without a copy. So one goroutine,
// or a few, can serve all clients. Each connection's messages come in their order, and the connections take turns.
// It leaves out connections with DirectRecv, and those that the program has closed.
//
// It returns an error only if ctx ends, which loses nothing, or if the domain is closed.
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
		delivery.Conn.errors.Add(a.Err)
	}
	return delivery, nil
}

// Release gives the buffer back, and lets the peer send another message. It does nothing the second time, or if Err is set.
func (d Delivery) Release() {
	if l, held := d.lease.End(); held {
		l.conn.Release(&l.message)
	}
}
