package uverbs

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/stored"
)

// An Endpoint is the address of a queue pair, with what a peer needs to connect to it. Programs swap endpoints by
// their own means, as bytes or as text, or fill one in from another protocol's handshake.
type Endpoint struct {
	_ struct{}

	GID  netip.Addr // the address of the port; required on RoCE and EFA
	LID  uint16     // the address of the port within its subnet, on InfiniBand only
	QPN  uint32     // the number of the queue pair, of 24 bits
	PSN  uint32     // the first packet sequence number that the queue pair sends, of 24 bits
	QKey uint32     // the key that a message to the queue pair must carry, on UD and SRD only
	// MTU is the largest payload of a packet that the port takes, in bytes, or 0 if unknown.
	MTU int
	// MaxReads is how many reads and atomics the queue pair serves at once, or 0 if unknown.
	MaxReads int
}

func (e Endpoint) check() error {
	if e.QPN > max24Bits {
		return fault.Exceeded("QPN", e.QPN, max24Bits, "the endpoint's QPN %#x has more than 24 bits", e.QPN)
	}
	if e.PSN > max24Bits {
		return fault.Exceeded("PSN", e.PSN, max24Bits, "the endpoint's PSN %#x has more than 24 bits", e.PSN)
	}
	if e.MaxReads < 0 || e.MaxReads > math.MaxUint8 {
		return fault.OutOfRange("MaxReads", e.MaxReads, math.MaxUint8, "the endpoint's MaxReads is %d, but must be between 0 and %d", e.MaxReads, math.MaxUint8)
	}
	if _, err := mtuCode(e.MTU); err != nil && e.MTU != 0 {
		return fmt.Errorf("the endpoint's %w", err)
	}
	return nil
}

var endpointForm = stored.Form{Kind: "endpoint", Version: 1, Size: 33, Fields: 7}

// AppendBinary appends the 35-byte binary form of e to b. Every later release reads this form. It leaves out the
// zone of the GID.
func (e Endpoint) AppendBinary(b []byte) ([]byte, error) {
	if err := e.check(); err != nil {
		return b, err
	}
	gid := e.GID.As16()
	b = append(endpointForm.AppendHeader(b), gid[:]...)
	b = binary.BigEndian.AppendUint16(b, e.LID)
	b = binary.BigEndian.AppendUint32(b, e.QPN)
	b = binary.BigEndian.AppendUint32(b, e.PSN)
	b = binary.BigEndian.AppendUint32(b, e.QKey)
	b = binary.BigEndian.AppendUint16(b, uint16(e.MTU))
	return append(b, byte(e.MaxReads)), nil
}

// MarshalBinary returns the binary form that [Endpoint.AppendBinary] writes.
func (e Endpoint) MarshalBinary() ([]byte, error) { return e.AppendBinary(nil) }

// UnmarshalBinary reads the binary form that [Endpoint.AppendBinary] writes.
func (e *Endpoint) UnmarshalBinary(b []byte) error {
	b, err := endpointForm.Body(b)
	if err != nil {
		return err
	}
	order := binary.BigEndian
	return e.assign(Endpoint{
		GID: gidAddr([16]byte(b)), LID: order.Uint16(b[16:]), QPN: order.Uint32(b[18:]), PSN: order.Uint32(b[22:]),
		QKey: order.Uint32(b[26:]), MTU: int(order.Uint16(b[30:])), MaxReads: int(b[32]),
	})
}

func (e *Endpoint) assign(parsed Endpoint) error {
	if err := parsed.check(); err != nil {
		return fmt.Errorf("unmarshal endpoint: %w", err)
	}
	if parsed.GID == netip.IPv6Unspecified() {
		parsed.GID = netip.Addr{}
	}
	*e = parsed
	return nil
}

// String returns the text form of e, such as
// "endpoint1:gid=10.0.0.1,lid=0,qpn=17,psn=0xa1b2c3,qkey=0x0,mtu=4096,reads=16".
func (e Endpoint) String() string {
	return fmt.Sprintf("%sgid=%v,lid=%d,qpn=%d,psn=%#x,qkey=%#x,mtu=%d,reads=%d",
		endpointForm.Prefix(), gidAddr(e.GID.As16()), e.LID, e.QPN, e.PSN, e.QKey, e.MTU, e.MaxReads)
}

// MarshalText returns the same text as [Endpoint.String]. Every later release reads this form.
func (e Endpoint) MarshalText() ([]byte, error) {
	if err := e.check(); err != nil {
		return nil, err
	}
	return []byte(e.String()), nil
}

// UnmarshalText reads the text that [Endpoint.String] returns. It ignores case and surrounding white space.
func (e *Endpoint) UnmarshalText(text []byte) error {
	fields, err := endpointForm.Split(text)
	if err != nil {
		return err
	}
	gid, gidErr := netip.ParseAddr(fields.Text("gid"))
	parsed := Endpoint{
		GID: plain(gid), LID: uint16(fields.Uint("lid", 16)), QPN: uint32(fields.Uint("qpn", 24)), PSN: uint32(fields.Uint("psn", 24)),
		QKey: uint32(fields.Uint("qkey", 32)), MTU: int(fields.Uint("mtu", 16)), MaxReads: int(fields.Uint("reads", 8)),
	}
	if err := fields.Err(); err != nil {
		return err
	}
	if gidErr != nil {
		return fault.Invalid("unmarshal endpoint: gid: %v", gidErr)
	}
	return e.assign(parsed)
}
