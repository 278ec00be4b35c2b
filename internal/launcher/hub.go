package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
)

const (
	// helloTime is how long either side waits for the other's hello.
	helloTime = 20 * time.Second
	// noticeTime bounds the writing of a verdict, which a stopped spoke may never read.
	noticeTime = time.Second
	// probeTime is how long the hub listens to the program that has a port it wanted.
	probeTime = time.Second
	// reportInterval spaces the reports of who is missing, each of which goes to every spoke.
	reportInterval = 100 * time.Millisecond
)

// The hub is the rank that the others, the spokes, connect to. A goroutine for each spoke turns what it sends into events.
// Only the goroutine that is in a call of the Meeting takes events, and only it touches spokes, absent and trouble.
type hub struct {
	job      Job
	config   Config
	hello    hello
	addr     netip.Addr // of this host, as its own ranks reach it
	listener net.Listener
	events   chan event
	started  chan struct{} // closed once no more spokes are admitted
	life     context.Context
	stop     context.CancelFunc
	workers  sync.WaitGroup

	spokes  map[int]net.Conn
	absent  map[int]string // why
	trouble error          // the last event before the start that may explain an absence
}

// An event is a spoke's arrival, one of its frames, or the end of its connection.
type event struct {
	conn    net.Conn
	hello   hello
	arrived bool
	frame   frame
	err     error
}

func openHub(ctx context.Context, job Job, config Config) (side, []entry, error) {
	h := &hub{
		job: job, config: config, hello: hello{version, job.token(config.Purpose), job.Rank, job.Size}, addr: loopback,
		events: make(chan event), started: make(chan struct{}), spokes: map[int]net.Conn{}, absent: map[int]string{},
	}
	h.life, h.stop = context.WithCancel(context.Background())
	if job.Size == 1 {
		return h, make([]entry, 1), nil
	}
	err := h.listen(ctx)
	if err == nil {
		h.workers.Go(h.accept)
		err = h.awaitSpokes(ctx)
	}
	var opening []entry
	if err == nil {
		opening, err = h.start(ctx)
	}
	if err != nil {
		h.close()
		return nil, nil, err
	}
	return h, opening, nil
}

// listen takes the first port that is free. A meeting on a loopback address stays off the network.
func (h *hub) listen(ctx context.Context) error {
	host, given, err := splitMeeting(h.job.Meeting)
	if err != nil {
		return err
	}
	local := ""
	if strings.EqualFold(host, "localhost") {
		host = loopback.String()
	}
	if ip, err := netip.ParseAddr(host); err == nil && ip.IsLoopback() && len(h.job.otherHosts) == 0 {
		local, h.addr = host, ip
	}
	for _, port := range h.hello.token.ports(given) {
		h.listener, err = new(net.ListenConfig).Listen(ctx, "tcp", hostPort(local, port))
		if err == nil {
			return nil
		}
		if given == 0 && h.hasTwinAt(ctx, port) {
			return fault.Invalid("another job with the ID %q is meeting on this host, or two processes have rank %d; give each job an ID of its own", h.job.ID, h.job.Rank)
		}
	}
	return fmt.Errorf("open the meeting: %w; give the meeting point a port that is free", err)
}

// hasTwinAt reports whether a hub with the same token has a port. The spokes could not tell the two apart.
func (h *hub) hasTwinAt(ctx context.Context, port uint16) bool {
	ctx, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	twin, err := callHub(ctx, hostPort(h.addr.String(), port), h.hello.token)
	if err == nil {
		_ = twin.conn.Close() // nothing was written
	}
	return err == nil
}

func (h *hub) accept() {
	for {
		conn, err := h.listener.Accept()
		switch {
		case err == nil:
			h.workers.Go(func() { h.serve(conn) })
		case errors.Is(err, net.ErrClosed):
			return
		default: // as for want of descriptors
			h.post(event{err: err})
			pause(h.life, reportInterval)
		}
	}
}

func (h *hub) serve(conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(h.life, func() { _ = conn.Close() })()
	_ = conn.SetReadDeadline(time.Now().Add(helloTime)) // a closed connection fails the read as well
	_, _ = conn.Write(h.hello.bytes())
	theirs, err := readHello(conn, h.hello.token)
	if err != nil {
		return // a stranger, or a spoke that has reached this hub at another address too
	}
	_ = conn.SetReadDeadline(time.Time{})
	select {
	case h.events <- event{conn: conn, hello: theirs, arrived: true}:
	case <-h.started:
		refuse(conn, errTooLate)
		return
	case <-h.life.Done():
		return
	}
	for err == nil {
		var f frame
		f, err = readFrame(conn, 4+MaxRecord)
		h.post(event{conn: conn, hello: theirs, frame: f, err: err})
	}
}

var errTooLate = errors.New("the meeting has started without this rank")

func (h *hub) post(e event) {
	select {
	case h.events <- e:
	case <-h.life.Done():
	}
}

// notify writes a verdict. If that fails, the spoke's goroutine reports the broken connection.
func notify(conn net.Conn, f frame) {
	_ = conn.SetWriteDeadline(time.Now().Add(noticeTime))
	if _, err := conn.Write(f.bytes()); err != nil {
		_ = conn.Close()
	}
}

func refuse(conn net.Conn, reason error) {
	notify(conn, verdict{reason: reason.Error()}.frame(frameFailure))
	_ = conn.Close() // the spoke has the reason, or is gone
}

// awaitSpokes admits spokes until all are there. One that leaves before then may come again, as a restarted pod does.
func (h *hub) awaitSpokes(ctx context.Context) error {
	reports := time.NewTicker(reportInterval)
	defer reports.Stop()
	outOfPatience, changed := after(h.config.Patience), false
	for len(h.spokes) < h.job.Size-1 {
		select {
		case e := <-h.events:
			h.trouble, changed = cmp.Or(h.seat(e), h.trouble), true
		case <-reports.C:
			if changed {
				h.notifyAll(h.missing(nil).frame(frameWaiting))
			}
			changed = false
		case <-outOfPatience:
			return nil
		case <-ctx.Done():
			v := h.missing(nil)
			v.reason = h.notCome(ctx.Err())
			return h.fail(v, ctx.Err())
		}
	}
	return nil
}

// after returns a channel that never delivers unless d is positive.
func after(d time.Duration) <-chan time.Time {
	if d <= 0 {
		return nil
	}
	return time.After(d)
}

// seat handles an event from before the start, and returns what may explain a rank's absence.
func (h *hub) seat(e event) error {
	rank := e.hello.rank
	switch {
	case e.conn == nil:
		return e.err
	case !e.arrived:
		if h.spokes[rank] == e.conn {
			delete(h.spokes, rank)
		}
		_ = e.conn.Close() // it has left, or has spoken out of turn
		return nil
	}
	if err := h.objection(e.hello); err != nil {
		refuse(e.conn, err)
		return fmt.Errorf("a process at %v was turned away: %w", addrOf(e.conn.RemoteAddr()), err)
	}
	h.spokes[rank] = e.conn
	return nil
}

func (h *hub) objection(theirs hello) error {
	switch {
	case theirs.version != version:
		return versionError(version, theirs.version)
	case theirs.size != h.job.Size || theirs.rank < 0 || theirs.rank >= theirs.size:
		return fmt.Errorf("rank %d counts %d ranks and rank %d counts %d; give all the same size, and each job an ID of its own",
			h.job.Rank, h.job.Size, theirs.rank, theirs.size)
	case theirs.rank == h.job.Rank || h.spokes[theirs.rank] != nil:
		return fmt.Errorf("two processes have rank %d; give each a rank of its own, and each job an ID of its own", theirs.rank)
	}
	return nil
}

// missing returns a verdict on the ranks that have not come, or if given is not nil on the spokes that are not in it.
func (h *hub) missing(given map[int][]byte) (v verdict) {
	for rank := range h.job.Size {
		_, hasGiven := given[rank]
		present := h.spokes[rank] != nil
		if rank != h.job.Rank && (given == nil && !present || given != nil && present && !hasGiven) {
			v.count++
			if len(v.ranks) < namedRanks {
				v.ranks = append(v.ranks, rank)
			}
		}
	}
	return v
}

func (h *hub) notCome(cause error) string {
	host, _, _ := splitMeeting(h.job.Meeting) // listen has checked it
	text := notCome(hostPort(host, uint16(h.listener.Addr().(*net.TCPAddr).Port)), cause)
	if h.trouble != nil {
		text += "; " + h.trouble.Error()
	}
	return text
}

func notCome(meeting string, cause error) string {
	return fmt.Sprintf("not at the meeting on %s (%v); check that every rank runs, and can reach that address over TCP", meeting, cause)
}

// start sends the opening result, in which a rank's record is its IP address, or empty if it runs on the hub's host.
func (h *hub) start(ctx context.Context) ([]entry, error) {
	close(h.started)
	if len(h.spokes) == h.job.Size-1 {
		// Nobody is left to turn away, and the job's next meeting needs the port.
		_ = h.listener.Close()
	}
	addrs := map[int][]byte{h.job.Rank: nil}
	for rank := range h.job.Size {
		conn := h.spokes[rank]
		if conn == nil {
			if rank != h.job.Rank {
				h.absent[rank] = h.notCome(fmt.Errorf("after %v", h.config.Patience))
			}
			continue
		}
		if remote := addrOf(conn.RemoteAddr()); !remote.IsLoopback() && remote != addrOf(conn.LocalAddr()) {
			addrs[rank] = remote.WithZone("").AsSlice()
			if remote.Zone() != "" {
				h.addr = addrOf(conn.LocalAddr())
			}
		}
	}
	return h.publish(ctx, everyRank, addrs)
}

func addrOf(addr net.Addr) netip.Addr { return addr.(*net.TCPAddr).AddrPort().Addr().Unmap() }

func (h *hub) hubAddr() netip.Addr { return h.addr }

func (h *hub) round(ctx context.Context, r request) ([]entry, error) {
	given, total := map[int][]byte{h.job.Rank: r.record}, len(r.record)
	for outOfPatience := after(r.patience); len(given) <= len(h.spokes) || r.ready != nil; {
		select {
		case <-r.ready:
			r.ready = nil
		case e := <-h.events:
			rank := e.hello.rank
			if e.arrived {
				refuse(e.conn, errTooLate)
			}
			if e.conn == nil || h.spokes[rank] != e.conn {
				continue
			}
			theirs, err := recordIn(e, r.root)
			if _, again := given[rank]; again && err == nil {
				err = errProtocol
			}
			if err != nil {
				delete(given, rank)
				if err := h.lose(rank, err); err != nil {
					return nil, err
				}
				continue
			}
			given[rank], total = theirs, total+len(theirs)
			if total > maxRound {
				return nil, h.fail(verdict{reason: fmt.Sprintf("the records of one round have over %d MiB", maxRound>>20)}, fault.ErrInvalid)
			}
		case <-outOfPatience:
			for rank := range h.spokes {
				if _, hasGiven := given[rank]; hasGiven {
					continue
				}
				if err := h.lose(rank, fmt.Errorf("it kept the others waiting for %v", r.patience)); err != nil {
					return nil, err
				}
			}
		case <-ctx.Done():
			return nil, h.giveUp(ctx, given)
		}
	}
	return h.publish(ctx, r.root, given)
}

// giveUp ends a round whose context has ended. Only a deadline is the fault of the spokes whose records are missing.
func (h *hub) giveUp(ctx context.Context, given map[int][]byte) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) || context.Cause(ctx) == context.DeadlineExceeded {
		v := h.missing(given)
		v.reason = fmt.Sprintf("rank %d has stopped waiting for an answer (%v)", h.job.Rank, context.DeadlineExceeded)
		return h.fail(v, context.DeadlineExceeded)
	}
	if !abortIfAsked(ctx, h) {
		h.abort("it was stopped")
	}
	return ctx.Err()
}

func (h *hub) abort(reason string) {
	h.notifyAll(verdict{1, []int{h.job.Rank}, gaveUp + reason}.frame(frameFailure))
}

const gaveUp = "it has given up: "

func recordIn(e event, root int) ([]byte, error) {
	if e.err != nil {
		return nil, hasLeft(e.err)
	}
	if e.frame.kind == frameFailure {
		v, err := parseVerdict(e.frame.body, 0)
		return nil, cmp.Or(err, errors.New(gaveUp+v.reason))
	}
	d := decoder{rest: e.frame.body}
	theirRoot := d.number()
	if e.frame.kind != frameRecord || d.failed || theirRoot != root {
		return nil, errProtocol
	}
	return d.rest, nil
}

// hasLeft explains the end of a connection.
func hasLeft(err error) error {
	switch {
	case errors.Is(err, errProtocol):
		return err
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("it has left the meeting; see its output")
	}
	return fmt.Errorf("its connection to the meeting broke (%w); see its output", err)
}

// lose drops a spoke, and returns an error unless the meeting is tolerant.
func (h *hub) lose(rank int, reason error) error {
	refuse(h.spokes[rank], fmt.Errorf("the meeting has dropped this rank: %w", reason))
	delete(h.spokes, rank)
	h.absent[rank] = reason.Error()
	if h.config.Patience > 0 {
		return nil
	}
	return h.fail(verdict{1, []int{rank}, reason.Error()}, reason)
}

// fail tells the spokes why the meeting ends.
func (h *hub) fail(v verdict, cause error) error {
	h.notifyAll(v.frame(frameFailure))
	return v.err(cause)
}

func (h *hub) notifyAll(f frame) {
	h.eachSpoke(func(_ int, conn net.Conn) { notify(conn, f) })
}

// eachSpoke makes its calls concurrently, so that a spoke that does not read delays no other.
func (h *hub) eachSpoke(call func(rank int, conn net.Conn)) {
	var calls sync.WaitGroup
	for rank, conn := range h.spokes {
		calls.Go(func() { call(rank, conn) })
	}
	calls.Wait()
}

// publish sends a round's result to the spokes, and returns the hub's own. A spoke that cannot be reached is lost in the next round.
func (h *hub) publish(ctx context.Context, root int, records map[int][]byte) ([]entry, error) {
	full, bare := make([]entry, h.job.Size), make([]entry, h.job.Size)
	for rank := range full {
		full[rank].data = records[rank]
		if reason, absent := h.absent[rank]; absent {
			full[rank] = entry{absent: true, data: []byte(clip(reason))}
			bare[rank] = full[rank]
		}
	}
	getsContents := func(rank int) bool { return root == everyRank || root == rank }
	fullBytes, bareBytes := resultFrame(full).bytes(), resultFrame(bare).bytes()
	var deadline time.Time
	if h.config.Patience > 0 {
		deadline = time.Now().Add(max(h.config.Patience, helloTime))
	}
	stopWatching := context.AfterFunc(ctx, h.stop)
	h.eachSpoke(func(rank int, conn net.Conn) {
		result := bareBytes
		if getsContents(rank) {
			result = fullBytes
		}
		_ = conn.SetWriteDeadline(deadline) // a closed connection fails the write as well
		if _, err := conn.Write(result); err != nil {
			_ = conn.Close()
		}
	})
	switch {
	case !stopWatching():
		return nil, ctx.Err()
	case getsContents(h.job.Rank):
		return full, nil
	}
	return bare, nil
}

func (h *hub) close() {
	h.stop()
	if h.listener != nil {
		_ = h.listener.Close() // it has nothing to lose, and may be closed already
	}
	h.workers.Wait()
}
