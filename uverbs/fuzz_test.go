package uverbs

import (
	"encoding/binary"
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

// ipv6Header returns the header of a datagram from one address to another.
func ipv6Header(from, to netip.Addr) []byte {
	return append(append([]byte{0x62, 0x81, 0x23, 0x45, 0, 32, protocolUDP, 9}, from.AsSlice()...), to.AsSlice()...)
}

// The last 20 bytes of this header pass for an IPv4 one, as far as its version and checksum go.
func TestIPv6HeaderThatResemblesIPv4(t *testing.T) {
	from, to := netip.MustParseAddr("fd00::4500:1"), netip.MustParseAddr("fd00::bdfd")
	header := ipv6Header(from, to)
	if !checksumHolds(header[20:]) {
		t.Fatal("the checksum does not hold")
	}
	got, err := ParseDatagram(&work.Completion{Op: work.OpRecv, SourceQPN: 17, Len: DatagramHeaderSize, HasHeader: true}, header)
	if err != nil || got.From.GID != from || got.To != to {
		t.Errorf("from %v to %v, %v", got.From.GID, got.To, err)
	}
}

func FuzzParseDatagram(f *testing.F) {
	ipv4, _ := hex.DecodeString(strings.Repeat("60", 20) + "4528003c00004000091100000a0000010a000002" + "01020304")
	f.Add(ipv4, uint32(44), true)
	f.Add(ipv6Header(netip.MustParseAddr("fe80::1"), netip.MustParseAddr("ff02::1")), uint32(40), true)
	f.Add(ipv4[:30], uint32(44), false)
	f.Fuzz(func(t *testing.T, buf []byte, length uint32, hasHeader bool) {
		got, err := ParseDatagram(&work.Completion{Op: work.OpRecv, SourceQPN: 17, Len: length, HasHeader: hasHeader}, buf)
		if length < DatagramHeaderSize || uint64(length) > uint64(len(buf)) {
			expect.Error(t, err, ErrInvalid)
			return
		}
		expect.OK(t, err)
		if string(got.Payload) != string(buf[DatagramHeaderSize:length]) || got.From.QPN != 17 || got.From.check() != nil ||
			got.Path.FlowLabel > maxFlowLabel || got.From.GID.IsValid() != hasHeader || got.To.IsValid() != hasHeader {
			t.Fatalf("%x came apart into %+v", buf, got)
		}

		// A sound IPv4 header is found behind any dirt.
		ip := buf[DatagramHeaderSize-ipv4HeaderSize : DatagramHeaderSize]
		ip = append([]byte{ipv4HeaderStart}, ip[1:]...)
		ip[9], ip[10], ip[11] = protocolUDP, 0, 0
		var sum uint32
		for word := range slices.Chunk(ip, 2) {
			sum += uint32(binary.BigEndian.Uint16(word))
		}
		binary.BigEndian.PutUint16(ip[10:], ^uint16(sum%0xffff))
		var again Datagram
		again.readHeader([DatagramHeaderSize]byte(append(buf[:20:20], ip...)))
		if again.From.GID != netip.AddrFrom4([4]byte(ip[12:])) || again.To != netip.AddrFrom4([4]byte(ip[16:])) {
			t.Fatalf("%x behind %x reads as %+v", ip, buf[:20], again)
		}
	})
}

func FuzzDeviceName(f *testing.F) {
	for _, seed := range []string{"", "sim0", "eth0", "SIM0", "sim0\r\n", "../sim0", "\x1b[2J%s"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		device, err := openByName(diagnosedMachine(t), name)
		if name == "" || name == "sim0" || name == "eth0" {
			expect.OK(t, err)
			expect.OK(t, device.Close())
			return
		}
		if expect.Error(t, err, ErrNoDevice, "choose from sim0 (eth0)"); err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
			t.Errorf("the error %q has control characters", err)
		}
	})
}
