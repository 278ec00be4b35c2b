package sim

import (
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

type cmState uint8

const (
	cmIdle cmState = iota
	cmBound
	cmListening
	cmAddrResolved
	cmRouteResolved
	cmRequestSent
	cmRequestReceived
	cmReplySent
	cmReplyReceived
	cmEstablished
	cmDisconnectSent
	cmDisconnectReceived
	cmOver
	cmRemoved
	cmDestroyed
)

// Linux repeats an unanswered message like this, for over a minute in all.
const (
	cmTimeout = timeoutUnit << 20
	cmRetries = 15
)

// A cmID is one end of a connection, or a listener.
type cmID struct {
	file          *cmFile
	number        uint32
	uid           uint64
	state         cmState
	local, remote kernel.SockAddr
	oneFamily     bool
	path          abi.PathRec

	backlog int
	unread  []*cmID // requests whose event is still queued

	peer    *cmID
	psn     uint32           // the first that this side expects
	heard   abi.UCMConnParam // the peer's request or reply, from this side's point of view
	pending *cmMessage
}

// A cmMessage is one that is sent again until it arrives.
type cmMessage struct {
	deliver func() bool
	timer   *time.Timer
}

func (id *cmID) enter(state cmState) {
	id.state = state
	if id.pending != nil {
		id.pending.timer.Stop()
		id.pending = nil
	}
}

func (id *cmID) reachesPeer() bool {
	near := id.file.device
	return near.fabric.connected(near, near.fabric.find(id.remote.Addr))
}

// send enters state, and stays there until deliver gets through and moves on. If it
// never does, the user gets the event failure.
func (id *cmID) send(state cmState, failure uint32, deliver func() bool) {
	id.enter(state)
	m := &cmMessage{deliver: func() bool { return id.reachesPeer() && deliver() }}
	if m.deliver() {
		return
	}
	retries, fabric := 0, id.file.device.fabric
	id.pending = m
	m.timer = time.AfterFunc(cmTimeout, func() {
		fabric.mu.Lock()
		defer fabric.mu.Unlock()
		retries++
		switch {
		case id.pending != m:
		case retries > cmRetries:
			id.enter(cmOver)
			id.raise(failure, -int32(syscall.ETIMEDOUT), nil)
		case !id.resend():
			m.timer.Reset(cmTimeout)
		}
	})
}

func (id *cmID) resend() bool {
	if id.pending == nil || !id.pending.deliver() {
		return false
	}
	id.enter(id.state)
	return true
}

// linkHealed sends at once what is waiting to be sent again.
func (m *manager) linkHealed() {
	for _, id := range m.ids {
		id.resend()
	}
}

// received returns what the other side makes of param: its data padded, and its depths swapped.
func received(param abi.UCMConnParam, size uint8) abi.UCMConnParam {
	clear(param.PrivateData[param.PrivateDataLen:])
	param.PrivateDataLen, param.Valid = size, 0
	param.ResponderResources, param.InitiatorDepth = param.InitiatorDepth, param.ResponderResources
	param.RetryCount, param.RNRRetryCount = min(param.RetryCount, forever), min(param.RNRRetryCount, forever)
	return param
}

func (id *cmID) connect(param abi.UCMConnParam) error {
	if id.state != cmRouteResolved || param.Valid == 0 || param.PrivateDataLen > kernel.ConnectDataSize {
		return syscall.EINVAL
	}
	id.psn = rand.Uint32N(psnMask)
	id.send(cmRequestSent, abi.CMEventUnreachable, func() bool {
		listener, reason := id.file.device.fabric.find(id.remote.Addr).cm.listener(id.remote)
		switch {
		case listener == nil:
			id.rejected(reason, nil)
			return true
		case len(listener.unread) == listener.backlog:
			return false
		}
		child := listener.file.newID(0)
		child.state, child.psn, child.heard = cmRequestReceived, rand.Uint32N(psnMask), received(param, kernel.ConnectDataSize)
		child.local, child.remote, child.path = id.remote, id.local, id.path
		child.local.Scope, child.remote.Scope = 0, 0 // a request does not carry them
		child.peer, id.peer = id, child
		listener.unread = append(listener.unread, child)
		listener.raise(abi.CMEventConnectRequest, 0, &child.heard).ID = child.number
		return true
	})
	return nil
}

func (id *cmID) accept(uid uint64, param abi.UCMConnParam) error {
	if param.Valid == 0 {
		return id.confirm()
	}
	if id.state != cmRequestReceived || param.PrivateDataLen > kernel.AcceptDataSize {
		return syscall.EINVAL
	}
	id.uid = uid
	id.send(cmReplySent, abi.CMEventUnreachable, func() bool {
		peer := id.peer
		if peer.state != cmRequestSent {
			return false
		}
		peer.enter(cmReplyReceived)
		peer.heard = received(param, kernel.AcceptDataSize)
		peer.raise(abi.CMEventConnectResponse, 0, &peer.heard)
		return true
	})
	return nil
}

func (id *cmID) confirm() error {
	if id.state != cmReplyReceived {
		return syscall.EINVAL
	}
	id.enter(cmEstablished)
	if peer := id.peer; peer.state == cmReplySent {
		// If this is lost, it is the peer that asks again.
		peer.send(cmReplySent, abi.CMEventUnreachable, func() bool {
			peer.enter(cmEstablished)
			peer.raise(abi.CMEventEstablished, 0, nil)
			return true
		})
	}
	return nil
}

func (id *cmID) reject(data []byte) error {
	if id.state < cmRequestSent || id.state > cmReplyReceived || len(data) > kernel.RejectDataSize {
		return syscall.EINVAL
	}
	id.sendRejection(kernel.RejectByProgram, data)
	return nil
}

// sendRejection sends it only once.
func (id *cmID) sendRejection(reason int32, data []byte) {
	id.enter(cmOver)
	if id.peer != nil && id.reachesPeer() {
		id.peer.rejected(reason, data)
	}
}

func (id *cmID) rejected(reason int32, data []byte) {
	if id.state > cmDisconnectSent {
		return
	}
	id.enter(cmOver)
	param := abi.UCMConnParam{PrivateDataLen: kernel.RejectDataSize}
	copy(param.PrivateData[:], data)
	id.raise(abi.CMEventRejected, reason, &param)
}

func (id *cmID) disconnect() error {
	switch {
	case id.state < cmRequestSent:
		return syscall.EINVAL
	case id.state == cmEstablished:
		id.send(cmDisconnectSent, abi.CMEventDisconnected, func() bool {
			if !id.peer.disconnected(cmDisconnectReceived) {
				id.disconnected(cmOver) // the peer's kernel answers for an identifier that is gone
			}
			return true
		})
	case id.state == cmDisconnectReceived:
		id.enter(cmOver)
		if id.reachesPeer() {
			id.peer.disconnected(cmOver)
		}
	}
	return nil
}

// disconnected enters state and tells the user, if there was a connection.
func (id *cmID) disconnected(state cmState) bool {
	if id.state < cmReplySent || id.state > cmDisconnectSent {
		return false
	}
	id.enter(state)
	id.raise(abi.CMEventDisconnected, 0, nil)
	return true
}

// hangUp sends the last message of an identifier that is being destroyed.
func (id *cmID) hangUp() {
	switch id.state {
	case cmRequestSent:
		id.sendRejection(kernel.RejectTimeout, nil)
	case cmRequestReceived, cmReplySent, cmReplyReceived:
		id.sendRejection(kernel.RejectByProgram, nil)
	case cmEstablished, cmDisconnectReceived:
		_ = id.disconnect() // cannot fail in these states
	}
}

// suggest fills in the attributes for a queue pair's move to state, with Linux's
// unhelpful RNR timer of 655 ms.
func (id *cmID) suggest(state uint32, target []byte) error {
	const ackTimeout = 17
	attr := abi.QPAttr{QPState: state, QPAttrMask: abi.QPAttrState}
	switch {
	case state == abi.QPStateInit && id.onDevice() && id.state <= cmEstablished:
		attr.QPAttrMask |= initMasks.rc
		attr.PortNum = portNumber
	case id.state < cmRequestReceived || id.state > cmEstablished:
		return syscall.EINVAL
	case state == abi.QPStateRTR:
		attr.QPAttrMask |= pathAttrs | respondAttrs
		attr.PathMTU, attr.DestQPNum, attr.RQPSN, attr.MaxDestRdAtomic = id.path.MTU, id.heard.QPNum, id.psn, id.heard.ResponderResources
		source := slices.Index(id.file.device.gids[:], id.local.Addr)
		grh := abi.GlobalRoute{
			DGID: id.remote.Addr.As16(), SGIDIndex: uint8(source),
			HopLimit: id.path.HopLimit, TrafficClass: id.path.TrafficClass, FlowLabel: id.path.FlowLabel.Host(),
		}
		attr.AHAttr = abi.AHAttr{GRH: grh, SL: id.path.SL, IsGlobal: 1, PortNum: portNumber}
	case state == abi.QPStateRTS:
		attr.QPAttrMask |= abi.QPAttrSQPSN | retryAttrs
		attr.SQPSN, attr.Timeout, attr.MaxRdAtomic = id.peer.psn, ackTimeout, id.heard.InitiatorDepth
		attr.RetryCnt, attr.RNRRetry = id.heard.RetryCount, id.heard.RNRRetryCount
	default:
		return syscall.EINVAL
	}
	encode(target, attr)
	return nil
}
