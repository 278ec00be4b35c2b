package connectx

import (
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// A service is a QP's transport.
type service uint64

const (
	serviceRC       service = 0
	serviceUC       service = 1
	serviceUD       service = 2
	serviceDCI      service = 5
	serviceDCT      service = 6 // made by a command of its own
	serviceSMI      service = 7 // made on every InfiniBand port, and never used here
	serviceGSI      service = 8
	serviceUMR      service = 12    // the kernel's, for registering memory
	serviceEthernet service = 0x100 // the network interface's send queue, whose frames are dropped
)

func (s service) connected() bool { return s == serviceRC || s == serviceUC }
func (s service) datagram() bool  { return s == serviceUD || s == serviceGSI || s == serviceSMI }

// Where a QP's receives come from.
const (
	ownReceives    = 0
	sharedReceives = 1
)

type qp struct {
	buffer              // the receive queue, then the send queue
	card                *device
	context             []byte
	target              []byte // the context of a DC target, from which the other is derived
	service             service
	number, uar, record uint64

	receiveSize, receiveStride uint64 // in WQEs; in bytes
	sendSize                   uint64 // in blocks
	hasSent                    bool   // it has been ready to send at some time
	counts                     control.Counts
	progress
}

// progress is what a reset of the QP forgets.
type progress struct {
	announced, completed uint16     // blocks that doorbells, and that completions, have covered
	received             uint16     // receive WQEs consumed
	requests             []*request // announced and not yet finished
	timer                *time.Timer
	injected             *injection
	established          bool
}

func (q *qp) get(f ifc.Field) uint64 { return f.Get(q.context) }

// newContext returns an empty QP context.
func newContext() []byte { return ifc.CreateQPInQPC.Bytes(make([]byte, pageSize)) }

func (d *device) createQP(c *command) status {
	q := &qp{context: slices.Clone(ifc.CreateQPInQPC.Bytes(c.in))}
	q.service, q.uar, q.record = service(q.get(ifc.QPCSt)), q.get(ifc.QPCUARPage), q.get(ifc.QPCDbrAddr)
	q.setState(stateReset)
	if q.get(ifc.QPCRQType) == ownReceives {
		q.receiveSize, q.receiveStride = 1<<q.get(ifc.QPCLogRQSize), segmentSize<<q.get(ifc.QPCLogRQStride)
	}
	if q.get(ifc.QPCNoSQ) == 0 {
		q.sendSize = 1 << q.get(ifc.QPCLogSQSize)
	}
	switch {
	case !q.service.connected() && !q.service.datagram() && q.service != serviceUMR && q.service != serviceDCI:
	case q.receiveStride > maxReceiveWQE || q.get(ifc.QPCWQSignature) != 0:
	case q.sendSize > 0 && q.receiveSize*q.receiveStride%blockSize != 0:
	default:
		return d.installQP(q, c, c.addresses(ifc.CreateQPInPAs), q.get(ifc.QPCLogPageSize), q.get(ifc.QPCPageOffset))
	}
	return statusBadParam
}

func (d *device) createEthernetSQ(c *command) status {
	sqc := ifc.CreateSQInCtx.From(c.in)
	q := &qp{
		service: serviceEthernet, uar: ifc.SQCWQUARPage.Get(sqc), record: ifc.SQCWQDbrAddr.Get(sqc),
		sendSize: 1 << ifc.SQCWQLogWQSz.Get(sqc),
		context: ifc.Values{
			ifc.QPCCQNSnd: ifc.SQCCQN.Get(sqc), ifc.QPCUserIndex: ifc.SQCUserIndex.Get(sqc),
		}.Fill(newContext()),
	}
	q.setState(stateReadyToSend)
	return d.installQP(q, c, c.addresses(ifc.CreateSQInCtxWQPAs), ifc.SQCWQLogWQPgSz.Get(sqc), ifc.SQCWQPageOffset.Get(sqc))
}

func (d *device) installQP(q *qp, c *command, pages []uint64, logPage, start uint64) (result status) {
	q.card = d
	var fits bool
	q.buffer, fits = newBuffer(pages, logPage, start, q.receiveSize*q.receiveStride+q.sendSize*blockSize)
	if !fits || q.sendSize > 1<<logMaxQueue || q.sendSize > 0 && d.uars[q.uar] == nil {
		return statusBadParam
	}
	if q.number, result = install(d, kindQP, d.qps, q, c); result == statusOK && q.service == serviceGSI {
		d.gsi = q
	}
	return result
}

func (d *device) destroyQP(c *command) status {
	if q := d.qps[c.object()]; q != nil {
		d.reset(q) // which also makes it deaf, should it still be in a multicast group
		d.retire(q.uar, queueName{kindQP, q.number})
	}
	return remove(d, kindQP, d.qps, c)
}

func (d *device) queryQP(c *command) status {
	q := d.qps[c.object()]
	if q == nil {
		return statusBadResource
	}
	copy(ifc.QueryQPOutQPC.Bytes(c.out), q.context)
	return statusOK
}

// tally applies a change to the counts of both a QP and the device.
func (d *device) tally(q *qp, change func(*control.Counts)) {
	change(&q.counts)
	change(&d.counts)
}

// A syndrome says why a request failed.
type syndrome byte

const (
	success         syndrome = 0x00
	localLength     syndrome = 0x01
	localOperation  syndrome = 0x02
	localProtection syndrome = 0x04
	flushed         syndrome = 0x05
	bindError       syndrome = 0x06
	remoteInvalid   syndrome = 0x12
	remoteAccess    syndrome = 0x13
	remoteOperation syndrome = 0x14
	retryExceeded   syndrome = 0x15
	rnrExceeded     syndrome = 0x16
)

// newCQE starts a completion for the WQE at an index. The vendor syndrome of an
// error is made up, and differs from the syndrome so that a mix-up shows.
func (d *device) newCQE(q *qp, kind byte, index uint16, s syndrome) *cqe {
	e := &cqe{cqeOwnership: kind}
	if s == success {
		be.PutUint64(e[cqeTimestamp:], d.clock())
	} else {
		e[cqeSyndrome], e[cqeVendor] = byte(s), byte(s)|0x80
	}
	be.PutUint32(e[cqeUserIndex:], uint32(q.get(ifc.QPCUserIndex)))
	be.PutUint32(e[cqeQPN:], uint32(q.number))
	be.PutUint16(e[cqeCounter:], index)
	return e
}

// deliver puts a completion on the CQ that a field of the QP names. If it cannot, the QP fails.
func (d *device) deliver(q *qp, cqn ifc.Field, e *cqe, payload []byte, solicited bool) {
	if c := d.cqs[q.get(cqn)]; (c == nil || !d.complete(c, e, payload, solicited)) && q.state() != stateError {
		d.count(q, ifc.QueryQCounterOutCQOverflow)
		d.raise(eventQPFatal, q.number)
		d.fail(q)
	}
}

// fitsCQE reports whether a payload travels inside the completion. The setting's
// low bits count 32-byte units, and two of those need a CQ with wide entries.
func (d *device) fitsCQE(q *qp, setting, cqn ifc.Field, size uint64) bool {
	c := d.cqs[q.get(cqn)]
	return c != nil && size > 0 && size <= min(32*(q.get(setting)&3), c.stride/2)
}
