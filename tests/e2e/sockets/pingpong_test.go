//go:build kernel

package sockets

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// fi_pingpong has a TCP connection beside its endpoint, for the server's address and to keep in step.
const (
	pingpong       = "fi_pingpong -p verbs -e msg -c -S 5000 -I 4"
	pingpongSize   = 5000
	pingpongRounds = 4
	formatIPv4     = 2
	addressSize    = 16
)

func readControl(t *testing.T, control net.Conn, size int) []byte {
	t.Helper()
	b := make([]byte, size)
	_, err := io.ReadFull(control, b)
	expect.OK(t, err)
	return b
}

func writeControl(t *testing.T, control net.Conn, b []byte) {
	t.Helper()
	_, err := control.Write(b)
	expect.OK(t, err)
}

func playPingpong(t *testing.T, control net.Conn, ours end, dialed bool) {
	converse := func(question, answer string) {
		if dialed {
			writeControl(t, control, []byte(question))
			compare(t, readControl(t, control, len(answer)), []byte(answer))
		} else {
			compare(t, readControl(t, control, len(question)), []byte(question))
			writeControl(t, control, []byte(answer))
		}
	}
	converse("q\x00", "a\x00")
	for round := range pingpongRounds {
		const alphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
		message := make([]byte, pingpongSize)
		for j := range message {
			message[j] = alphabet[(7*round+j)%len(alphabet)]
		}
		ours.exchange(message, dialed)
	}
	count := make([]byte, 10)
	copy(count, fmt.Sprint(pingpongRounds))
	converse(string(count), "cnt ok\x00")
	ours.send([]byte("fin\x00"))
	ours.expect([]byte("fin\x00"))
}

func TestFiPingpong(t *testing.T) {
	if testing.Short() {
		t.Skip("libfabric takes seconds to start, and TestLibfabric has both roles")
	}
	t.Parallel()
	t.Run("server", func(t *testing.T) {
		t.Parallel()
		const controlPort = 7592
		a, b := testbed.Pair(t)
		peer := start(t, pingpong+" -B %d -d %s", controlPort, b.Name)
		var control net.Conn
		testbed.Await(t, "fi_pingpong to listen", func() bool {
			control, _ = net.Dial("tcp", netip.AddrPortFrom(b.Addr, controlPort).String())
			return control != nil
		})
		defer control.Close()
		size := binary.BigEndian.Uint32(readControl(t, control, 8))
		name := readControl(t, control, int(size))
		addr := net.TCPAddr{IP: name[4:8], Port: int(binary.BigEndian.Uint16(name[2:]))}
		if size != addressSize {
			addr.IP = name[8:24]
		}
		if addr.IP.IsLinkLocalUnicast() {
			addr.Zone = fmt.Sprint(binary.NativeEndian.Uint32(name[24:]))
		}
		playPingpong(t, control, dialEnd(t, a, addr.String(), nil), true)
		peer.wait()
	})
	t.Run("client", func(t *testing.T) {
		t.Parallel()
		node := testbed.One(t)
		addr, accept := listenEnd(t, node, nil)
		listener, err := net.Listen("tcp", anyPort(node))
		expect.OK(t, err)
		defer listener.Close()
		peer := start(t, pingpong+" -P %d %v", listener.Addr().(*net.TCPAddr).Port, node.Addr)
		control, err := listener.Accept()
		expect.OK(t, err)
		defer control.Close()
		name := binary.NativeEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, addressSize), formatIPv4)
		name = binary.BigEndian.AppendUint16(binary.NativeEndian.AppendUint16(name, syscall.AF_INET), uint16(addr.Port))
		writeControl(t, control, append(append(name, addr.IP.To4()...), make([]byte, 8)...))
		playPingpong(t, control, accept(), false)
		peer.wait()
	})
}
