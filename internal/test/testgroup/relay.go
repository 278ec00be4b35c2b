package testgroup

import (
	"bytes"
	"context"
	"errors"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Relay is one member's part in passing chunks from rank 0 down the ranks. It posts one
// task, which forwards each chunk as it arrives, and then checks every byte.
func Relay(ctx context.Context, g *group.Group, chunks, size int) error {
	region, err := g.PD().Alloc(chunks*size, uverbs.LocalWrite)
	if err != nil {
		return err
	}
	want := testbed.Pattern(chunks*size, 7)
	var in, out *group.Link
	if g.Rank() == 0 {
		copy(region.Bytes(), want)
	} else if in, err = g.Connect(ctx, g.Rank()-1, group.LinkConfig{}); err != nil {
		return err
	}
	if g.Rank() < len(g.Members())-1 {
		if out, err = g.Connect(ctx, g.Rank()+1, group.LinkConfig{Managed: true}); err != nil {
			return err
		}
	}

	task := g.NewTask()
	for i := range chunks {
		if in != nil {
			task.Recv(in, group.Recv{Region: region, Offset: i * size, Len: size})
		}
		if out != nil {
			task.Send(out, group.Send{Region: region, Offset: i * size, Len: size})
		}
	}
	for range chunks {
		if in != nil {
			task.Wait(in.RecvQueue(), 1)
		}
		if out != nil {
			task.EnableSend(out, 1)
		}
	}
	if out != nil {
		task.Wait(out.SendQueue(), chunks)
	}
	if err := task.Post(); err != nil {
		return err
	}
	select {
	case <-task.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := task.Err(); err != nil || !bytes.Equal(region.Bytes(), want) {
		return errors.Join(errors.New("the relay lost or damaged chunks"), err)
	}
	return g.Barrier(ctx)
}
