package pairtest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func wantMessage[T any](t *testing.T, value T, want string) {
	t.Helper()
	var got bytes.Buffer
	expect.OK(t, rendezvous.WriteMessage(&got, value))
	expect.Hex(t, want, got.Bytes(), fmt.Sprintf("%08x %x", len(want), want))
}

func TestMessagesOfVersion1(t *testing.T) {
	wantMessage(t, message{Value: json.RawMessage("true")}, `{"value":true}`)
	wantMessage(t, message{End: &ending{}}, `{"end":{}}`)
	wantMessage(t, message{End: &ending{&Failure{Cause: CauseLost, Detail: "d"}}}, `{"end":{"failure":{"cause":"lost","detail":"d"}}}`)
	wantMessage(t, offer{Name: "a", LinkLayer: ethernet, Advert: []byte{1}, Error: "e"}, `{"name":"a","link_layer":"Ethernet","advert":"AQ==","error":"e"}`)
	wantMessage(t, route{Leader: routeEnd{"a", leaderAddr}, Follower: routeEnd{"b", followerAddr}, PKey: 1},
		`{"leader":{"port":"a","gid":"10.0.0.1"},"follower":{"port":"b","gid":"10.0.0.2"},"pkey":1}`)
	wantMessage(t, abilities{1024, map[string]uint32{"RC": 3}, true, []netip.Addr{leaderAddr}}, `{"mtu":1024,"ops":{"RC":3},"srq":true,"ips":["10.0.0.1"]}`)
	wantMessage(t, chunk{[]byte{1}, true}, `{"data":"AQ==","done":true}`)
	wantMessage(t, managedEnds{leaderAddr, followerAddr}, `{"leader":"10.0.0.1","follower":"10.0.0.2"}`)
	wantMessage(t, laneAddress{uverbs.Endpoint{GID: leaderAddr, QPN: 17}, work.Remote{Addr: 1, Len: 2, Key: 3}, map[work.Op]limit{work.OpRead: {4, 5, 6}}},
		`{"endpoint":"endpoint1:gid=10.0.0.1,lid=0,qpn=17,psn=0x0,qkey=0x0,mtu=0,reads=0","region":"region1:addr=0x1,len=2,key=0x3",`+
			`"limits":{"4":{"bytes":4,"inline":5,"sges":6}}}`)
}

// Each host predicts what the other sends, so the requests and their patterns are part of the protocol.
func TestTrafficOfVersion1(t *testing.T) {
	onLanes(t, uverbs.RC, func(l *lane) error {
		digest := sha256.New()
		for _, b := range append(l.operationBatches(), l.blueFlameBatch()) {
			if err := l.exchange(b); err != nil {
				return err
			}
			digest.Write(l.sink()[:b.span])
		}
		if got := fmt.Sprintf("%.8x", digest.Sum(nil)); l.stage.leads && got != "5b0be9ed77b6636d" {
			t.Errorf("the digest is %s; a change of the traffic needs a new version of the protocol", got)
		}
		return nil
	})
}
