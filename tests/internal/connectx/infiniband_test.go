package connectx

import (
	"reflect"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

func TestParseSubnet(t *testing.T) {
	got, err := ParseSubnet("0x7FFF, 8001,GRH,sl3")
	if want := (&Subnet{PKeys: []uint16{0x7fff, 0x8001}, GRHRequired: true, ServiceLevel: 3}); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for list, want := range map[string]string{
		"": `"" is not`, "grh": "needs a partition key", "ffff,sl16": "no sl16", "10000": `"10000" is not`, "ffff,sl": `"sl" is not`,
		strings.Repeat("1,", pkeyTableSize) + "1": "holds 128 keys",
	} {
		if _, err := ParseSubnet(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", list, err, want)
		}
	}
}

func (v *driver) partition(pkeys ...uint16) {
	v.mustAsk(control.Request{Verb: control.VerbPartitions, Card: v.dev.index, PKeys: pkeys})
}

func inPartition(index uint64) ifc.Values {
	return ifc.Values{ifc.QPCPrimaryAddressPathPkeyIndex: index}
}

func TestInfiniBandRefusesAWrongPath(t *testing.T) {
	twoCards(t, &Subnet{PKeys: []uint16{0x7fff, 0x8001, 0x8002}}, func(x, y *driver) {
		y.partition(0x7fff, 0x0002, 0x8001)
		y.expectEvents(eventPortChange)
		global := func(source uint64) ifc.Values {
			return ifc.Values{ifc.QPCPrimaryAddressPathPkeyIndex: 1, ifc.QPCPrimaryAddressPathGRH: 1, ifc.QPCPrimaryAddressPathSrcAddrIndex: source}
		}
		back, wrongGID := toward(x, inPartition(2)), toward(y, global(0))
		wrongGID.to = x.dev.portGID()
		for name, test := range map[string]struct {
			fromX, fromY end
			want         bool
		}{
			"full members":         {toward(y, inPartition(1)), back, true},
			"a full and a limited": {toward(y, inPartition(2)), toward(x, inPartition(1)), true},
			"limited members":      {toward(y, nil), toward(x, nil), false},
			"two partitions":       {toward(y, inPartition(1)), toward(x, inPartition(1)), false},
			"unused entries":       {toward(y, inPartition(9)), toward(x, inPartition(9)), false},
			"the wrong card":       {toward(x, inPartition(1)), back, false},
			"a GRH":                {toward(y, global(0)), back, true},
			"an unused source GID": {toward(y, global(1)), back, false},
			"another card's GID":   {wrongGID, back, false},
		} {
			if got := delivers(joinCards(x, y, test.fromX, test.fromY)); got != test.want {
				t.Errorf("%s: delivered is %t", name, got)
			}
		}
		x.mustAsk(control.Request{Verb: control.VerbLink, Card: 1})
		if delivers(joinCards(x, y, toward(y, inPartition(1)), back)) {
			t.Error("delivered without a cable")
		}
	})
}

func TestVirtualFunctionNeedsAGRH(t *testing.T) {
	twoCards(t, &Subnet{PKeys: []uint16{0xffff}, GRHRequired: true}, func(x, y *driver) {
		for _, grh := range []bool{false, true} {
			context := ifc.Values{ifc.QPCPrimaryAddressPathGRH: bit(grh)}
			if got := delivers(joinCards(x, y, toward(y, context), toward(x, context))); got != grh {
				t.Errorf("with GRH %t, delivered is %t", grh, got)
			}
		}
	})
}

func lidVector(lid uint16, qpn uint64) []byte {
	vector := vectorSegment(gid{}, mac{}, qpn)
	be.PutUint16(vector[vectorLID-segmentSize:], lid)
	return vector
}

// administer sends a query to the subnet manager, and returns the status and the record of the answer.
func (q *testQP) administer(method byte, attribute uint16, fields uint64, record []byte) (uint16, []byte) {
	q.Helper()
	query, answer := q.alloc(madSize), q.alloc(networkHeaderSize+madSize)
	mad := q.at(query)
	mad[madClass], mad[madMethod] = classAdministration, method
	be.PutUint16(mad[madAttribute:], attribute)
	be.PutUint64(mad[madFields:], fields)
	copy(mad[madRecord:], record)
	q.postReceive(answer, networkHeaderSize+madSize)
	q.post(opSend, lidVector(managerLID, gsiQPN), dataSegment(madSize, q.key, query))
	if e := q.cq.expect(cqeSend, success); be.Uint16(e[cqeSourceLID:]) != managerLID {
		q.Errorf("completion %x is not from the manager", e)
	}
	q.cq.expect(cqeRequester, success)
	mad = q.at(answer + networkHeaderSize)
	return be.Uint16(mad[madStatus:]), mad[madRecord:madSize]
}

func TestManagerFindsPathsWithinPartitions(t *testing.T) {
	twoCards(t, &Subnet{PKeys: []uint16{0x7fff, 0x8001, 0x8002}, ServiceLevel: 3}, func(x, y *driver) {
		y.partition(0x7fff, 0x0001)
		gsi, from, to := newDatagramQP(x, serviceGSI), x.dev.portGID(), y.dev.portGID()
		for pkey, want := range map[uint16]uint16{0x8001: madOK, 0xffff: madNoRecords, 0x8002: madNoRecords} {
			query := make([]byte, 64)
			copy(query[8:], to[:])
			copy(query[24:], from[:])
			be.PutUint16(query[50:], pkey)
			got, record := gsi.administer(methodGet, attributePath, 1<<13, query)
			if got != want || got == madOK && (be.Uint32(record[40:]) != 6<<16|5 || record[53] != 3) {
				t.Errorf("partition %#x: status %#x and record %x, want status %#x", pkey, got, record[:64], want)
			}
		}
	})
}

func TestMulticastReachesOnlyCardsThatJoined(t *testing.T) {
	twoCards(t, &Subnet{PKeys: []uint16{0xffff}}, func(x, y *driver) {
		a, b, gsi := newDatagramQP(x, serviceUD), newDatagramQP(y, serviceUD), newDatagramQP(y, serviceGSI)
		group, port := gid{0xff, 0x12, 15: 1}, y.dev.portGID()
		in := layout(ifc.Values{objectNumber: b.number}, nil)
		copy(ifc.AttachToMCGInMulticastGID.From(in), group[:])
		y.must(ifc.OpAttachToMCG, nil, in)
		member := append(append(group[:], port[:]...), make([]byte, 20)...)
		be.PutUint16(member[memberPkey:], 0xffff)
		member[memberState] = 1
		vector := lidVector(firstMulticastLID, multicastQPN)
		vector[vectorRoute-segmentSize], vector[vectorLevel-segmentSize] = vectorGlobal, 9
		copy(vector[vectorGID-segmentSize:], group[:])
		send := func() *cqe {
			b.postReceive(y.alloc(64), 64)
			a.post(opSend, vector, inlineSegment("x"))
			return b.cq.poll()
		}
		if e := send(); e != nil {
			t.Errorf("before the join: %x", e)
		}
		gsi.administer(methodSet, attributeMember, 0, member)
		if e := send(); e == nil || be.Uint16(e[cqeSourceLID:]) != 5 || be.Uint32(e[cqeSource:]) != sourceHasHeader|9<<24|uint32(a.number) {
			t.Errorf("after the join: %x, want LID 5, a GRH and level 9", e)
		}
		gsi.administer(methodDelete, attributeMember, 0, member)
		if e := send(); e != nil {
			t.Errorf("after leaving: %x", e)
		}
	})
}
