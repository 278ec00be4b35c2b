package cm

import (
	"cmp"
	"context"
	"errors"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/kernel"
)

// whileManaged runs connect, unless the port's management queue pair cannot send the request. If the peer then
// stays silent, it checks that queue pair again, because its failure may be the cause.
func (c *Conn) whileManaged(connect func() error) error {
	system := c.seat.channel.system
	if err := cmp.Or(kernel.ManagementFailure(system, c.device, c.route.Port), kernel.ManagementHazard(system, c.device, c.route.Port)); err != nil {
		return err
	}
	err := connect()
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.ETIMEDOUT) {
		return errors.Join(kernel.ManagementFailure(system, c.device, c.route.Port), err)
	}
	return err
}
