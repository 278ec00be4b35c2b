//go:build kernel && cluster

package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// Each host reads from the next, which sends it messages meanwhile. So its credits go out between its reads.
func TestReadsBesideSendsSurviveLoss(t *testing.T) {
	const reads, readers, size = 150, 4, 1000
	c := testbed.JoinCluster(t)
	ctx := testbed.Context(t)
	next, previous := bedRing(t, c, func(rank int) string { return c.RailName(rank, 0) })
	region, err := previous.PD().Alloc(size, uverbs.RemoteRead)
	expect.OK(t, err)
	testbed.Fill(region.Bytes(), 9)
	remote := testbed.Swap(c, region.Remote())[(c.Rank+1)%c.Size]
	const netem = "tc qdisc replace dev rail0 root handle 1: netem limit 100000 loss "
	testbed.Configure(t, netem+"1%", netem+"0%")
	c.Barrier("lossy")

	results := make(chan error, readers)
	for reader := range readers {
		go func() { results <- readRepeatedly(t, next, remote, reads, reader == 0) }()
	}
	others := make(chan error, 3)
	for _, conn := range []*qp.Conn{next, previous} {
		go func() { others <- receiveAll(t, conn) }()
	}
	go func() {
		var err error
		for err == nil {
			err = previous.Send(ctx, []byte("beside"))
		}
		if errors.Is(err, uverbs.ErrClosed) { // by Shutdown
			err = nil
		}
		others <- err
	}()
	for range readers {
		expect.OK(t, <-results)
	}
	c.Barrier("read")
	expect.OK(t, errors.Join(next.Shutdown(ctx), previous.Shutdown(ctx), <-others, <-others, <-others))
	c.Barrier("done")
}

// readRepeatedly follows each read with an empty write of the program's own, if notifies is set.
func readRepeatedly(t *testing.T, conn *qp.Conn, remote work.Remote, reads int, notifies bool) error {
	ctx, want, got := testbed.Context(t), testbed.Pattern(int(remote.Len), 9), make([]byte, remote.Len)
	for i := range reads {
		clear(got)
		err := conn.Read(ctx, remote, got)
		if err == nil && !bytes.Equal(got, want) {
			err = errors.New("the bytes are wrong")
		}
		if err == nil && notifies {
			err = conn.WriteImm(ctx, work.Remote{}, nil, uint32(i))
		}
		if err != nil {
			return fmt.Errorf("read %d: %w", i, err)
		}
	}
	return nil
}

func receiveAll(t *testing.T, conn *qp.Conn) error {
	for ctx, buffer := testbed.Context(t), make([]byte, 64); ; {
		_, err := conn.Recv(ctx, buffer)
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
