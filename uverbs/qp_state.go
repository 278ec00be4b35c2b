package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// State is the state of a queue pair.
type State uint8

// The states of a queue pair, each with the calls or the failure that lead to it.
const (
	StateReset          State = abi.QPStateReset // Reset
	StateInit           State = abi.QPStateInit  // NewQP or Init
	StateReadyToReceive State = abi.QPStateRTR   // ReadyToReceive
	StateReadyToSend    State = abi.QPStateRTS   // ReadyToSend, Connect, Activate or Resume
	StatePaused         State = abi.QPStateSQD   // Pause
	StateSendError      State = abi.QPStateSQE   // a failed send on UC or UD, on hardware
	StateError          State = abi.QPStateErr   // Fail, Drain, or a failed request
)

var stateNames = map[State]string{
	StateReset: "reset", StateInit: "init", StateReadyToReceive: "ready to receive", StateReadyToSend: "ready to send",
	StatePaused: "paused", StateSendError: "send error", StateError: "error",
}

// String returns the state in words.
func (s State) String() string { return nameOf(stateNames, s, "state") }

// DefaultQKey is the Q_Key of a UD or SRD queue pair, unless [InitAttr] sets another. A queue pair takes only the
// datagrams that carry its Q_Key. This is the value that rdma-core's examples and perftest use.
const DefaultQKey = 0x11111111

// InitAttr holds the settings with which a queue pair enters [StateInit].
type InitAttr struct {
	_ struct{}

	Port int    // the device's port; by default that of the QPConfig
	Deny Access // the remote rights that the queue pair refuses, even where a region grants them
	QKey uint32 // on UD and SRD, the key that a datagram must carry; DefaultQKey by default

	// PKey selects the InfiniBand partition by its key, and PKeyIndex by its index in Device.PKeys. Set at most one
	// of them. If both are zero, the queue pair is in the first partition of which the port is a full member. To
	// select entry 0 regardless, set PKey to that entry's key.
	PKey      uint16
	PKeyIndex int
}

// UpdateAttr holds the settings that [QP.Update] can change while a queue pair runs. A zero field leaves its
// setting as it is.
type UpdateAttr struct {
	_ struct{}

	Deny     *Access       // on RC and UC, replaces InitAttr.Deny
	QKey     uint32        // on UD and SRD, replaces InitAttr.QKey
	RNRDelay time.Duration // on RC, replaces ReceiveAttr.RNRDelay
}

var errFixedTarget = fault.Unsupported("a DC target keeps its state and settings until it is closed; close it, and make another")

// A modification is the attributes of one transition; AttrMask says which are set.
type modification = abi.ModifyQP

const max24Bits = 1<<24 - 1

// randomPSN keeps late packets of an earlier connection from being taken for this one's.
func randomPSN() uint32 { return rand.Uint32N(max24Bits + 1) }

// transition runs a change of state or of attributes.
func (q *QP) transition(op string, run func() error) error {
	return q.node.do(op, func() error {
		q.mu.Lock()
		defer q.mu.Unlock()
		return run()
	})
}

func (q *QP) modify(state State, m modification) error {
	m.QPHandle, m.QPState, m.AttrMask = q.queue.Handle(), uint8(state), m.AttrMask|abi.QPAttrState
	return q.node.device.provider.ModifyQP(q.queue, m)
}

// moveTo changes the state, and lets through the posts that the new one allows.
func (q *QP) moveTo(state State, m modification) error {
	if state == StateReadyToReceive {
		memorder.Posting() // receives that were posted earlier can complete only from here on
	}
	if err := q.modify(state, m); err != nil {
		return err
	}
	q.state = state
	q.openGates()
	return nil
}

func (q *QP) openGates() {
	q.send.set(q.queue, q.state >= StateReadyToSend)
	q.recv.set(q.queue, q.state != StateReset && q.config.SRQ == nil && !q.service.SendOnly)
}

func (q *QP) shutGates() {
	q.send.set(q.queue, false)
	q.recv.set(q.queue, false)
}

// deviceState asks the device, which enters the error states by itself.
func (q *QP) deviceState() (State, error) {
	resp, err := q.node.device.provider.QueryQP(q.queue)
	return State(resp.QPState), err
}

func needState(have State, remedy string, want ...State) error {
	if slices.Contains(want, have) {
		return nil
	}
	return fault.Explain(ErrState, "the queue pair is in state %q, but must be in %q; %s", have, want[0], remedy)
}

// Init moves a queue pair from [StateReset] to [StateInit], or changes the settings of a queue pair that is in
// StateInit already.
func (q *QP) Init(attr InitAttr) error {
	return q.transition("init", func() error {
		if err := needState(q.state, "call Reset first", StateReset, StateInit); err != nil {
			return err
		}
		return q.toInit(attr)
	})
}

func (q *QP) toInit(attr InitAttr) error {
	d := q.node.device
	port, err := d.port(cmp.Or(attr.Port, q.config.Port))
	if err != nil {
		return err
	}
	partition, err := d.partitionIndex(port, attr)
	if err != nil {
		return err
	}
	// A port without addresses is no error yet, unless one was asked for.
	source, routed, err := d.guessSource(port, q.config.Source, q.config.Peer)
	if err != nil && (q.config.Peer.IsValid() || q.config.Source != GID{} || !errors.Is(err, ErrInvalid)) {
		return err
	}
	m := modification{AttrMask: abi.QPAttrPort | abi.QPAttrPKeyIndex, PortNum: uint8(port.Number), PKeyIndex: uint16(partition)}
	switch {
	case !q.has(abi.QPAttrQKey):
		attr.QKey = 0
		err = q.setAccess(&m, attr.Deny)
	case attr.Deny&q.servable() != 0:
		err = fault.Unsupported("a %v queue pair cannot deny rights; leave them out of its PD's regions instead", q.config.Transport)
	default:
		attr.QKey = cmp.Or(attr.QKey, DefaultQKey)
		err = setQKey(&m, attr.QKey)
	}
	if err == nil {
		err = q.moveTo(StateInit, m)
	}
	if err != nil {
		return err
	}
	if !q.settled || port.Number != q.port.Number {
		q.source, q.settled = source, routed || q.config.Source.Addr.IsValid()
	}
	q.init, q.port, q.mtu = attr, port, d.sourceMTU(port, q.source)
	return nil
}

func setQKey(m *modification, qkey uint32) error {
	if qkey>>31 != 0 {
		return fault.Invalid("QKey %#x has its top bit set, which is reserved for privileged services", qkey)
	}
	m.AttrMask, m.QKey = m.AttrMask|abi.QPAttrQKey, qkey
	return nil
}

// setAccess gives the queue pair every remote right that is not denied, because the regions decide what a peer may
// touch.
func (q *QP) setAccess(m *modification, deny Access) error {
	if deny&^remoteAccess != 0 {
		return fault.Invalid("Deny is %v, but may hold only remote rights", deny)
	}
	m.AttrMask, m.QPAccessFlags = m.AttrMask|q.service.Attrs&abi.QPAttrAccessFlags, uint32(q.servable()&^deny)
	return nil
}

// servable returns the remote rights that the queue pair is able to honour.
func (q *QP) servable() Access {
	var access Access
	ops := q.node.device.operations(q.service)
	for op, rights := range map[work.Op]Access{
		work.OpWrite: RemoteWrite, work.OpRead: RemoteRead, work.OpFetchAdd: RemoteAtomic, work.OpFlush: RemoteFlush | RemotePersist,
	} {
		if ops.Has(op) {
			access |= rights
		}
	}
	return access
}

// Update changes settings of a queue pair that is ready to send.
func (q *QP) Update(attr UpdateAttr) error {
	return q.transition("update", func() error {
		if q.service.Target {
			return errFixedTarget
		}
		if attr.Deny != nil && !q.has(abi.QPAttrAccessFlags) || attr.QKey != 0 && !q.has(abi.QPAttrQKey) || attr.RNRDelay != 0 && !q.has(abi.QPAttrMinRNRTimer) {
			return fault.Invalid("a field is set that a %v queue pair does not have", q.config.Transport)
		}
		state, err := q.deviceState()
		if err != nil {
			return err
		}
		var m modification
		errs := []error{needState(state, "connect it first", StateReadyToSend)}
		if attr.Deny != nil {
			errs = append(errs, q.setAccess(&m, *attr.Deny))
		}
		if attr.QKey != 0 {
			errs = append(errs, setQKey(&m, attr.QKey))
		}
		if attr.RNRDelay != 0 {
			errs = append(errs, setRNRDelay(&m, attr.RNRDelay))
		}
		if err := errors.Join(errs...); err != nil {
			return err
		}
		if err := q.modify(StateReadyToSend, m); err != nil {
			return err
		}
		q.init.QKey = cmp.Or(attr.QKey, q.init.QKey)
		if attr.Deny != nil {
			q.init.Deny = *attr.Deny
		}
		return nil
	})
}

// Pause stops the send queue. Requests that have begun run to their end, and the device then raises
// [EventQPPaused]. The other requests wait for [QP.Resume]. Pause needs Features.Pause.
func (q *QP) Pause() error {
	return q.transition("pause", func() error {
		if !q.node.device.features.Pause || q.service.SendOnly || q.service.Target {
			return fault.Unsupported("the driver cannot pause a send queue (see Features.Pause); stop posting and wait for the completions instead")
		}
		state, err := q.deviceState()
		if err := cmp.Or(err, needState(state, "connect it first", StateReadyToSend)); err != nil {
			return err
		}
		q.send.lock.Lock()
		if pauser, is := q.send.queue.(provider.Pauser); is {
			pauser.BeforePause()
		}
		q.send.lock.Unlock()
		return q.moveTo(StatePaused, modification{AttrMask: abi.QPAttrEnSQDAsyncNotify, EnSQDAsyncNotify: 1})
	})
}

// Resume lets a queue pair in [StatePaused] or [StateSendError] send again.
func (q *QP) Resume() error {
	return q.transition("resume", func() error {
		resp, err := q.node.device.provider.QueryQP(q.queue)
		state := State(resp.QPState)
		if err := cmp.Or(err, needState(state, "a failed one needs Reset and a new connection", StatePaused, StateSendError)); err != nil {
			return err
		}
		if state == StatePaused && resp.SQDraining != 0 {
			return fault.Explain(ErrState, "requests that had begun before Pause are still running; wait for EventQPPaused")
		}
		if err := q.moveTo(StateReadyToSend, modification{AttrMask: abi.QPAttrCurState, CurQPState: uint8(state)}); err != nil {
			return err
		}
		q.failure.Store(nil)
		q.send.lock.Lock()
		defer q.send.lock.Unlock()
		if pauser, is := q.send.queue.(provider.Pauser); is {
			return pauser.AfterResume()
		}
		return nil
	})
}

// Fail moves the queue pair to [StateError]. Its pending requests, and any later ones, complete with
// [work.StatusFlushed]. Unlike [QP.Drain], Fail does not wait for that.
func (q *QP) Fail() error {
	return q.transition("fail", func() error {
		if q.service.Target {
			return errFixedTarget
		}
		if q.state == StateReset {
			return nil // it has no requests, and the device knows no such transition
		}
		q.settleDoubt()
		q.noteFailure(failedOnRequest)
		return q.moveTo(StateError, modification{})
	})
}

// Reset returns the queue pair to [StateReset], and drops its pending requests and completions as [QP.Close] does. To
// use a connection again, both sides call [QP.Fail] and Reset, exchange their new Endpoints, and call Connect. Fail
// flushes the queue pair's requests and receives into its CQs, which fail with [ErrOverrun] if they lack room. To see
// those completions, call [QP.Drain] in place of Fail, and poll before the reset.
//
// A reset queue pair takes no receives until a call of Init, Connect or Activate. The last two use the InitAttr
// that the queue pair had before.
//
// Soft-RoCE before Linux 6.4 can corrupt the kernel's memory if a packet arrives during the reset. Calling Fail first
// prevents that, so leave it out only if neither side has a request pending. On such a kernel, Reset takes at least 10 ms.
func (q *QP) Reset() error {
	return q.transition("reset", func() error {
		if q.service.Target {
			return errFixedTarget
		}
		return q.reset(q.cleanCQs)
	})
}

// reset moves the queue pair to StateReset. It calls settle once the device has stopped using the queues, and
// before their ledgers are emptied.
func (q *QP) reset(settle func()) error {
	q.shutGates()
	err := q.unbindWindows()
	if resetter, is := q.queue.(provider.Resetter); is && err == nil {
		err = resetter.BeforeReset(q.state == StatePaused)
	}
	if err == nil {
		err = q.moveTo(StateReset, modification{})
	}
	if err != nil {
		q.openGates()
		return fmt.Errorf("leave state %q: %w", q.state, err)
	}
	settle()
	q.send.lock.Lock()
	q.recv.lock.Lock()
	q.queue.Reset()
	memorder.Posting() // a poller reads the ledgers without these locks
	q.recv.lock.Unlock()
	q.send.lock.Unlock()
	q.failure.Store(nil)
	q.mayHoldShared.Store(false)
	q.psn, q.settled = randomPSN(), false
	q.wasReset, q.doubted = true, nil
	q.refreshAddress()
	return nil
}

// refreshAddress keeps Endpoint from offering an address or an MTU that the port has lost since the last
// connection. It ignores errors, because Init meets and reports the same ones.
func (q *QP) refreshAddress() {
	d := q.node.device
	if port, err := d.port(q.port.Number); err == nil {
		q.port = port
	}
	if source, _, err := d.guessSource(q.port, q.config.Source, q.config.Peer); err == nil {
		q.source = source
	}
	q.mtu = d.sourceMTU(q.port, q.source)
}
