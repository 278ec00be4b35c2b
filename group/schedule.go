package group

import (
	"math/bits"
	"slices"
)

// A schedule says who sends which block to whom. Members are numbered from 0, the
// root. In a step, each sends at most one block and receives at most one. The steps
// only fix an order: members do not wait for each other between them.
type schedule struct {
	algorithm Algorithm
	members   int
}

// A move is one block on its way between a member and a peer.
type move struct{ step, peer, block int }

// A plan is a member's moves for one message, each list in the order of steps.
type plan struct{ sends, recvs []move }

func (s schedule) plan(member, blocks int) (p plan) {
	if s.members == 1 || blocks == 0 {
		return p
	}
	switch s.algorithm {
	case Sequential:
		if member != 0 {
			return plan{recvs: stream(nil, 0, (member-1)*blocks, 1, blocks)}
		}
		for peer := 1; peer < s.members; peer++ {
			p.sends = stream(p.sends, peer, (peer-1)*blocks, 1, blocks)
		}
	case Chain:
		if member != 0 {
			p.recvs = stream(nil, member-1, member-1, 1, blocks)
		}
		if member+1 < s.members {
			p.sends = stream(nil, member+1, member, 1, blocks)
		}
	case Tree:
		if member != 0 {
			p.recvs = stream(nil, (member-1)/2, firstStepInTree(member), 2, blocks)
		}
		for child := 2*member + 1; child <= 2*member+2 && child < s.members; child++ {
			p.sends = stream(p.sends, child, firstStepInTree(child), 2, blocks)
		}
		slices.SortFunc(p.sends, func(a, b move) int { return a.step - b.step })
	case BinomialPipeline:
		return newCube(s.members).plan(member, blocks)
	}
	return p
}

// stream appends the moves of all blocks in order, one every so many steps.
func stream(moves []move, peer, first, every, blocks int) []move {
	for block := range blocks {
		moves = append(moves, move{first + every*block, peer, block})
	}
	return moves
}

// firstStepInTree returns the step in which a member gets block 0: one step after its parent, or two for a second child.
func firstStepInTree(member int) int {
	if member == 0 {
		return -1
	}
	return firstStepInTree((member-1)/2) + 1 + (member-1)%2
}

// peers returns the members with which a member exchanges blocks in a message of any size. The relation is symmetric.
func (s schedule) peers(member int) (peers []int) {
	if s.algorithm == BinomialPipeline {
		return newCube(s.members).peers(member)
	}
	p := s.plan(member, 1)
	for _, m := range slices.Concat(p.sends, p.recvs) {
		peers = append(peers, m.peer)
	}
	return peers
}

// A cube is the binomial pipeline of Ganesan and Seshadri. Members sit on the corners of a hypercube, and in each step
// they swap blocks with their neighbor along the next dimension. The root sends a new block in each step, and
// repeats its last block once it has sent them all.
//
// If the number of members is not a power of two, each further member shares a corner, other than the root's, with a twin.
// One twin sends for the corner. The other receives for it, and meanwhile passes on to the first the block that only it has.
// Each twin thus lacks at most one of the corner's blocks, and one extra step at the end makes up for that.
type cube struct{ members, dimensions, corners int }

const noBlock = -1

func newCube(members int) cube {
	dimensions := bits.Len(uint(members)) - 1
	return cube{members, dimensions, 1 << dimensions}
}

func (c cube) cornerOf(member int) int {
	if member < c.corners {
		return member
	}
	return member - c.corners + 1
}

// A corner has a sender and a receiver, which are the same member unless there are twins, and for each the block that only it has.
type corner struct {
	sender, receiver         int
	onlySender, onlyReceiver int
}

func (c cube) corner(index int) corner {
	at := corner{index, index, noBlock, noBlock}
	if twin := index + c.corners - 1; index != 0 && twin < c.members {
		at.receiver = twin
	}
	return at
}

func (c cube) peers(member int) (peers []int) {
	home := c.cornerOf(member)
	add := func(at corner) { peers = append(peers, at.sender, at.receiver) }
	add(c.corner(home))
	for dimension := range c.dimensions {
		add(c.corner(home ^ 1<<dimension))
	}
	return slices.DeleteFunc(slices.Compact(peers), func(peer int) bool { return peer == member })
}

// outgoing returns the block that a corner sends in a step, which is the newest that it has.
func (c cube) outgoing(index, step, blocks int) int {
	dimension := step % c.dimensions
	if index == 1<<dimension {
		return noBlock // it faces the root
	}
	// Block b reaches the corners that have bit b mod dimensions first.
	rotated := (index>>dimension | index<<(c.dimensions-dimension)) & (c.corners - 1)
	block := step - c.dimensions + bits.TrailingZeros(uint(rotated|c.corners))
	return max(min(block, blocks-1), noBlock)
}

// advance takes a corner through a step, and returns what its receiver gave its sender.
func (c cube) advance(at *corner, step, blocks int) (out, in, given int) {
	index := min(at.sender, at.receiver)
	out, in = c.outgoing(index, step, blocks), c.outgoing(index^1<<(step%c.dimensions), step, blocks)
	if at.sender == at.receiver {
		return out, in, noBlock
	}
	if out != noBlock && out == at.onlyReceiver {
		*at = corner{at.receiver, at.sender, at.onlyReceiver, at.onlySender}
	}
	given, at.onlyReceiver = at.onlyReceiver, in
	return out, in, given
}

func (c cube) plan(member, blocks int) (p plan) {
	note := func(step, from, to, block int) {
		if block != noBlock && from == member {
			p.sends = append(p.sends, move{step, to, block})
		} else if block != noBlock && to == member {
			p.recvs = append(p.recvs, move{step, from, block})
		}
	}
	// Which twin of a neighboring corner sends depends on the earlier steps, so those corners are simulated too.
	home, neighbors := c.corner(c.cornerOf(member)), make([]corner, c.dimensions)
	for dimension := range neighbors {
		neighbors[dimension] = c.corner(c.cornerOf(member) ^ 1<<dimension)
	}
	last := blocks + c.dimensions - 1
	for step := range last {
		for i := range neighbors {
			if neighbors[i].sender != neighbors[i].receiver {
				c.advance(&neighbors[i], step, blocks)
			}
		}
		out, in, given := c.advance(&home, step, blocks)
		facing := neighbors[step%c.dimensions]
		note(step, home.sender, facing.receiver, out)
		note(step, facing.sender, home.receiver, in)
		note(step, home.receiver, home.sender, given)
	}
	note(last, home.sender, home.receiver, home.onlySender)
	note(last, home.receiver, home.sender, home.onlyReceiver)
	return p
}
