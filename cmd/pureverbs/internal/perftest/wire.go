package perftest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
)

const (
	// ourVersion is the last that every release of perftest talks to without negotiating.
	ourVersion    = "6.06"
	oldestVersion = 5.70
	versionSize   = 16
)

func parseVersion(message []byte) (float64, error) {
	text, _, _ := bytes.Cut(message, []byte{0})
	version, err := strconv.ParseFloat(string(text), 64)
	if err != nil || !(version > 0 && version < 1000) {
		return 0, fmt.Errorf("the peer is not perftest: it sent %q where a version belongs", text)
	}
	if version < oldestVersion {
		return 0, fmt.Errorf("the peer's perftest has version %.2f; it needs %.2f or later", version, oldestVersion)
	}
	return version, nil
}

// mtuCode returns the value of enum ibv_mtu for a number of bytes, or 0.
func mtuCode(mtu int) byte {
	for code := byte(1); code <= 5; code++ {
		if mtu == 128<<code {
			return code
		}
	}
	return 0
}

func parseMTU(digit byte) (int, error) {
	if digit < '1' || digit > '5' {
		return 0, fmt.Errorf("the peer sent %q where the code of an MTU belongs", digit)
	}
	return 128 << (digit - '0'), nil
}

// An Address is perftest's key record: a queue pair, and the buffer that its peer may use.
type Address struct {
	LID   uint16     `json:"lid"`
	Reads uint16     `json:"outstanding_reads"`
	QPN   uint32     `json:"qpn"`
	PSN   uint32     `json:"psn"`
	RKey  uint32     `json:"rkey"`
	VAddr uint64     `json:"vaddr,string"`
	GID   netip.Addr `json:"gid,omitzero"` // absent on InfiniBand without -x
}

// record returns the 108 bytes of an address with a GID, or the 59 of one without.
func (a Address) record() []byte {
	record := fmt.Appendf(nil, "%04x:%04x:%06x:%06x:%08x:%016x:", a.LID, a.Reads, a.QPN, a.PSN, a.RKey, a.VAddr)
	const noSRQ = "00000000"
	if !a.GID.IsValid() {
		return append(record, noSRQ+"\x00"...)
	}
	for _, b := range a.GID.As16() {
		record = fmt.Appendf(record, "%02x:", b)
	}
	return append(record, noSRQ+":\x00"...)
}

func parseAddress(record []byte, withGID bool) (Address, error) {
	text, _, _ := strings.Cut(string(record), "\x00")
	fields, malformed := strings.Split(text, ":"), false
	next := func(bits int) uint64 {
		if len(fields) == 0 {
			malformed = true
			return 0
		}
		value, err := strconv.ParseUint(fields[0], 16, bits)
		fields, malformed = fields[1:], malformed || err != nil
		return value
	}
	a := Address{LID: uint16(next(16)), Reads: uint16(next(16)), QPN: uint32(next(24)), PSN: uint32(next(24)), RKey: uint32(next(32)), VAddr: next(64)}
	if withGID {
		var gid [16]byte
		for i := range gid {
			gid[i] = byte(next(8))
		}
		a.GID = netip.AddrFrom16(gid).Unmap()
	}
	next(32)
	if malformed {
		return Address{}, fmt.Errorf("the peer sent %.40q where the address of a queue pair belongs; %s", text, sameFlags)
	}
	return a, nil
}

const sameFlags = "run the same test with the same flags at both ends"

// A bandwidthReport is a Result on the wire. Each word is an exchange of its own.
type bandwidthReport [5][8]byte

func encodeReport(r Result) (report bandwidthReport) {
	b := r.Bandwidth
	for i, word := range [...]uint64{r.Bytes, r.Iterations, math.Float64bits(b.Peak), math.Float64bits(b.Average), math.Float64bits(b.MessageRate)} {
		binary.BigEndian.PutUint64(report[i][:], word)
	}
	return report
}

func (r bandwidthReport) decode() (Result, error) {
	word := func(i int) uint64 { return binary.BigEndian.Uint64(r[i][:]) }
	b := Bandwidth{Peak: math.Float64frombits(word(2)), Average: math.Float64frombits(word(3)), MessageRate: math.Float64frombits(word(4))}
	for _, figure := range [...]float64{b.Peak, b.Average, b.MessageRate} {
		if !(figure >= 0 && figure < 1e18) {
			return Result{}, fmt.Errorf("the peer reported the rate %g; %s", figure, sameFlags)
		}
	}
	if word(0) > maxSize {
		return Result{}, fmt.Errorf("the peer reported messages of %d bytes; %s", word(0), sameFlags)
	}
	return Result{Bytes: word(0), Iterations: word(1), Bandwidth: &b}, nil
}
