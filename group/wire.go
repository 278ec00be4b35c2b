package group

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/pureverbs/pureverbs/internal/mesh"
)

// The messages of this file travel in the mesh's frames, so the mesh's version covers them too.

// A link has only one notice, a byte that says why the link has ended.
const (
	linkClosed = 1 + iota
	linkBroken
)

type noticeKind byte

// The notices of a multicast, and what their two numbers are.
const (
	noticeMessage noticeKind = 1 + iota // from the root: the message's number and size
	noticeCredit                        // receives posted for the addressee's blocks
	noticeDone                          // to the root: the message's number
	noticeClosed                        // the number of messages finished
	noticeAborted                       // the rank at fault, and a reason

	noticeSize = 17
)

// The reasons of noticeAborted.
const (
	reasonFailed = 1 + iota
	reasonClosed
	reasonLeft
)

type notice struct {
	kind          noticeKind
	first, second uint64
}

func (n notice) bytes() []byte {
	b := append(make([]byte, 0, noticeSize), byte(n.kind))
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, n.first), n.second)
}

func parseNotice(b []byte) (notice, error) {
	if len(b) != noticeSize || noticeKind(b[0]) < noticeMessage || noticeKind(b[0]) > noticeAborted {
		return notice{}, mesh.Violation("%d bytes are no notice of a multicast", len(b))
	}
	return notice{noticeKind(b[0]), binary.BigEndian.Uint64(b[1:]), binary.BigEndian.Uint64(b[9:])}, nil
}

// terms returns a digest of what the members of a multicast must agree on.
func (c MulticastConfig) terms() []byte {
	b := binary.BigEndian.AppendUint64([]byte{byte(c.Algorithm)}, uint64(c.BlockSize))
	b = binary.BigEndian.AppendUint64(b, uint64(c.MaxMessage))
	for _, rank := range c.Members {
		b = binary.BigEndian.AppendUint32(b, uint32(rank))
	}
	sum := sha256.Sum256(b)
	return sum[:]
}
