package s3rdma

import (
	"encoding/hex"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// A Token names a buffer of a client, and the address at which a server reaches it. Whoever has the token and the DC
// key can read and write the whole registered buffer.
type Token struct {
	_ struct{}

	Remote work.Remote // the buffer
	Target uint32      // the number of the client's DC target; 24 bits
	GID    netip.Addr  // on RoCE v2 the client's IP address; may be absent on InfiniBand
	LID    uint16      // InfiniBand only
}

const (
	// These are the fields of a token, in their order. Older clients of MinIO add the last two, which replace the first
	// two.
	addressField = iota
	sizeField
	keyField
	lidField
	targetField
	hasGIDField
	gidField
	wideAddressField
	wideSizeField
)

var fields = [...]struct {
	name   string
	digits int
}{{"address", 16}, {"size", 8}, {"remote key", 8}, {"LID", 4}, {"target", 6}, {"GID flag", 1}, {"GID", 32}, {"second address", 16}, {"second size", 16}}

const (
	hipObjectDigits   = 88
	maxTokenLength    = 512
	largestTarget     = 1<<24 - 1
	firstMulticastLID = 0xc000
)

// ParseToken reads the value of TokenHeader. Its error matches uverbs.ErrUnsupported
// for a token of AMD's hipObject, and otherwise uverbs.ErrInvalid.
func ParseToken(text string) (Token, error) {
	if len(text) > maxTokenLength {
		return Token{}, fault.Exceeded("Len", len(text), maxTokenLength, "the RDMA token has %d bytes, and none has more than %d", len(text), maxTokenLength)
	}
	parts := strings.Split(text, ":")
	if _, err := hex.DecodeString(parts[0]); err == nil && len(parts[0]) == hipObjectDigits {
		return Token{}, fault.Unsupported("the RDMA token is one of hipObject, which does not use the DC transport")
	}
	if len(parts) != wideAddressField && len(parts) != len(fields) {
		return Token{}, fault.Invalid("the RDMA token has %d fields, but must have %d or %d", len(parts), wideAddressField, len(fields))
	}
	var (
		values [len(fields)]uint64
		gid    [16]byte
	)
	for i, part := range parts {
		var err error
		switch {
		case len(part) != fields[i].digits:
			err = strconv.ErrSyntax
		case i == gidField:
			_, err = hex.Decode(gid[:], []byte(part))
		default:
			values[i], err = strconv.ParseUint(part, 16, 64)
		}
		if err != nil {
			return Token{}, fault.Invalid("the %s of the RDMA token is %q, but must be %d hexadecimal digits", fields[i].name, part, fields[i].digits)
		}
	}
	t := Token{
		Remote: work.Remote{Addr: values[addressField], Len: values[sizeField], Key: uint32(values[keyField])},
		Target: uint32(values[targetField]), LID: uint16(values[lidField]),
	}
	if len(parts) == len(fields) {
		t.Remote.Addr, t.Remote.Len = values[wideAddressField], values[wideSizeField]
	}
	switch flag := values[hasGIDField]; {
	case flag > 1:
		return Token{}, fault.Invalid("the GID flag of the RDMA token is %d, but must be 0 or 1", flag)
	case flag == 1 && gid != [16]byte{}:
		t.GID = netip.AddrFrom16(gid).Unmap()
	}
	if err := t.check(); err != nil {
		return Token{}, err
	}
	return t, nil
}

func (t *Token) check() error {
	switch {
	case t.Remote.Len > math.MaxInt64 || t.Remote.Addr+t.Remote.Len < t.Remote.Addr:
		return fault.Invalid("the RDMA token's %d bytes at %#x pass the end of the address space", t.Remote.Len, t.Remote.Addr)
	case t.Target > largestTarget:
		return fault.Invalid("the RDMA token's target is %#x, but must fit 24 bits", t.Target)
	case !t.GID.IsValid() && t.LID == 0:
		return fault.Invalid("the RDMA token has neither a GID nor a LID")
	case t.LID >= firstMulticastLID || t.GID.IsMulticast():
		return fault.Invalid("the RDMA token names a multicast group, not a port")
	}
	return nil
}

// String returns the value for TokenHeader.
func (t Token) String() string {
	hasGID := 0
	if t.GID.IsValid() {
		hasGID = 1
	}
	r := t.Remote
	text := fmt.Sprintf("%016x:%08x:%08x:%04x:%06x:%d:%x", r.Addr, min(r.Len, math.MaxUint32), r.Key, t.LID, t.Target, hasGID, t.GID.As16())
	if r.Len > math.MaxUint32 {
		text += fmt.Sprintf(":%016x:%016x", r.Addr, r.Len)
	}
	return text
}
