package soak

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	maxMessage  = 16 << 10
	maxTransfer = 128 << 10
	wordSize    = 8
)

type workload struct {
	name string
	run  func(context.Context, *session) error
}

var workloads = []workload{{"qp", qpSession}, {"stream", streamSession}, {"messages", messageSession}, {"group", groupSession}, {"transfer", transferSession}}

func checksum(data []byte) []byte {
	return binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(data))
}

// closing adds the error of Close to *err.
func closing(c io.Closer, err *error) { *err = errors.Join(*err, c.Close()) }

// expect receives a message, which must equal want.
func (s *session) expect(ctx context.Context, conn *qp.Conn, what string, want []byte) error {
	got := make([]byte, maxMessage)
	message, err := conn.Recv(ctx, got)
	if err != nil {
		return err
	}
	return s.verify(what, got[:message.Len], want)
}

// qpSession has the peer echo a message and sum up a write, reads that back, and counts its rounds in the peer's memory.
func qpSession(ctx context.Context, s *session) (err error) {
	conn, err := qp.Dial(ctx, s.addr(qpService), qp.Config{Device: s.clients.Device, MaxMessage: maxMessage})
	if err != nil {
		return err
	}
	defer closing(conn, &err)
	var remote work.Remote
	if err := remote.UnmarshalBinary(conn.PeerData()); err != nil {
		return fmt.Errorf("%w in the handshake: %w", errWrongBytes, err)
	}
	out, in := make([]byte, maxTransfer), make([]byte, maxTransfer)
	if s.random.IntN(2) == 0 { // without a copy
		_, outErr := conn.PD().Register(out, 0)
		_, inErr := conn.PD().Register(in, uverbs.LocalWrite)
		if err := errors.Join(outErr, inErr); err != nil {
			return err
		}
	}
	var count uint64
	echo := func() error {
		data := s.payload(out[:maxMessage])
		if err := conn.Send(ctx, data); err != nil {
			return err
		}
		return s.expect(ctx, conn, "an echo", data)
	}
	writeAndRead := func() error {
		data := s.payload(out)
		if err := conn.WriteImm(ctx, remote, data, uint32(len(data))); err != nil {
			return err
		}
		if err := s.expect(ctx, conn, "the checksum of a write", checksum(data)); err != nil {
			return err
		}
		if err := conn.Read(ctx, remote, in[:len(data)]); err != nil {
			return err
		}
		return s.verify("a read", in[:len(data)], data)
	}
	add := func() error {
		old, err := conn.FetchAdd(ctx, remote.Slice(maxTransfer, maxTransfer+wordSize), 1)
		if err == nil && old != count {
			return fmt.Errorf("%w: the counter is %d after %d additions", errWrongBytes, old, count)
		}
		count++
		return err
	}
	operations := []func() error{echo, writeAndRead, add}
	return s.rounds(func() error { return operations[s.random.IntN(len(operations))]() })
}

func streamSession(ctx context.Context, s *session) (err error) {
	dialer := socket.Dialer{Device: s.clients.Device, BufferSize: streamBuffer}
	conn, err := dialer.DialContext(ctx, "rdma", s.addr(streamService))
	if err != nil {
		return err
	}
	defer closing(conn, &err)
	out, in := make([]byte, maxTransfer), make([]byte, maxTransfer)
	return s.rounds(func() error {
		data, written := s.payload(out), make(chan error, 1)
		go func() {
			_, err := conn.Write(data)
			written <- err
		}()
		// Even what arrives ahead of a failure must be right.
		n, err := io.ReadFull(conn, in[:len(data)])
		return errors.Join(err, <-written, s.verify("a stream", in[:n], data[:n]))
	})
}

func messageSession(ctx context.Context, s *session) (err error) {
	sender, err := socket.DialSender(ctx, "rdma", s.addr(messageService), messageConfig(s.clients))
	if err != nil {
		return err
	}
	defer closing(sender, &err)
	reply := make([]byte, 64)
	return s.rounds(func() error {
		sums, size := make([][]byte, 1+s.random.IntN(2)), 0
		for i := range sums {
			buffer, err := sender.Buffer(ctx)
			if err != nil {
				return err
			}
			buffer.Data = s.payload(buffer.Data[:maxMessage])
			sums[i] = checksum(buffer.Data)
			size += len(buffer.Data)
			if err := sender.SendBuffer(buffer); err != nil {
				return err
			}
		}
		for _, sum := range sums {
			n, err := sender.Recv(ctx, reply)
			if err != nil {
				return err
			}
			if err := s.verify("the checksum of a message", reply[:n], sum); err != nil {
				return err
			}
		}
		s.verified.Add(int64(size))
		return nil
	})
}

// groupSession invites the peer to play two members, which report the checksum of each multicast over the connection of the invitation.
func groupSession(ctx context.Context, s *session) (err error) {
	config := group.Config{Device: s.clients.Device, Members: map[int]string{}}
	for rank, member := range []host{s.clients, s.peer, s.peer} {
		config.Members[rank] = member.at(s.memberPort())
	}
	invitation, err := json.Marshal(config.Members)
	if err != nil {
		return err
	}
	control, err := qp.Dial(ctx, s.addr(groupService), qp.Config{Device: s.clients.Device, MaxMessage: 64, UserData: invitation})
	if err != nil {
		return err
	}
	defer closing(control, &err)
	out := make([]byte, maxTransfer)
	return asMember(ctx, control, config, func(g *group.Group, cast *group.Multicast) error {
		return s.rounds(func() error {
			data := s.payload(out)
			if err := cast.Send(ctx, data); err != nil {
				return err
			}
			for range len(config.Members) - 1 {
				if err := s.expect(ctx, control, "the checksum of a multicast", checksum(data)); err != nil {
					return err
				}
			}
			s.verified.Add(int64(len(data)))
			return g.Barrier(ctx)
		})
	})
}

// asMember runs play in a group. Join would wait for ever for a member that died before it began, so it ends with control.
func asMember(ctx context.Context, control *qp.Conn, config group.Config, play func(*group.Group, *group.Multicast) error) (err error) {
	joining, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-control.Done():
			cancel()
		case <-joining.Done():
		}
	}()
	g, err := group.Join(joining, config)
	if err != nil {
		return err
	}
	defer closing(g, &err)
	cast, err := g.NewMulticast(ctx, group.MulticastConfig{BlockSize: maxMessage, MaxMessage: maxTransfer})
	if err != nil {
		return err
	}
	defer closing(cast, &err)
	return play(g, cast)
}
