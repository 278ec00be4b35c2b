package mesh

import (
	"bytes"
	"errors"
	"testing"

	"github.com/pureverbs/pureverbs/internal/engine/session"
)

// unconnected returns a team of three without lanes, on which what is sent is dropped.
func unconnected() *Team {
	m := &Mesh{
		lanes: 1, peers: map[int]*peer{}, done: make(chan struct{}), ownChannels: map[Channel]bool{2: true},
		subscribers: map[Channel]func(int, []byte){}, pairing: map[pairing]bool{{1, 1}: true},
	}
	t := &Team{mesh: m, channel: 2}
	for rank := range 3 {
		p := m.newPeer(rank, "")
		p.incarnation, p.admitted, t.peers = uint64(1+rank), true, append(t.peers, p)
	}
	m.self = m.peers[0]
	return t
}

// FuzzFrames has a member send any frames. Each starts with its length, and how often it is repeated.
func FuzzFrames(f *testing.F) {
	for kind := range frameAnswer + 1 {
		for channel := range Channel(5) {
			var script []byte
			for _, next := range []frame{{frameMail, channel, []byte("ab")}, {kind, channel, nil}, {kind, channel, appendRank(nil, 2)}, {kind, channel, make([]byte, MaxNotice)}} {
				script = next.appendTo(append(script, byte(frameHeaderSize+len(next.payload)), byte(16*channel)))
			}
			f.Add(script)
		}
	}
	f.Add(frame{frameMail, 1, nil}.appendTo([]byte{frameHeaderSize, 255}))
	f.Fuzz(func(t *testing.T, script []byte) {
		team := unconnected()
		m, p := team.mesh, team.peers[1]
		reports := false
		for len(script) >= 2 {
			b, times := script[2:min(len(script), 2+int(script[0]))], 1+int(script[1])*int(script[1])/15
			script, reports = script[2+len(b):], reports || bytes.HasPrefix(b, []byte{version, byte(frameFailure)})
			for range times {
				p.receive(b)
			}
		}
		m.workers.Wait()
		if err := m.Err(); err != nil && !reports && (!errors.Is(err, session.ErrProtocol) || !errors.Is(err, p.err)) {
			t.Fatalf("the mesh has failed with %v", err)
		}
		unread := 0
		for _, box := range p.mail.all() {
			channel := box.channel
			for _, message := range box.messages {
				if unread++; len(message) > MaxMail || channel.isOwn() && channel != team.channel {
					t.Fatalf("channel %d holds %d bytes", channel, len(message))
				}
			}
		}
		if unread != p.unread || unread > maxUnread || len(p.mail.all()) > unread || len(p.partial) > MaxMail+MaxNotice {
			t.Fatalf("%d messages in %d boxes count as %d, beside a part of %d bytes", unread, len(p.mail.all()), p.unread, len(p.partial))
		}
		team.Subscribe(func(int, []byte) {})
		if team.Release(); p.hasMail(team.channel) || p.hasMail(team.channel.earlyNotices()) {
			t.Fatal("a team that was released has mail")
		}
	})
}
