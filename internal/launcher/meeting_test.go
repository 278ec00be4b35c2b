package launcher

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

var (
	strict = Config{Purpose: "test"}
	// tolerant has a patience that never runs out.
	tolerant = Config{Purpose: "test", Patience: time.Hour}
)

func newJob(size int) Job { return Job{Size: size, Meeting: "127.0.0.1", ID: rand.Text()} }

func (j Job) as(rank int) Job {
	j.Rank = rank
	return j
}

func each(count int, call func(rank int)) {
	var calls sync.WaitGroup
	for rank := range count {
		calls.Go(func() { call(rank) })
	}
	calls.Wait()
}

func meetAll(t *testing.T, job Job, config Config) []*Meeting {
	t.Helper()
	meetings, errs := make([]*Meeting, job.Size), make([]error, job.Size)
	each(job.Size, func(rank int) { meetings[rank], errs[rank] = Meet(t.Context(), job.as(rank), config) })
	expect.OK(t, errors.Join(errs...))
	t.Cleanup(func() { each(job.Size, func(rank int) { _ = meetings[rank].Close() }) })
	return meetings
}

// startHub runs rank 0 until stop is called, which returns its error.
func startHub(t *testing.T, job Job) (stop func() error) {
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() {
		m, err := Meet(ctx, job, strict)
		if err == nil {
			err = m.Close()
		}
		result <- err
	}()
	stop = sync.OnceValue(func() error { cancel(); return <-result })
	t.Cleanup(func() { _ = stop() })
	return stop
}

// seatPuppet returns the connection of a spoke once the hub has reported to it who else is missing.
func seatPuppet(t *testing.T, job Job) net.Conn {
	t.Helper()
	s, err := findHub(t.Context(), job, job.token(strict.Purpose))
	expect.OK(t, err)
	t.Cleanup(s.close)
	_, err = s.conn.Write(hello{version, s.hub.token, job.Rank, job.Size}.bytes())
	expect.OK(t, err)
	f, err := readFrame(s.conn, MaxRecord)
	if err != nil || f.kind != frameWaiting {
		t.Fatalf("the hub sent %v, %v", f, err)
	}
	return s.conn
}

func wantAbsent(t *testing.T, err error, ranks ...int) {
	t.Helper()
	if absent, ok := errors.AsType[*AbsentError](err); !ok || !slices.Equal(absent.Ranks, ranks) {
		t.Errorf("the error is %v, want one that names the ranks %v", err, ranks)
	}
}

func TestRecordsReachEveryRank(t *testing.T) {
	for _, size := range []int{1, 2, 40} {
		meetings := meetAll(t, newJob(size), strict)
		record := func(rank int) []byte { return bytes.Repeat([]byte{byte(rank)}, rank*100) }
		each(size, func(rank int) {
			for _, root := range []int{everyRank, 0, size - 1} {
				records, err := meetings[rank].round(t.Context(), request{root: root, record: record(rank)})
				for other, got := range records {
					want := record(other)
					if root != everyRank && root != rank {
						want = nil
					}
					if got == nil || !bytes.Equal(got, want) || !meetings[rank].Host(other).IsLoopback() {
						t.Errorf("with root %d, rank %d has %d bytes of rank %d at %v", root, rank, len(got), other, meetings[rank].Host(other))
					}
				}
				if err != nil || len(records) != size {
					t.Errorf("rank %d has %d records, %v", rank, len(records), err)
				}
			}
		})
	}
}

func TestAJobCanMeetAgainWhileItsFirstMeetingLasts(t *testing.T) {
	job := newJob(3)
	meetAll(t, job, strict)
	meetAll(t, job, strict)
}

func TestAnotherJobOrProgramOnThePortIsPassedOver(t *testing.T) {
	job, other := newJob(2), newJob(2)
	ports := job.token(strict.Purpose).ports(0)
	other.Meeting = hostPort("127.0.0.1", ports[0])
	stopOther := startHub(t, other)
	s, err := findHub(t.Context(), other, other.token(strict.Purpose))
	expect.OK(t, err)
	s.close()
	program, err := net.Listen("tcp", hostPort("127.0.0.1", ports[1]))
	expect.OK(t, err)
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := program.Accept(); err == nil; conn, err = program.Accept() {
			_, _ = io.WriteString(conn, "220 this is not a meeting of any job at all\r\n")
			if heard, _ := io.ReadAll(conn); len(heard) > 0 {
				t.Errorf("another program was sent %q", heard)
			}
			_ = conn.Close()
		}
	})
	meetAll(t, job, strict)
	expect.OK(t, program.Close())
	serving.Wait()
	wantAbsent(t, stopOther(), 1)
}

func TestMisfitsAreTurnedAway(t *testing.T) {
	job := newJob(3)
	stop := startHub(t, job)
	seatPuppet(t, job.as(1))
	larger := job.as(2)
	larger.Size++
	for complaint, misfit := range map[string]Job{"two processes have rank 1": job.as(1), "counts 4": larger, "another job with the ID": job} {
		_, err := Meet(t.Context(), misfit, strict)
		expect.Text(t, err, complaint)
	}
	s, err := findHub(t.Context(), job, job.token(strict.Purpose))
	expect.OK(t, err)
	defer s.close()
	_, err = s.ask(t.Context(), hello{version + 1, s.hub.token, 2, 3}.bytes(), 3)
	expect.Text(t, err, "version 1", "version 2")
	expect.Error(t, stop(), context.Canceled, "rank 2: not at the meeting", "was turned away")
}

func TestAbsenteesAreNamed(t *testing.T) {
	job := newJob(20)
	stop := startHub(t, job)
	puppet := seatPuppet(t, job.as(1))
	expect.Error(t, stop(), context.Canceled, "ranks 2, 3,", "17 and 2 more")
	_, err := (&spoke{conn: puppet}).ask(t.Context(), nil, job.Size)
	expect.Text(t, err, "ranks 2, 3,", "17 and 2 more")

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = Meet(ended, job.as(1), strict)
	wantAbsent(t, err, 0)
	expect.Error(t, err, context.Canceled, "no meeting of this job")
}

func TestASpokeThatGivesUpNamesWhoIsMissing(t *testing.T) {
	ours, hubs := net.Pipe()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		_, _ = hubs.Read(make([]byte, 1))
		_, _ = hubs.Write(verdict{count: 1, ranks: []int{2}}.frame(frameWaiting).bytes())
	}()
	_, err := (&spoke{conn: ours}).ask(ctx, []byte{0}, 3)
	wantAbsent(t, err, 2)
	expect.Error(t, err, context.Canceled)
}

func TestARankThatLeavesBeforeTheStartMayComeAgain(t *testing.T) {
	job := newJob(3)
	startHub(t, job)
	puppet := seatPuppet(t, job.as(1))
	expect.OK(t, puppet.(*net.TCPConn).CloseWrite())
	_, _ = io.ReadAll(puppet) // until the hub has dropped it
	each(2, func(i int) {
		m, err := Meet(t.Context(), job.as(i+1), strict)
		if err != nil || m.Close() != nil {
			t.Error(err)
		}
	})
}

func TestALossEndsAStrictMeeting(t *testing.T) {
	for lost := range 2 {
		meetings := meetAll(t, newJob(3), strict)
		expect.OK(t, meetings[lost].Close())
		each(3, func(rank int) {
			_, err := meetings[rank].Exchange(t.Context(), nil, 0)
			if rank != lost {
				wantAbsent(t, err, lost)
			} else if !errors.Is(err, fault.ErrClosed) {
				t.Errorf("after Close, the error is %v", err)
			}
		})
	}
}

func TestAFailureEndsTheWorkOfAll(t *testing.T) {
	broken := errors.New("no device")
	for failing := range 2 {
		meetings := meetAll(t, newJob(3), strict)
		each(3, func(rank int) {
			if err := meetings[rank].During(t.Context(), func(context.Context) error { return nil }); err != nil {
				t.Error(err)
			}
			err := meetings[rank].During(t.Context(), func(ctx context.Context) error {
				if rank == failing {
					return broken
				}
				<-ctx.Done()
				return ctx.Err()
			})
			if rank != failing {
				wantAbsent(t, err, failing)
			}
			if err == nil || errors.Is(err, broken) != (rank == failing) || !strings.Contains(err.Error(), "no device") {
				t.Errorf("rank %d has the error %v", rank, err)
			}
		})
	}
}

func TestATolerantMeetingGoesOn(t *testing.T) {
	meetings := meetAll(t, newJob(4), tolerant)
	expect.OK(t, meetings[2].Close())
	_, err := meetings[3].side.(*spoke).conn.Write(frame{frameResult, nil}.bytes())
	expect.OK(t, err)
	each(2, func(rank int) {
		records, err := meetings[rank].Exchange(t.Context(), []byte{1}, 0)
		absent := meetings[rank].Absent()
		if fmt.Sprint(records) != "[[1] [1] [] []]" || records[2] != nil || len(absent) != 2 || absent[3].Error() != errProtocol.Error() {
			t.Errorf("rank %d has %v without %v, %v", rank, records, absent, err)
		}
	})

	records, err := meetings[0].Exchange(t.Context(), nil, time.Nanosecond)
	if err != nil || records[1] != nil {
		t.Errorf("without the silent rank, the result is %v, %v", records, err)
	}
	_, err = meetings[1].Exchange(t.Context(), nil, 0)
	expect.Text(t, err, "dropped this rank", "kept the others waiting")
}

func TestALatecomerIsTold(t *testing.T) {
	job, impatient := newJob(2), Config{Patience: time.Nanosecond}
	m, err := Meet(t.Context(), job, impatient)
	expect.OK(t, err)
	defer m.Close()
	expect.Text(t, m.Absent()[1], "not at the meeting")
	_, err = Meet(t.Context(), job.as(1), impatient)
	expect.Text(t, err, errTooLate.Error())
}

func TestOnlyADeadlineBlamesTheSpokes(t *testing.T) {
	stopped, stop := context.WithCancel(t.Context())
	stop()
	late, release := context.WithDeadline(t.Context(), time.Time{})
	defer release()
	for blamed, ctx := range []context.Context{stopped, late} {
		for _, call := range []func(*Meeting) error{
			func(m *Meeting) error { _, err := m.Exchange(ctx, nil, 0); return err },
			func(m *Meeting) error { return m.During(ctx, func(context.Context) error { return nil }) },
		} {
			meetings := meetAll(t, newJob(2), strict)
			expect.Error(t, call(meetings[0]), ctx.Err())
			_, err := meetings[1].Exchange(t.Context(), nil, 0)
			wantAbsent(t, err, blamed)
		}
	}
}

func TestATolerantMeetingSaysWhomItTurnedAway(t *testing.T) {
	h := &hub{job: newJob(2), config: tolerant, started: make(chan struct{}), absent: map[int]string{}}
	expect.OK(t, h.listen(t.Context()))
	defer h.listener.Close()
	h.trouble = h.objection(hello{version: version, size: 2})
	opening, err := h.start(t.Context())
	expect.OK(t, err)
	expect.Text(t, errors.New(string(opening[1].data)), "not at the meeting", "two processes have rank 0")
}

func TestAnotherJobsMeetingIsRemembered(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	defer listener.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		for _, answer := range [][]byte{hello{version: version}.bytes(), nil, nil} {
			if conn, err := listener.Accept(); err == nil {
				_, _ = conn.Write(answer)
				_ = conn.Close()
			}
		}
	}()
	_, err = Meet(ctx, Job{Rank: 1, Size: 2, Meeting: listener.Addr().String()}, strict)
	expect.Text(t, err, errOtherJob.Error())
}

func TestAMeetingOnLocalhostStaysOffTheNetwork(t *testing.T) {
	job := newJob(2)
	job.Meeting = "localhost"
	if addr := meetAll(t, job, strict)[0].side.(*hub).listener.Addr(); !addrOf(addr).IsLoopback() {
		t.Errorf("the hub listens on %v", addr)
	}
}

func TestTooLongARecordIsRefused(t *testing.T) {
	_, err := meetAll(t, newJob(1), strict)[0].Exchange(t.Context(), make([]byte, MaxRecord+1), 0)
	expect.Error(t, err, fault.ErrInvalid, "limit")
}

func TestWireBytes(t *testing.T) {
	token := Job{ID: "slurm 7.2"}.token("group")
	expect.Hex(t, "a hello", hello{version, token, 1, 4}.bytes(), "70766d74 01 70a15d4a126736b23320464877e4686e 00000001 00000004")
	expect.Hex(t, "a failure", verdict{3, []int{2}, "x"}.frame(frameFailure).bytes(), "02 0000000d 00000003 00000001 00000002 78")
	expect.Hex(t, "a result", resultFrame([]entry{{false, []byte{7}}, {true, []byte("x")}}).bytes(), "04 0000000c 00 00000001 07 01 00000001 78")
	if ports := fmt.Sprint(token.ports(0)); ports != "[21833 25882 24711 25002 24088 28992 23692 28734]" {
		t.Errorf("the ports are %s", ports)
	}
	ours, hubs := net.Pipe()
	go func() { _, _ = (&spoke{conn: ours}).round(t.Context(), request{root: everyRank, record: []byte{7}}) }()
	record, err := io.ReadAll(io.LimitReader(hubs, 10))
	expect.OK(t, errors.Join(err, hubs.Close()))
	expect.Hex(t, "a record", record, "03 00000005 ffffffff 07")
}

func FuzzFrames(f *testing.F) {
	f.Add(verdict{3, []int{1}, "\x1b[2J"}.frame(frameFailure).bytes())
	f.Add(resultFrame([]entry{{false, []byte{7}}, {true, []byte("x")}}).bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		read, err := readFrame(bytes.NewReader(b), MaxRecord)
		if err != nil {
			return
		}
		if entries, err := parseResult(read.body, 2); err == nil && !bytes.Equal(resultFrame(entries).body, read.body) {
			t.Errorf("it reads as %v", entries)
		}
		if v, err := parseVerdict(read.body, 2); err == nil && strings.ContainsAny(v.err(nil).Error(), "\x1b\n") {
			t.Errorf("it reads as %q", v.reason)
		}
	})
}
