//go:build linux && (amd64 || arm64)

package mlx5

import (
	"bytes"
	"errors"
	"testing"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// takenOver returns a queue pair that had sent one request before its take-over.
func takenOver(r *rig) (*testQP, *Direct) {
	spec := qpSpec(2)
	spec.RecvCQ = r.newCQ(provider.CQSpec{Size: 1}).CQ
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 3}), spec)
	q.post(work.Send{Local: local})
	q.fetch()
	q.cq.pollAll()
	d, err := q.TakeOver()
	r.check(err)
	return q, d
}

func TestDirectSharesTheRegistersTurnWithTheProgram(t *testing.T) {
	r := newRig(t)
	q, d := takenOver(r)
	if *d.NextHalf != 0x100 {
		t.Fatalf("after one doorbell the next half is at %#x", *d.NextHalf)
	}
	*d.NextHalf ^= uintptr(d.HalfSize) // as after a doorbell of the program's own
	_, err := d.Write(d.Head, &work.Send{Local: local})
	r.check(err)
	d.Ring(d.Head)
	if at := bytes.Index(q.page, q.fetch()[0]); at != 0x800 || *d.NextHalf != 0x100 {
		t.Errorf("the WQE went to %#x, and the next half is at %#x", at, *d.NextHalf)
	}
}

func TestDirectPollGoesOnWhereTheProgramStopped(t *testing.T) {
	q, d := takenOver(newRig(t))
	for read := uint32(1); read < 20; read += 2 {
		q.cq.push(q, kindSent, read)
		be.PutUint32(q.cq.words, read+1)
		var c work.Completion
		if d.Poll(&c) {
			t.Fatalf("got %+v, which the program has read", c)
		}
		q.cq.push(q, kindSent, read+1)
		if !d.Poll(&c) || c.ID != uint64(read+1) || be.Uint32(q.cq.words) != read+2 {
			t.Fatalf("after %d entries: %+v, and the record is %x", read, c, q.cq.words)
		}
	}
}

func TestRefusedRequestsLeaveTheProgramsWQEsAlone(t *testing.T) {
	q, d := takenOver(newRig(t))
	copy(d.SendRing, bytes.Repeat([]byte{0xee}, len(d.SendRing)))
	want := bytes.Clone(d.SendRing)
	_, postErr := q.PostSend([]work.Send{{Local: local}})
	_, writeErr := d.Write(d.Head, &work.Send{Op: work.OpWrite, Local: local})
	if !errors.Is(postErr, fault.ErrState) || !errors.Is(writeErr, fault.ErrInvalid) || !bytes.Equal(d.SendRing, want) {
		t.Errorf("after %v and %v, the ring has %x", postErr, writeErr, d.SendRing)
	}
}
