package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// A DC request is an RC one with an address vector after its control segment. The vector starts with the key.
const (
	vectorDCKey = vectorQKey
	vectorSize  = vectorEnd - segmentSize
)

// reservedEnd returns where the zeros before the flags of a control segment end. On DC the last two bytes
// name a stream. perftest counts them up even on an initiator without streams, so cards must ignore them there.
func (q *qp) reservedEnd() int {
	if q.service == serviceDCI {
		return flagsOffset - 2
	}
	return flagsOffset
}

// withoutVector returns a DC request as RC would have it.
func (w wqe) withoutVector() wqe { return slices.Concat(w[:segmentSize], w[vectorEnd:]) }

// targetFields says where a target's settings go in the context of the QP that stands for it.
var targetFields = map[ifc.Field]ifc.Field{
	ifc.DCTCUserIndex: ifc.QPCUserIndex, ifc.DCTCCQN: ifc.QPCCQNRcv, ifc.DCTCPD: ifc.QPCPD, ifc.DCTCSRQNXRQN: ifc.QPCSRQNRMPNXRQN,
	ifc.DCTCRre: ifc.QPCRre, ifc.DCTCRwe: ifc.QPCRwe, ifc.DCTCRae: ifc.QPCRae, ifc.DCTCMinRNRNak: ifc.QPCMinRNRNak, ifc.DCTCMTU: ifc.QPCMTU,
	ifc.DCTCCounterSetID: ifc.QPCCounterSetID, ifc.DCTCPkeyIndex: ifc.QPCPrimaryAddressPathPkeyIndex,
	ifc.DCTCMyAddrIndex: ifc.QPCPrimaryAddressPathSrcAddrIndex,
}

func (d *device) createTarget(c *command) (result status) {
	q := &qp{card: d, service: serviceDCT, target: slices.Clone(ifc.CreateDCTInDCTContextEntry.Bytes(c.in)), context: newContext()}
	for from, to := range targetFields {
		to.Set(q.context, from.Get(q.target))
	}
	ifc.QPCRQType.Set(q.context, sharedReceives)
	q.setState(stateReadyToReceive)
	q.established = true // a target raises no event for that
	if !validMTU(q.get(ifc.QPCMTU)) || q.get(ifc.QPCPrimaryAddressPathSrcAddrIndex) >= gidTableSize ||
		d.srqs[q.get(ifc.QPCSRQNRMPNXRQN)] == nil || d.cqs[q.get(ifc.QPCCQNRcv)] == nil {
		return statusBadParam
	}
	q.number, result = install(d, kindQP, d.qps, q, c)
	return result
}

// onTarget makes a handler of a command that names a target.
func onTarget(handle func(*device, *qp, *command) status) handler {
	return func(d *device, c *command) status {
		q := d.qps[c.object()]
		if q == nil || q.service != serviceDCT {
			return statusBadResource
		}
		return handle(d, q, c)
	}
}

// drainTarget stops a target. The driver waits for the event before it destroys it.
func (d *device) drainTarget(q *qp, _ *command) status {
	q.setState(stateReset)
	d.raise(eventDrained, q.number)
	return statusOK
}

func (d *device) destroyTarget(q *qp, c *command) status {
	if q.state() != stateReset {
		return statusBadQPState
	}
	return remove(d, kindQP, d.qps, c)
}

func (*device) queryTarget(q *qp, c *command) status {
	copy(ifc.QueryDCTOutDCTContextEntry.Bytes(c.out), q.target)
	return statusOK
}

// sendToTarget carries a request of an initiator to the target that its vector names, and the response back.
func (d *device) sendToTarget(q *qp, w wqe, local scatter) outcome {
	packets := q.packetsFor(local.size())
	p, canSend := d.datagramPacket(q, w)
	if !canSend {
		return outcome{syndrome: retryExceeded}
	}
	d.countTraffic(ifc.QueryVportCounterOutTransmittedIBUnicast, packets, local.size())
	card := d.destination(p)
	if card == nil || !card.qps[p.qpn].serves(p) {
		return outcome{syndrome: retryExceeded}
	}
	target := card.qps[p.qpn]
	card.countTraffic(ifc.QueryVportCounterOutReceivedIBUnicast, packets, local.size())
	if be.Uint64(w[vectorDCKey:]) != be.Uint64(ifc.DCTCDCAccessKey.Bytes(target.target)) {
		ifc.DCTCDCAccessKeyViolationCount.Add(target.target, 1)
		return outcome{syndrome: remoteAccess}
	}
	return card.respond(q, target, message{wqe: w.withoutVector(), packet: p, data: local, source: uint32(q.number)})
}

// serves reports whether q is a target that takes a packet which has reached its card: one in its partition, and sent to its address.
func (q *qp) serves(p packet) bool {
	if !q.receiving() || q.service != serviceDCT || !mayTalk(p.pkey, q.pkey()) {
		return false
	}
	own := q.card.port.addresses[q.get(ifc.QPCPrimaryAddressPathSrcAddrIndex)]
	return q.card.infiniBand() || own.gid == p.to && own.routable == p.from.routable
}
