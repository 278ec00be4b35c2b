package efa

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/efa/control"
)

const (
	stateReset = iota
	stateInit
	stateRTR
	stateRTS
	stateDraining
	stateSendError
	stateError
)

const retryForever = 7

type qp struct {
	device          *device
	number, pd, uar uint16
	reliable        bool // SRD, not UD
	unsolicited     bool // a write with immediate takes no receive
	cqs             [3]*cq
	state           uint32
	qkey, psn       uint32
	rnrRetry        byte
	wasReset        bool
	life            int // counts resets, so that packets under way can tell

	ring      []byte
	written   []byte // for each slot of the ring, a bit for each word
	sendIndex uint16
	sends     []*request

	receiveBase  uint64
	receiveDepth uint32
	receiveIndex uint16
	receives     []posted

	recording *control.Recording // nil unless a test asks
}

func (q *qp) String() string { return fmt.Sprintf("%v: QP %d", q.device, q.number) }

// ringOffset puts a small ring at the end of its page, so that a provider has to heed the offset.
func (q *qp) ringOffset() int { return max(0, page-len(q.ring)) }

func (d *device) createQP(b []byte) ([]byte, verdict) {
	const ud, srd, unsolicited = 1, 2, 4
	c := unpack[struct {
		PD                    uint16
		Type, Flags           byte
		_, ReceiveBase        uint64
		SendCQ, ReceiveCQ     uint32
		_, _                  uint32
		SendBytes, Sends      uint32
		ReceiveBytes, Receive uint32
		UAR                   uint16
	}](b[4:])
	q := &qp{
		device: d, pd: c.PD, uar: c.UAR, reliable: c.Type == srd, unsolicited: c.Flags&unsolicited != 0, rnrRetry: retryForever,
		cqs:         [3]*cq{sendQueue: d.cqs[uint16(c.SendCQ)], receiveQueue: d.cqs[uint16(c.ReceiveCQ)]},
		receiveBase: c.ReceiveBase, receiveDepth: c.ReceiveBytes / descriptorBytes,
	}
	if c.Type != ud && c.Type != srd || d.pds[c.PD] == nil || d.uars[c.UAR] == nil || q.cqs[sendQueue] == nil || q.cqs[receiveQueue] == nil ||
		!powerOfTwo(c.Sends) || c.Sends < minSends || c.Sends > maxSends || c.SendBytes != c.Sends*requestBytes ||
		c.ReceiveBytes != 0 && !powerOfTwo(q.receiveDepth) || q.receiveDepth > maxReceives || c.Receive > q.receiveDepth {
		return nil, illegal
	}
	q.ring, q.written = make([]byte, c.SendBytes), make([]byte, c.Sends)
	number, status := insert(d.qps, maxQPs, q)
	q.number = number
	doorbell := uint32(q.uar)*page + qpDoorbellBytes*uint32(q.number)
	return pack(struct {
		Handle                              uint32
		Number, _, SendSubCQ, ReceiveSubCQ  uint16
		SendDoorbell, ReceiveDoorbell, Ring uint32
	}{
		Handle: uint32(number), Number: number, SendSubCQ: q.subCQ(sendQueue), ReceiveSubCQ: q.subCQ(receiveQueue),
		SendDoorbell: doorbell, ReceiveDoorbell: doorbell + 4, Ring: uint32(number)*maxRingBytes + uint32(q.ringOffset()),
	}), status
}

// modifyQP leaves it to the driver to check the transition.
func (d *device) modifyQP(b []byte) ([]byte, verdict) {
	const setState, setQKey, setPSN, setRNRRetry = 1, 4, 8, 32
	c := unpack[struct {
		Mask, QP, State, _, QKey, PSN uint32
		_, RNRRetry                   byte
	}](b[4:])
	q := d.qps[uint16(c.QP)]
	if q == nil || c.Mask&setRNRRetry != 0 && c.RNRRetry > retryForever {
		return nil, illegal
	}
	if c.Mask&setQKey != 0 {
		q.qkey = c.QKey
	}
	if c.Mask&setPSN != 0 {
		q.psn = c.PSN
	}
	if c.Mask&setRNRRetry != 0 {
		q.rnrRetry = c.RNRRetry
	}
	if c.Mask&setState != 0 {
		q.state = c.State
		switch q.state {
		case stateReset:
			q.forget()
		case stateError:
			q.flush()
		}
	}
	return nil, done
}

func (d *device) queryQP(b []byte) ([]byte, verdict) {
	q := d.qps[le.Uint16(b[4:])]
	if q == nil {
		return nil, illegal
	}
	return pack(struct {
		State, QKey, PSN uint32
		Draining         bool
		RNRRetry         byte
	}{q.state, q.qkey, q.psn, q.state == stateDraining && len(q.sends) > 0, q.rnrRetry}), done
}

func (d *device) destroyQP(b []byte) ([]byte, verdict) {
	n := le.Uint16(b[4:])
	if q := d.qps[n]; q != nil {
		q.forget()
	}
	return remove(d.qps, n)
}

// forget drops all requests without completions. Entries already in a CQ stay there.
func (q *qp) forget() {
	for _, r := range q.sends {
		r.over = true
	}
	q.life++
	q.state, q.wasReset = stateReset, q.wasReset || q.sendIndex != 0
	q.sends, q.receives, q.sendIndex, q.receiveIndex = nil, nil, 0, 0
	clear(q.written)
}
