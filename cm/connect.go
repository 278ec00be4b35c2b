package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Connect asks the listener for a connection, and takes qp to uverbs.StateReadyToSend, on the port and with the
// source GID that the kernel chose. qp must be an RC queue pair in uverbs.StateInit, on the device that DeviceName
// names. Post its receives first, because the peer may send at once.
//
// If Connect refuses an argument, nothing has changed. Any other failure ends the Conn. It leaves qp in StateInit
// if no listener had accepted, and otherwise in StateError.
func (c *Conn) Connect(ctx context.Context, qp *uverbs.QP, params Params) error {
	s, err := c.begin(ctx, resolved, connecting, qp, &params)
	if err == nil {
		err = withOrigin(s.conclude(c.whileManaged(func() error { return s.connect(ctx) })), c.seat.channel.system, c.source(), c.route.Remote)
	}
	if err != nil {
		return fmt.Errorf("connect to %v: %w", c.remote, err)
	}
	return nil
}

// Accept grants a request that [Listener.Next] has returned, takes qp to uverbs.StateReadyToSend, and waits until
// the peer is ready too. qp must meet the same conditions as for [Conn.Connect].
//
// If the peer has given up, the error matches syscall.ECONNABORTED. If the peer asks for a larger MTU than this
// side has, the error matches syscall.EMSGSIZE, and qp is untouched. A peer that uses this package then asks again
// with the smaller MTU, so go back to Next.
//
// If Accept refuses an argument, nothing has changed. Any other failure ends the Conn, and may leave qp in
// StateError.
func (c *Conn) Accept(ctx context.Context, qp *uverbs.QP, params Params) error {
	s, err := c.begin(ctx, requested, accepting, qp, &params)
	if err == nil {
		err = s.conclude(s.accept(ctx))
	}
	if err != nil {
		return fmt.Errorf("accept %v: %w", c.remote, err)
	}
	return nil
}

// Reject refuses a request that [Listener.Next] has returned, and closes the Conn. The peer gets a [RejectError]
// that holds data, which may have up to [MaxRejectData] bytes.
func (c *Conn) Reject(data []byte) error {
	err := c.command(func(id kernel.CMID) error {
		if err := cmp.Or(c.expect(requested), checkData(data, MaxRejectData)); err != nil {
			return err
		}
		defer c.finish(errWeRejected)
		if err := id.Reject(data); !errors.Is(err, syscall.EINVAL) {
			return err
		}
		return nil // the peer has given up already
	})
	if err != nil {
		return fmt.Errorf("reject %v: %w", c.remote, err)
	}
	return nil
}

func (c *Conn) expect(want phase) error {
	switch c.phase {
	case want:
		return nil
	case resolved:
		return fault.Invalid("this Conn is from Resolve, not a request; call Connect")
	case requested:
		return fault.Invalid("this Conn is a request; call Accept or Reject")
	}
	return fault.Invalid("Connect or Accept was called already; a Conn serves one connection")
}
