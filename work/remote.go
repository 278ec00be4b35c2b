package work

import (
	"encoding/binary"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/stored"
)

// A Remote is a range of a peer's registered memory. The owner of the memory makes one with uverbs.MR.Remote, and
// sends it to the peer. Whoever holds it has the rights of the whole region.
type Remote struct {
	Addr uint64 // the address of the first byte
	Len  uint64 // length in bytes
	Key  uint32 // remote key of the region
}

// Slice returns the range [from, to) of r. Because r often comes from a peer, Slice never panics. For bounds
// outside r it returns the zero Remote, with which a post refuses any request that has data.
func (r Remote) Slice(from, to int) Remote {
	if from < 0 || to < from || uint64(to) > r.Len {
		return Remote{}
	}
	return Remote{Addr: r.Addr + uint64(from), Len: uint64(to - from), Key: r.Key}
}

var remoteForm = stored.Form{Kind: "region", Version: 1, Size: 20, Fields: 3}

// AppendBinary appends the 22-byte binary form of r to b, and never fails. Every later release reads this form.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	b = remoteForm.AppendHeader(b)
	b = binary.BigEndian.AppendUint64(b, r.Addr)
	b = binary.BigEndian.AppendUint64(b, r.Len)
	return binary.BigEndian.AppendUint32(b, r.Key), nil
}

// MarshalBinary returns the binary form that [Remote.AppendBinary] writes.
func (r Remote) MarshalBinary() ([]byte, error) { return r.AppendBinary(nil) }

// UnmarshalBinary reads the binary form that [Remote.AppendBinary] writes.
func (r *Remote) UnmarshalBinary(b []byte) error {
	b, err := remoteForm.Body(b)
	if err != nil {
		return err
	}
	*r = Remote{Addr: binary.BigEndian.Uint64(b), Len: binary.BigEndian.Uint64(b[8:]), Key: binary.BigEndian.Uint32(b[16:])}
	return nil
}

// String returns the text form of r, such as "region1:addr=0x1000,len=64,key=0x2a".
func (r Remote) String() string {
	return fmt.Sprintf("%saddr=%#x,len=%d,key=%#x", remoteForm.Prefix(), r.Addr, r.Len, r.Key)
}

// MarshalText returns the same text as [Remote.String]. Every later release reads this form.
func (r Remote) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads the text that [Remote.String] returns. It ignores case and surrounding white space.
func (r *Remote) UnmarshalText(text []byte) error {
	fields, err := remoteForm.Split(text)
	if err != nil {
		return err
	}
	parsed := Remote{Addr: fields.Uint("addr", 64), Len: fields.Uint("len", 64), Key: uint32(fields.Uint("key", 32))}
	if err := fields.Err(); err != nil {
		return err
	}
	*r = parsed
	return nil
}
