package pingpong

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A lane is a queue pair, which takes turns with its peer regardless of the others.
type lane struct {
	qp       *uverbs.QP
	send     work.Send
	sending  bool // its last send has not completed
	awaiting bool // it is the peer's turn
}

// A side is the client's or the server's share of the device.
type side struct {
	*Config
	client bool

	device *uverbs.Device
	port   uverbs.PortAttr
	wanted uverbs.GID // as far as -g or -d selects one
	pd     *uverbs.PD
	cq     *uverbs.CQ
	srq    *uverbs.SRQ // or nil
	lanes  []*lane
	byQPN  map[uint32]*lane

	// The region holds the outgoing message and then the receive buffers.
	mr       *uverbs.MR
	header   int // bytes before the payload of a receive buffer
	received int
}

// checkedBytes bounds the receive buffers when each must be separate.
const checkedBytes = 1 << 20

func newSide(config *Config, peer netip.Addr, client bool) (*side, error) {
	device, err := config.Open(peer)
	if err != nil {
		return nil, err
	}
	s := &side{Config: config, client: client, device: device, byQPN: map[uint32]*lane{}}
	if err := s.setUp(peer); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

func (s *side) close() error { return s.device.Close() }

func (s *side) setUp(peer netip.Addr) (err error) {
	if err := s.choosePort(peer); err != nil {
		return err
	}
	// A lane has one message on its way at most. So to check each in a buffer
	// of its own takes few buffers, and without checks all can share one.
	depth, buffers := s.RecvDepth, 1
	if s.Check {
		depth = min(depth, max(s.QueuePairs, checkedBytes/s.Size))
		buffers = depth
	}
	if err := s.allocate(buffers); err != nil {
		return err
	}
	if err := s.openQueues(peer, depth); err != nil {
		return err
	}
	for i := range depth {
		if err := s.postRecv(i % buffers); err != nil {
			return err
		}
	}
	return nil
}

func (c *Config) selection() rendezvous.Selection {
	return rendezvous.Selection{Name: c.Device, Port: c.Port, GIDIndex: c.GIDIndex, GIDFlag: "-g"}
}

func (s *side) choosePort(peer netip.Addr) (err error) {
	s.port, s.wanted, err = s.selection().Resolve(s.device)
	if err != nil {
		return err
	}
	mtu, owner := s.port.MTU, "the port"
	if peer.IsValid() || s.wanted != (uverbs.GID{}) { // or else it is too early to know the interface
		source, sourceMTU, err := s.device.Source(s.port.Number, s.wanted, peer)
		if err != nil {
			return err
		}
		if sourceMTU < mtu {
			mtu, owner = sourceMTU, source.Netdev
		}
	}
	switch {
	case s.Transport == uverbs.UD && s.Size > mtu:
		return fmt.Errorf("-s is %d, but a datagram must fit %s's MTU of %d", s.Size, owner, mtu)
	case s.Transport != uverbs.UD && s.MTU > mtu:
		return fmt.Errorf("-m is %d, but %s's MTU is %d", s.MTU, owner, mtu)
	}
	return nil
}

func (s *side) allocate(buffers int) (err error) {
	if s.Transport == uverbs.UD {
		s.header = uverbs.DatagramHeaderSize
	}
	if buffers > (math.MaxInt-s.Size)/(s.header+s.Size) {
		return fmt.Errorf("%d buffers of %d bytes do not fit in memory; lower -s or -q", buffers, s.Size)
	}
	if s.pd, err = s.device.NewPD(); err != nil {
		return err
	}
	if s.mr, err = s.pd.Alloc(s.bufferStart(buffers), uverbs.LocalWrite); err != nil {
		return err
	}
	if s.client {
		s.fillFirstMessage(s.message())
	}
	fill(s.mr.Bytes()[s.Size:], poison)
	return nil
}

func (s *side) message() []byte { return s.mr.Bytes()[:s.Size] }

func (s *side) bufferStart(index int) int { return s.Size + index*(s.header+s.Size) }

func (s *side) openQueues(peer netip.Addr, depth int) (err error) {
	cqConfig := uverbs.CQConfig{Size: depth + s.QueuePairs, Spin: math.MaxInt64}
	if s.Events {
		cqConfig.Spin = -1
	}
	if s.cq, err = s.device.NewCQ(cqConfig); err != nil {
		return fmt.Errorf("make room for -r %d: %w", s.RecvDepth, err)
	}
	config := uverbs.QPConfig{Transport: s.Transport, SendCQ: s.cq, SendDepth: 1, MaxSendSGE: 1, Port: s.port.Number, Source: s.wanted, Peer: peer}
	if !s.SRQ {
		config.RecvDepth, config.MaxRecvSGE = depth, 1
	} else if config.SRQ, err = s.pd.NewSRQ(uverbs.SRQConfig{Depth: depth, MaxSGE: 1}); err != nil {
		return err
	}
	s.srq = config.SRQ
	for range s.QueuePairs {
		qp, err := s.pd.NewQP(config)
		if err != nil {
			return err
		}
		l := &lane{qp: qp, awaiting: !s.client}
		if s.Size <= qp.Config().MaxInline {
			l.send.Inline = s.message()
		} else {
			l.send.Local = []work.SGE{s.mr.Slice(0, s.Size)}
		}
		s.lanes, s.byQPN[qp.Number()] = append(s.lanes, l), l
	}
	return nil
}

func (s *side) postRecv(buffer int) (err error) {
	req := work.Recv{ID: uint64(buffer), Local: []work.SGE{s.mr.Slice(s.bufferStart(buffer), s.bufferStart(buffer+1))}}
	if s.srq != nil {
		_, err = s.srq.PostRecv(req)
	} else {
		_, err = s.lanes[0].qp.PostRecv(req)
	}
	return err
}

func (s *side) endpoints() []uverbs.Endpoint {
	endpoints := make([]uverbs.Endpoint, len(s.lanes))
	for i, l := range s.lanes {
		endpoints[i] = l.qp.Endpoint()
		if !s.selection().SendsGID(s.port) {
			endpoints[i].GID = netip.Addr{}
		}
	}
	return endpoints
}

func (s *side) connect(remotes []uverbs.Endpoint) error {
	for i, remote := range remotes {
		if (s.port.Ethernet || s.port.NeedsGRH) && !remote.GID.IsValid() {
			return errors.New("the peer sent no GID, which this port needs; give it -g with an index from `ibv_devinfo -v`")
		}
		if err := s.connectLane(s.lanes[i], remote); err != nil {
			return fmt.Errorf("connect to the peer at %s (check -g on both sides): %w", describe(remote), err)
		}
	}
	return nil
}

func (s *side) connectLane(l *lane, remote uverbs.Endpoint) error {
	path := uverbs.Path{ServiceLevel: s.ServiceLevel, Global: remote.GID.IsValid()}
	if s.Transport != uverbs.UD {
		// Seven tries, each rounded up to twice as long at most, end well within the time limit.
		const shareOfTimeout = 40
		return l.qp.Connect(remote, uverbs.ConnectConfig{Path: path, MTU: s.MTU, AckTimeout: min(s.Timeout, time.Minute) / shareOfTimeout})
	}
	route, err := s.pd.NewAH(remote, uverbs.AHConfig{Port: s.port.Number, Source: l.source(), Path: path})
	if err != nil {
		return err
	}
	l.send.Dest = route.Dest(remote.QPN, remote.QKey)
	return l.qp.Activate()
}

// source returns the GID that the peer is told of.
func (l *lane) source() uverbs.GID {
	source := l.qp.Config().Source
	source.Addr = l.qp.Endpoint().GID
	return source
}
