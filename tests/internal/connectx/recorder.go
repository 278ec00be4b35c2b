package connectx

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

// maxTape bounds the recording of one QP, in bytes.
const maxTape = 64 << 20

// A recorder keeps WQEs by QP number, beyond the life of the QP.
type recorder struct {
	watched map[uint64]bool
	tapes   map[uint64]*tape
}

type tape struct {
	control.Recording
	size int
}

func (r *recorder) watch(qpn uint64, on bool) {
	if r.watched == nil {
		r.watched, r.tapes = map[uint64]bool{}, map[uint64]*tape{}
	}
	r.watched[qpn] = on
}

// room returns the tape on which to record a WQE, or nil.
func (r *recorder) room(qpn uint64, wqe []byte) *tape {
	if !r.watched[qpn] && !r.watched[control.AllQPs] {
		return nil
	}
	if r.tapes[qpn] == nil {
		r.tapes[qpn] = &tape{}
	}
	t := r.tapes[qpn]
	if t.size += len(wqe); t.size > maxTape {
		return nil
	}
	return t
}

func (r *recorder) send(qpn uint64, wqe []byte) {
	if t := r.room(qpn, wqe); t != nil {
		t.Sends = append(t.Sends, wqe)
	}
}

func (r *recorder) receive(qpn uint64, wqe []byte) {
	if t := r.room(qpn, wqe); t != nil {
		t.Receives = append(t.Receives, wqe)
	}
}

func (r *recorder) take(qpn uint64) (control.Recording, error) {
	t := r.tapes[qpn]
	delete(r.tapes, qpn)
	if t == nil {
		return control.Recording{}, nil
	} else if t.size > maxTape {
		return control.Recording{}, fmt.Errorf("QP %#x posted more than %d MiB of WQEs: take its recording more often", qpn, maxTape>>20)
	}
	return t.Recording, nil
}
