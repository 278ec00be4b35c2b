package efa

// The features that GET_FEATURE describes.
const (
	featureDevice      = 1
	featureAsyncEvents = 2
	featureNetwork     = 3
	featureQueues      = 4
	featureHints       = 5
	featureEventQueues = 7
)

func (d *device) feature(c []byte) ([]byte, verdict) {
	switch c[17] {
	case featureDevice:
		return d.attributes(), done
	case featureAsyncEvents: // their groups; none is ever sent
		return pack(uint32(0x1e)), done
	case featureNetwork:
		return le.AppendUint32(pack(d.gid), maxMessage), done
	case featureQueues:
		return pack(struct {
			QPs, Sends, Inline, Receives, CQs, CQEs uint32
			SubCQs, MinSends, SendSGEs, RecvSGEs    uint16
			Regions, Pages, PDs, AHs, RingBytes     uint32
			RDMASGEs, Batch                         uint16
		}{
			maxQPs, maxSends, maxInline, maxReceives, maxCQs, maxCQEs, d.subCQs(), minSends, maxSendSGEs, maxRecvSGEs,
			maxRegions, maxPages, maxPDs, maxAHs, maxRingBytes, 1, maxBatch,
		}), done
	case featureHints: // zeros leave the driver its own time-outs
		return nil, done
	case featureEventQueues:
		return pack(struct{ Queues, Depth, EventMask uint32 }{maxEQs, maxEQEs, 1}), done
	}
	return nil, unsupported
}

func (d *device) attributes() []byte {
	const read, rnrRetry, write, unsolicited = 1, 2, 8, 16
	a := struct {
		Features, PageSizes       uint64
		Versions                  [3]uint32
		DoorbellBAR               uint16
		PhysicalBits, VirtualBits byte
		Caps, MaxRDMA             uint32
		GUID                      [8]byte
	}{
		Features:  1<<featureDevice | 1<<featureAsyncEvents | 1<<featureNetwork | 1<<featureQueues | 1<<featureHints,
		PageSizes: 1<<32 - page, Versions: [3]uint32{1, 1, 1}, DoorbellBAR: doorbellBAR, PhysicalBits: 48, VirtualBits: 57,
		Caps: rnrRetry, GUID: [8]byte(d.gid[8:]),
	}
	if !d.NoInterrupts {
		a.Features |= 1 << featureEventQueues
	}
	if !d.NoReads {
		a.Caps, a.MaxRDMA = a.Caps|read, maxRDMA
	}
	if d.writes() {
		a.Caps |= write | unsolicited
	}
	return pack(a)
}

// statistics is what the driver shows as hw_counters.
type statistics struct {
	packets  struct{ SentBytes, Sent, ReceivedBytes, Received, Dropped uint64 }
	messages struct{ SentBytes, Sent, ReceivedBytes, Received uint64 }
	rdma     [opWrite + 1]struct{ Requests, Bytes, Errors, ServedBytes uint64 }
}

func (d *device) statistics(c []byte) ([]byte, verdict) {
	kinds := [][]byte{pack(d.stats.packets), pack(d.stats.messages), pack(d.stats.rdma[opRead]), pack(d.stats.rdma[opWrite])}
	if kind := int(c[16]); kind < len(kinds) {
		return kinds[kind], done
	}
	return nil, illegal
}

func (s *statistics) countRequest(op byte, length uint32, result status) {
	switch {
	case op == opSend && result == success:
		s.messages.Sent++
		s.messages.SentBytes += uint64(length)
	case op <= opWrite && result == success:
		s.rdma[op].Requests++
		s.rdma[op].Bytes += uint64(length)
	case op <= opWrite:
		s.rdma[op].Errors++
	}
}

func countPacket(from, to *device, bytes int) {
	from.stats.packets.Sent++
	from.stats.packets.SentBytes += uint64(bytes)
	to.stats.packets.Received++
	to.stats.packets.ReceivedBytes += uint64(bytes)
}
