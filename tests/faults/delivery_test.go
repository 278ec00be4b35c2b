package faults

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/shmem"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A delivery is a way to send some pieces of data, and to learn whether they have arrived.
type delivery struct {
	send func(offset, size int) error
	// confirm is the call whose success promises that the receiver has everything.
	confirm func() error
	// received returns what the receiver has, of total bytes.
	received func(total int) []byte
}

const (
	maxPieces    = 6
	maxPieceSize = 9000
	maxDelivery  = maxPieces * maxPieceSize
)

// payload is what every delivery sends a part of.
var payload = testbed.Pattern(maxDelivery, 13)

var deliveries = []struct {
	name string
	open func(t *testing.T, from, to end) delivery
}{
	{"qp Shutdown", piped(qpLayer, func(p *pipe) error { return p.sender.(*qp.Conn).Shutdown(context.Background()) })},
	{"qp Close", piped(qpLayer, closeSender)},
	{"stream CloseWrite", piped(streamLayer, func(p *pipe) error { return p.sender.(*socket.Conn).CloseWrite() })},
	{"stream Close", piped(streamLayer, closeSender)},
	{"Sender Flush", piped(messageLayer, func(p *pipe) error { return p.sender.(*socket.Sender).Flush(context.Background()) })},
	{"Sender Close", piped(messageLayer, closeSender)},
	{"multicast Close", piped(multicastLayer, closeSender)},
	{"link Close", overLink(func(_ *group.Group, l *group.Link) error { return l.Close() })},
	{"link's group Close", overLink(func(g *group.Group, _ *group.Link) error { return g.Close() })},
	{"heap Quiet", overHeap(func(h *shmem.Heap) error { return h.Quiet(context.Background()) })},
	{"heap Close", overHeap((*shmem.Heap).Close)},
}

func closeSender(p *pipe) error { return p.sender.Close() }

// piped sends through a pipe, whose receiver takes each piece as it comes.
func piped(l layer, confirm func(*pipe) error) func(*testing.T, end, end) delivery {
	return func(t *testing.T, from, to end) delivery {
		p, ctx := l.open(t, from, to), testbed.Context(t)
		sizes, got := make(chan int, maxPieces), []byte(nil)
		receiving := background(func() error {
			for size := range sizes {
				piece := make([]byte, size)
				if err := p.recv(ctx, piece); err != nil {
					return err
				}
				got = append(got, piece...)
			}
			return nil
		})
		finish := sync.OnceValue(func() error {
			close(sizes)
			return receiving()
		})
		t.Cleanup(func() { _ = finish() }) // after a loss that was reported, it may fail
		return delivery{
			send: func(offset, size int) error {
				sizes <- size
				return p.send(payload[offset:][:size])
			},
			confirm: func() error { return confirm(p) },
			received: func(int) []byte {
				if err := finish(); err != nil {
					t.Log("the receiver failed:", err)
				}
				return got
			},
		}
	}
}

// overLink sends writes that no handler hears of.
func overLink(confirm func(*group.Group, *group.Link) error) func(*testing.T, end, end) delivery {
	return func(t *testing.T, from, to end) delivery {
		var (
			links   [2]*group.Link
			regions [2]*uverbs.MR
		)
		groups, err := join(t, from, to, func(ctx context.Context, g *group.Group, rank int) (err error) {
			if regions[rank], err = g.PD().Alloc(maxDelivery, uverbs.RemoteWrite); err == nil {
				links[rank], err = g.Connect(ctx, 1-rank, group.LinkConfig{})
			}
			return err
		})
		expect.OK(t, err)
		copy(regions[1].Bytes(), payload)
		return delivery{
			send: func(offset, size int) error {
				return links[1].PostWrite(group.Write{Region: regions[1], Offset: offset, Len: size, Remote: regions[0].Remote(), RemoteOffset: offset})
			},
			confirm:  func() error { return confirm(groups[1], links[1]) },
			received: func(total int) []byte { return regions[0].Bytes()[:total] },
		}
	}
}

func joinHeaps(t *testing.T, from, to end) (groups [2]*group.Group, heaps [2]*shmem.Heap, blocks [2]shmem.Block) {
	groups, err := join(t, from, to, func(ctx context.Context, g *group.Group, rank int) (err error) {
		if heaps[rank], err = keep(shmem.New(ctx, g, 2*maxDelivery))(t); err == nil {
			blocks[rank], err = heaps[rank].Alloc(ctx, maxDelivery)
		}
		return err
	})
	expect.OK(t, err)
	return groups, heaps, blocks
}

// overHeap sends puts that nothing waits for.
func overHeap(confirm func(*shmem.Heap) error) func(*testing.T, end, end) delivery {
	return func(t *testing.T, from, to end) delivery {
		_, heaps, blocks := joinHeaps(t, from, to)
		return delivery{
			send: func(offset, size int) error {
				return heaps[1].StartPut(context.Background(), 0, blocks[1].Slice(offset, offset+size), payload[offset:][:size])
			},
			confirm:  func() error { return confirm(heaps[1]) },
			received: func(total int) []byte { return blocks[0].Bytes()[:total] },
		}
	}
}

// A plot is one sender's part in a round.
type plot struct {
	sizes []int
	// early pieces are sent ahead of the cut. If races is set, the others do not wait for it.
	early int
	races bool
	// lingers has the sender wait, before it confirms, until the library has noticed the cut.
	lingers bool
}

func newPlot(random *rand.Rand) (p plot) {
	for range 1 + random.IntN(maxPieces) {
		p.sizes = append(p.sizes, 1+random.IntN([]int{80, maxPieceSize}[random.IntN(2)]))
	}
	p.early, p.races, p.lingers = random.IntN(len(p.sizes)+1), random.IntN(3) == 0, random.IntN(2) == 0
	return p
}

// noticeTime is longer than the retries of a request take.
const noticeTime = 3 * time.Second

// play returns the number of bytes sent, and the first error that the sender saw. It calls atCut once.
func (p plot) play(d delivery, atCut func()) (total int, err error) {
	send := func(sizes []int) {
		for _, size := range sizes {
			if err == nil {
				err = d.send(total, size)
				total += size
			}
		}
	}
	send(p.sizes[:p.early])
	atCut()
	send(p.sizes[p.early:])
	if p.lingers {
		time.Sleep(noticeTime)
	}
	return total, cmp.Or(err, d.confirm())
}

// cutAmidDeliveries runs every delivery at once, under one cut. It returns how many senders saw only nil.
func cutAmidDeliveries(t *testing.T, seed uint64, a, b *testbed.Node) (confirmed int) {
	var (
		random         = rand.New(rand.NewPCG(seed, 0))
		ready, senders sync.WaitGroup
		isCut          = make(chan struct{})
		opened         []delivery
		mu             sync.Mutex
	)
	for _, way := range deliveries {
		opened = append(opened, way.open(t, on(a), on(b)))
	}
	ready.Add(len(opened))
	for i, d := range opened {
		p := newPlot(random)
		senders.Go(func() {
			total, err := p.play(d, func() {
				ready.Done()
				if !p.races {
					<-isCut
				}
			})
			if err != nil {
				return
			}
			if !bytes.Equal(d.received(total), payload[:total]) {
				t.Errorf("%s, with %+v: the sender saw only nil, but the receiver lacks some of the %d bytes", deliveries[i].name, p, total)
			}
			mu.Lock()
			defer mu.Unlock()
			confirmed++
		})
	}
	ready.Wait()
	heal := testbed.Cut(t, a, b)
	close(isCut)
	if random.IntN(4) == 0 { // an outage that the retries outlast
		time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
		heal()
	}
	senders.Wait()
	heal()
	return confirmed
}

func TestNilMeansDelivered(t *testing.T) {
	seeds, confirmed := 40, 0
	if testbed.Real() {
		seeds = 3
		if a, b := testbed.Pair(t); !testbed.CanCut(a, b) {
			t.Skip("there is no link between the devices that a test may cut")
		}
	}
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			round := func(t *testing.T) {
				a, b := testbed.Pair(t)
				confirmed += cutAmidDeliveries(t, seed, a, b)
			}
			if testbed.Real() {
				round(t)
			} else {
				synctest.Test(t, round)
			}
		})
	}
	all := seeds * len(deliveries)
	t.Logf("%d of %d senders saw only nil", confirmed, all)
	if confirmed == 0 || confirmed == all {
		t.Error("the rounds must have both outcomes")
	}
}

func TestStreamCloseCountsWhatWasLost(t *testing.T) {
	needInProcess(t)
	synctest.Test(t, func(t *testing.T) {
		a, b := testbed.Pair(t)
		p := streamLayer.open(t, on(a), on(b))
		testbed.Cut(t, a, b)
		for _, size := range []int{10, 9990} {
			expect.OK(t, p.send(payload[:size]))
		}
		time.Sleep(noticeTime)
		expect.Text(t, p.sender.Close(), "10000 bytes", "stopped answering")
	})
}

// A root's Broadcast returns once it has heard from the others, when its own data may still be on its way.
func TestGroupCloseReportsACollectiveThatReachedNobody(t *testing.T) {
	needInProcess(t)
	for _, wait := range []time.Duration{0, noticeTime} {
		synctest.Test(t, func(t *testing.T) {
			a, b := testbed.Pair(t)
			ctx := testbed.Context(t)
			groups, heaps, blocks := joinHeaps(t, on(a), on(b))
			other := background(func() error { return heaps[0].Broadcast(ctx, 1, blocks[0].Slice(0, 8)) })
			synctest.Wait()
			testbed.Cut(t, a, b)
			expect.OK(t, heaps[1].Broadcast(ctx, 1, blocks[1].Slice(0, 8)))
			time.Sleep(wait)
			err := errors.Join(heaps[1].Close(), groups[1].Close())
			if lost, is := errors.AsType[*group.MemberError](err); !is || lost.Rank != 0 {
				t.Errorf("closing after %v returned %v, want an error that names member 0", wait, err)
			}
			if err := other(); err == nil || errors.Is(err, io.EOF) {
				t.Errorf("the other member's Broadcast returned %v", err)
			}
		})
	}
}
