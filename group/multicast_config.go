package group

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// An Algorithm is the way in which the blocks of a multicast spread.
type Algorithm uint8

// The algorithms, with the steps that they take for k blocks and n members.
const (
	// BinomialPipeline has members swap blocks along a hypercube: k + ⌈log₂ n⌉ - 1 steps, the fewest possible.
	BinomialPipeline Algorithm = iota
	// Chain passes each block down the list of members: k + n - 2 steps.
	Chain
	// Tree passes each block down a binary tree: at most 2(k + ⌊log₂ n⌋ - 1) steps.
	Tree
	// Sequential has the root send the message to one member after the other: k(n - 1) steps.
	Sequential
)

var algorithmNames = []string{BinomialPipeline: "binomial", Chain: "chain", Tree: "tree", Sequential: "sequential"}

// String returns "binomial", "chain", "tree" or "sequential".
func (a Algorithm) String() string {
	if int(a) < len(algorithmNames) {
		return algorithmNames[a]
	}
	return fmt.Sprintf("Algorithm(%d)", uint8(a))
}

// MarshalText returns the form of String.
func (a Algorithm) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText reads the form of String, in any case.
func (a *Algorithm) UnmarshalText(text []byte) error {
	i := slices.Index(algorithmNames, strings.ToLower(strings.TrimSpace(string(text))))
	if i < 0 {
		return fault.Invalid("algorithm %.40q is not one of %s", text, strings.Join(algorithmNames, ", "))
	}
	*a = Algorithm(i)
	return nil
}

// MulticastConfig configures a multicast, and must be the same for all its members. The zero value works.
type MulticastConfig struct {
	_ struct{}

	// Members are the ranks, with the root first; by default the whole group in
	// ascending order. Chain and Tree follow this order.
	Members []int
	// Name tells apart the multicasts that the same members make at the same time.
	Name string
	// Algorithm is BinomialPipeline by default.
	Algorithm Algorithm
	// BlockSize is the unit in which a message is relayed: 256 KiB by default, and from 256 bytes to 64 MiB.
	BlockSize int
	// MaxMessage is the largest message, and so the most that Recv allocates; 1 GiB by default.
	MaxMessage int
}

const (
	defaultBlockSize  = 256 << 10
	minBlockSize      = 256
	maxBlockSize      = 64 << 20
	defaultMaxMessage = 1 << 30
)

func (c MulticastConfig) withDefaults(g *Group) (MulticastConfig, error) {
	c.BlockSize, c.MaxMessage = cmp.Or(c.BlockSize, defaultBlockSize), cmp.Or(c.MaxMessage, defaultMaxMessage)
	c.Members = slices.Clone(c.Members)
	if len(c.Members) == 0 {
		c.Members = g.Members()
	}
	switch {
	case int(c.Algorithm) >= len(algorithmNames):
		return c, fault.Invalid("%v is not BinomialPipeline, Chain, Tree or Sequential", c.Algorithm)
	case c.BlockSize < minBlockSize || c.BlockSize > maxBlockSize:
		return c, fault.Invalid("BlockSize is %d, but must be between %d and %d", c.BlockSize, minBlockSize, maxBlockSize)
	case c.MaxMessage < 0 || int64(c.MaxMessage) > maxMaxMessage:
		return c, fault.Invalid("MaxMessage is %d, but must be between 1 and %d", c.MaxMessage, maxMaxMessage)
	}
	return c, nil
}

// maxMaxMessage keeps the number of a block within the 32 bits of a send's immediate.
const maxMaxMessage int64 = minBlockSize << 32
