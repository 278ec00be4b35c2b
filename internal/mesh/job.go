package mesh

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/launcher"
)

// JoinJob is Join for members that have no list of addresses. They listen on ports that the kernel picks, and
// tell each other at the job's meeting. config.Rank and config.Members are not used.
func JoinJob(ctx context.Context, config Config, job launcher.Job) (*Mesh, error) {
	if err := config.checkLanes(); err != nil {
		return nil, err
	}
	meeting, err := launcher.Meet(ctx, job, launcher.Config{Purpose: "group"})
	if err != nil {
		return nil, asMemberError(err)
	}
	defer meeting.Close()
	config.Rank, config.Members, config.MeetOverTCP = job.Rank, map[int]string{}, true
	for rank := range job.Size {
		config.Members[rank] = meeting.Host(rank).String()
	}
	m, err := jobMember{config, meeting}.join(ctx)
	if err != nil {
		meeting.Abort(err)
	}
	return m, asMemberError(err)
}

// asMemberError reports the ranks that are absent from a meeting as a group reports any member's failure.
func asMemberError(err error) error {
	absent, is := errors.AsType[*launcher.AbsentError](err)
	switch {
	case !is || len(absent.Ranks) == 0:
		return err
	case len(absent.Ranks) == 1:
		return &MemberError{Rank: absent.Ranks[0], Err: absent.Err}
	}
	return &MemberError{Rank: absent.Ranks[0], Err: fmt.Errorf("it is one of the %w", absent)}
}

// A jobMember is a member at its job's meeting. The Members of its Config are hosts without ports.
type jobMember struct {
	Config
	meeting *launcher.Meeting
}

func (j jobMember) join(ctx context.Context) (*Mesh, error) {
	if err := j.agreeOnLanes(ctx); err != nil {
		return nil, err
	}
	name, err := j.chooseDevice(ctx)
	if err != nil {
		return nil, err
	}
	device, giveBack, err := j.borrow(name)
	if err != nil {
		return nil, err
	}
	m, err := newMesh(j.Config, device, giveBack)
	if err != nil {
		return nil, err
	}
	m.ofJob = true
	if err := j.connect(ctx, m); err != nil {
		// The others are to hear the cause before they see the lanes close.
		j.meeting.Abort(err)
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (j jobMember) agreeOnLanes(ctx context.Context) error {
	own := uint16(cmp.Or(j.Lanes, 1))
	all, err := j.exchange(ctx, own)
	for rank, theirs := range all {
		if theirs != own {
			return &MemberError{Rank: rank, Err: differentLanes(int(theirs), int(own))}
		}
	}
	return err
}

func (j jobMember) connect(ctx context.Context, m *Mesh) error {
	peers, err := m.open(j.Members, "job "+j.meeting.Job().ID, j.listenAddr())
	if err != nil {
		return err
	}
	ports, err := j.exchange(ctx, m.listener.Addr().Port())
	if err != nil {
		return err
	}
	m.mu.Lock()
	for rank, p := range peers {
		p.addr = j.addr(rank, ports[rank])
	}
	m.mu.Unlock()
	return j.meeting.During(ctx, func(ctx context.Context) error { return m.connect(ctx, peers) })
}

// listenAddr keeps a job that runs on one host off the network.
func (j jobMember) listenAddr() string {
	for rank := range j.Members {
		if !j.meeting.Host(rank).IsLoopback() {
			return ":0"
		}
	}
	return j.addr(j.Rank, 0)
}

func (j jobMember) addr(rank int, port uint16) string {
	return netip.AddrPortFrom(j.meeting.Host(rank), port).String()
}

const jobRecordSize = 3

func jobRecord(number uint16) []byte { return binary.BigEndian.AppendUint16([]byte{version}, number) }

// exchange gives every member one number of each.
func (j jobMember) exchange(ctx context.Context, own uint16) ([]uint16, error) {
	records, err := j.meeting.Exchange(ctx, jobRecord(own), 0)
	if err != nil {
		return nil, err
	}
	numbers := make([]uint16, len(records))
	for rank, record := range records {
		if len(record) != jobRecordSize || record[0] != version {
			return nil, &MemberError{Rank: rank, Err: fault.Explain(session.ErrProtocol, "it does not speak version %d of the group's protocol; run the same release on all members", version)}
		}
		numbers[rank] = binary.BigEndian.Uint16(record[1:])
	}
	return numbers, nil
}
