package session

import (
	"errors"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// Soft-RoCE takes a shared buffer at a message's first packet, and does not flush it when the queue pair
// fails. Nothing tells which buffer that was. But the queue pair remembers it even through a reset, and
// completes it with the next request that it has to refuse. So it is given such a request before it is closed.

// closeQP closes the queue pair, after recovering any shared buffer that it holds. If that is not possible now, as while
// the link is down, the domain keeps the queue pair and tries again later.
func (c *Conn) closeQP() error {
	d := c.domain
	c.mu.Lock()
	mayHold := c.remote.IsValid() && c.goodbye == nil && !c.peerEnded && c.shared != nil
	c.mu.Unlock()
	if !mayHold || !verbs.Caps(d.Device()).KeepsSharedReceive || d.reclaim(c.qp) {
		return c.qp.Close()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.undrained = append(d.undrained, c.qp)
	return nil
}

func (d *Domain) retryUndrained() {
	d.mu.Lock()
	waiting := d.undrained
	d.undrained = nil
	d.mu.Unlock()
	// Stop at the first failure, because the other queue pairs would most likely fail too.
	for len(waiting) > 0 && d.reclaim(waiting[0]) {
		_ = waiting[0].Close() // if this fails, closing the PD reports it
		waiting = waiting[1:]
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(waiting) > 0 {
		d.undrained = slices.Concat(d.undrained, waiting[1:], waiting[:1])
	}
}

// reclaim reposts the shared buffer that a drained queue pair holds, if it holds one. It returns false if the attempt must
// be repeated later.
func (d *Domain) reclaim(qp *uverbs.QP) bool {
	d.mu.Lock()
	closing := d.refusal != nil
	d.mu.Unlock()
	if closing {
		return true
	}
	err := d.provokeRefusal(qp)
	d.reactor.Flush()
	return err == nil || errors.Is(err, uverbs.ErrClosed) || errors.Is(err, uverbs.ErrDeviceLost)
}

var errNotRefused = errors.New("the queue pair has not refused the request")

// provokeRefusal connects qp to a second queue pair, and has that one write with a key that does not exist.
func (d *Domain) provokeRefusal(qp *uverbs.QP) (err error) {
	cq, err := d.Device().NewCQ(uverbs.CQConfig{Size: 2})
	if err != nil {
		return err
	}
	defer cq.Close() // and with it the writer
	writer, err := d.pd.NewQP(uverbs.QPConfig{SendCQ: cq, SendDepth: 1, RecvDepth: 1, MaxInline: 1, Port: qp.Config().Port})
	if err == nil {
		err = qp.Reset()
	}
	if err != nil {
		return err
	}
	// qp sends its refusal to itself, because the kernel would log a failure if the writer received it.
	source := writer.Endpoint()
	source.QPN = qp.Number()
	if err = qp.Connect(source, uverbs.ConnectConfig{}); err == nil {
		err = writer.Connect(qp.Endpoint(), uverbs.ConnectConfig{})
	}
	if err == nil {
		_, err = writer.PostSend(work.Send{Op: work.OpWrite, Inline: []byte{0}, Remote: work.Remote{Len: 1}})
	}
	if err != nil {
		return err
	}
	for pause := 10 * time.Microsecond; pause < drainTime; pause *= 2 {
		attr, err := qp.Query()
		if err != nil || attr.State == uverbs.StateError {
			return err
		}
		if writer.Err() != nil {
			break
		}
		time.Sleep(pause)
		_, _ = cq.Poll(make([]work.Completion, 1)) // so that the writer learns if it has failed
	}
	return errNotRefused
}
