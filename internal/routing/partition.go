package routing

import (
	"fmt"
	"slices"
	"strings"
)

// FullMember is the bit of a partition key that lets a port talk to the partition's
// limited members. Two limited members cannot talk to each other.
const FullMember = 0x8000

// A Partitions is a port's table of partition keys. An unused entry has no bit but FullMember.
type Partitions []uint16

// SamePartition reports whether two keys name one partition, whatever their membership.
func SamePartition(a, b uint16) bool { return a&^FullMember == b&^FullMember && a&^FullMember != 0 }

func isUsed(key uint16) bool { return key&^FullMember != 0 }

// Used returns the keys that are in use.
func (t Partitions) Used() Partitions {
	return slices.DeleteFunc(slices.Clone(t), func(key uint16) bool { return !isUsed(key) })
}

// Default returns the index of the first partition of which the port is a full member, or else 0.
func (t Partitions) Default() int {
	return max(slices.IndexFunc(t, func(key uint16) bool { return isUsed(key) && key&FullMember != 0 }), 0)
}

// Index returns the entry for the partition of key, as a full member if the port is one, or -1.
func (t Partitions) Index(key uint16) int {
	if i := slices.Index(t, key|FullMember); i >= 0 && isUsed(key) {
		return i
	}
	return slices.IndexFunc(t, func(entry uint16) bool { return SamePartition(entry, key) })
}

// Shared returns a partition in which ports with the tables t and other can talk, or 0. One of which
// both are full members comes first, and then the order is that of t. The result has the bit FullMember.
func (t Partitions) Shared(other Partitions) uint16 {
	var limited uint16
	for _, key := range t.Used() {
		i := other.Index(key)
		switch {
		case i < 0:
		case key&other[i]&FullMember != 0:
			return key
		case (key|other[i])&FullMember != 0 && limited == 0:
			limited = key | FullMember
		}
	}
	return limited
}

// String lists the keys that are in use.
func (t Partitions) String() string {
	var texts []string
	for _, key := range t.Used() {
		texts = append(texts, fmt.Sprintf("%#04x", key))
	}
	return "{" + strings.Join(texts, ", ") + "}"
}
