package check

import (
	"encoding/json"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func wantJSON[T any](t *testing.T, value T, want string) {
	t.Helper()
	got, err := json.Marshal(value)
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v\nwant %s", got, err, want)
	}
}

func TestRecordsOfVersion1(t *testing.T) {
	wantJSON(t, introduction{wireVersion, "id", true, 7, "t", Settings{time.Second, time.Millisecond, true, 1, 2, 3}},
		`{"version":1,"identity":"id","usable":true,"tcp_port":7,"token":"t",`+
			`"settings":{"timeout_ns":1000000000,"duration_ns":1000000,"quick":true,"traffic_class":1,"service_level":2,"pkey":3}}`)
	wantJSON(t, greeting{"t", 4}, `{"token":"t","round":4}`)
	wantJSON(t, []match{{0, 3}, {1, 2}}, `[[0,3],[1,2]]`)
	wantJSON(t, verdict{2}, `{"failures":2}`)
	gid := netip.MustParseAddr("10.0.0.1")
	wantJSON(t, roundResult{Error: "e", Rails: []pairtest.Result{{
		LeaderPort: "a", FollowerPort: "b", LeaderGID: gid, FollowerGID: gid.Next(), MTU: 1024, Passed: []string{"p"}, Checked: 1, Latency: 2, TailLatency: 3,
		GbpsOut: 4, GbpsIn: 5, Failures: []pairtest.Failure{{Test: "t", Cause: pairtest.CauseMTU, Detail: "d", Remedy: "r", AtLeader: true}}, Warnings: []string{"w"},
	}}}, `{"rails":[{"leader_port":"a","follower_port":"b","leader_gid":"10.0.0.1","follower_gid":"10.0.0.2","mtu":1024,"passed":["p"],"checked":1,`+
		`"latency_ns":2,"tail_latency_ns":3,"gbps_out":4,"gbps_in":5,`+
		`"failures":[{"test":"t","cause":"mtu","detail":"d","remedy":"r","at_leader":true}],"warnings":["w"]}],"error":"e"}`)
}

func TestTheDoorAdmitsOnlyThePartnerOfTheRound(t *testing.T) {
	meeting, err := launcher.Meet(t.Context(), launcher.Job{Size: 1}, launcher.Config{Purpose: purpose})
	expect.OK(t, err)
	defer meeting.Close()
	d, port, err := openDoor(meeting, "secret", time.Minute)
	expect.OK(t, err)
	defer d.close()
	addr := netip.AddrPortFrom(meeting.Host(0), port)

	silent, err := net.Dial("tcp", addr.String())
	expect.OK(t, err)
	defer silent.Close()
	var partner net.Conn
	for _, hello := range []greeting{{"guess", 1}, {"secret", 0}, {"secret", 1}} {
		partner, err = knock(t.Context(), addr, hello)
		expect.OK(t, err)
		defer partner.Close()
	}
	conn, err := d.await(t.Context(), 1)
	expect.OK(t, err)
	defer conn.Close()
	if conn.RemoteAddr().String() != partner.LocalAddr().String() {
		t.Errorf("%v was admitted in place of %v", conn.RemoteAddr(), partner.LocalAddr())
	}
}
