package portcounters_test

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/portcounters"
)

type reading = portcounters.Reading

func Example() {
	before := portcounters.Reading{"port_xmit_data": 1000, "packet_seq_err": 2, "np_cnp_sent": 5}
	after := portcounters.Reading{"port_xmit_data": 1250, "packet_seq_err": 9, "np_cnp_sent": 80}
	fmt.Println(*portcounters.TrafficBetween(before, after).SentBytes, "bytes sent")
	for _, change := range portcounters.RisenErrors(before, after) {
		fmt.Printf("%s +%d: %s\n", change.Name, change.Increase, change.Meaning)
	}
	// Output:
	// 1000 bytes sent
	// packet_seq_err +7: the peer reported lost packets
}

func TestTrafficInEachDriversUnits(t *testing.T) {
	for name, c := range map[string]struct {
		after reading
		want  string
	}{
		"mlx5":      {reading{"port_xmit_data": 11, "port_rcv_data": 12, "port_xmit_packets": 13, "port_rcv_packets": 14}, "4 8 3 4"},
		"efa":       {reading{"tx_bytes": 11, "rx_bytes": 12, "tx_pkts": 13, "rx_pkts": 14, "send_bytes": 99}, "1 2 3 4"},
		"rxe":       {reading{"sent_pkts": 13, "rcvd_pkts": 14}, "- - 3 4"},
		"cleared":   {reading{"port_xmit_data": 3, "port_xmit_packets": 0}, "12 - 0 -"},
		"saturated": {reading{"symbol_error": 0, "port_xmit_data": math.MaxUint32, "port_rcv_data": 10 + 1<<32}, "- 17179869184 - -"},
	} {
		before := reading{}
		for counter := range c.after {
			before[counter] = 10
		}
		traffic, got := portcounters.TrafficBetween(before, c.after), ""
		for _, amount := range []*uint64{traffic.SentBytes, traffic.ReceivedBytes, traffic.SentPackets, traffic.ReceivedPackets} {
			if amount == nil {
				got += " -"
			} else {
				got += fmt.Sprint(" ", *amount)
			}
		}
		if got[1:] != c.want {
			t.Errorf("%s: got%s, want %s", name, got, c.want)
		}
	}
}

func TestTroubles(t *testing.T) {
	before := reading{"symbol_error": 65535, "link_downed": 250, "out_of_sequence": 900, "req_cqe_flush_error": 1,
		"port_rcv_errors": 0, "rx_write_requests": 1, "tx_roce_discards": 1, "deferred": 1}
	after := reading{"symbol_error": 65535, "link_downed": 255, "out_of_sequence": 4, "req_cqe_flush_error": 3,
		"port_rcv_errors": 0, "rx_write_requests": 9, "tx_roce_discards": 2, "deferred": 2, "packet_seq_err": 77}
	var got, risen []string
	for _, c := range portcounters.Troubles(before, after) {
		got = append(got, fmt.Sprint(c.Name, " ", c.Severity, " ", c.Increase, c.Total, c.Saturated, c.Restarted))
	}
	if want := []string{
		"link_downed error 5 255 true false", "out_of_sequence error 4 4 false true", "req_cqe_flush_error notice 2 3 false false",
		"symbol_error error 0 65535 true false", "tx_roce_discards error 1 2 false false",
	}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	for _, c := range portcounters.RisenErrors(before, after) {
		risen = append(risen, c.Name)
	}
	if want := []string{"link_downed", "out_of_sequence", "tx_roce_discards"}; !slices.Equal(risen, want) {
		t.Errorf("%q rose, want %q", risen, want)
	}
	if rxe := portcounters.Troubles(reading{"link_downed": 0}, reading{"link_downed": 255}); rxe[0].Saturated {
		t.Error("Soft-RoCE's link_downed has 64 bits, and is taken for saturated at 255")
	}
}

func TestNoCounterRisesByMoreThanItsValue(t *testing.T) {
	readings := rapid.MapOf(rapid.SampledFrom([]string{"symbol_error", "link_downed", "rx_drops", "send_err"}), rapid.Uint64())
	rapid.Check(t, func(t *rapid.T) {
		before, after := readings.Draw(t, "before"), readings.Draw(t, "after")
		for _, c := range portcounters.Troubles(before, after) {
			if c.Increase > after[c.Name] {
				t.Fatalf("%+v", c)
			}
		}
		if risen := portcounters.RisenErrors(after, maps.Clone(after)); len(risen) > 0 {
			t.Fatalf("nothing has changed, but %+v rose", risen)
		}
	})
}
