package perftest

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

var serverAddr, clientAddr = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")

// An end is one side of a pair, with the outcome of its run.
type end struct {
	role   Role
	host   *Host
	conn   net.Conn
	ctx    context.Context
	stop   context.CancelFunc
	table  strings.Builder
	report Report
	err    error
}

type pair struct {
	fabric         *rdmatest.Fabric
	server, client end
}

func newPair(t *testing.T, server, client Options) *pair {
	t.Helper()
	p := &pair{fabric: rdmatest.NewFabric(t)}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	defer listener.Close()
	p.client.conn, err = net.Dial("tcp", listener.Addr().String())
	expect.OK(t, err)
	p.server.conn, err = listener.Accept()
	expect.OK(t, err)
	prepare := func(e *end, role Role, addr netip.Addr, options Options) {
		e.role = role
		e.ctx, e.stop = context.WithCancel(t.Context())
		t.Cleanup(func() { e.conn.Close() })
		switch options.Transport {
		case uverbs.SRD:
			e.host, err = Prepare(p.fabric.NewEFA(addr, rdmatest.EFAConfig{}), options)
		case uverbs.DCI:
			e.host, err = Prepare(p.fabric.NewDCDevice(addr), options)
		default:
			e.host, err = Prepare(p.fabric.NewDevice(addr), options)
		}
		expect.OK(t, err)
	}
	prepare(&p.server, Server, serverAddr, server)
	prepare(&p.client, Client, clientAddr, client)
	return p
}

func (e *end) run(table io.Writer) {
	defer e.conn.Close()
	e.report, e.err = e.host.Run(e.ctx, e.conn, e.role, Output{Table: table})
}

// run runs both ends. It calls underWay, unless that is nil, once the client has printed its headings.
func (p *pair) run(underWay func()) {
	var table io.Writer = &p.client.table
	if underWay != nil {
		table = trigger(sync.OnceFunc(underWay))
	}
	var server sync.WaitGroup
	server.Go(func() { p.server.run(&p.server.table) })
	p.client.run(table)
	server.Wait()
}

type trigger func()

func (f trigger) Write(p []byte) (int, error) { f(); return len(p), nil }

func succeed(t *testing.T, o Options) *pair {
	t.Helper()
	p := newPair(t, o, o)
	p.run(nil)
	expect.OK(t, errors.Join(p.server.err, p.client.err))
	return p
}

func options(test Test, change func(*Options)) Options {
	o := Defaults(test)
	o.Iterations = 24
	if change != nil {
		change(&o)
	}
	return o
}

func checkResult(t *testing.T, o Options, r Result) {
	t.Helper()
	if want := uint64(o.Iterations * o.QPs); o.Duration == 0 && r.Iterations != want || r.Iterations == 0 {
		t.Errorf("%d iterations, want %d", r.Iterations, want)
	}
	if b := r.Bandwidth; !o.Test.Latency {
		if _, unit := o.unit(); b.Average <= 0 || !near(b.Average*unit, b.MessageRate*1e6*float64(r.Bytes)) || b.Peak != 0 && b.Peak < b.Average*0.999999 {
			t.Errorf("inconsistent figures for %d bytes: %+v", r.Bytes, b)
		}
	} else if l := r.Latency; o.Duration > 0 {
		if l.PerSecond <= 0 || histogramTotal(l.Histogram)+1 < r.Iterations {
			t.Errorf("inconsistent figures for %d exchanges: %+v", r.Iterations, l)
		}
	} else if histogramTotal(l.Histogram) != r.Iterations-1 || l.Min > l.Typical || l.Typical > l.P99 || l.P99 > l.Max {
		t.Errorf("inconsistent figures: %+v %+v", l, l.Distribution)
	}
}

func TestEveryTestWithEveryOption(t *testing.T) {
	variants := map[string]func(*Options){
		"plain":        nil,
		"-b":           func(o *Options) { o.Bidirectional = true },
		"-b -e -q":     func(o *Options) { o.Bidirectional, o.Events, o.QPs = true, true, 3 },
		"-e":           func(o *Options) { o.Events = true },
		"-q -t -Q":     func(o *Options) { o.QPs, o.TxDepth, o.CQMod, o.Size, o.Iterations = 4, 7, 5, 8, 203 },
		"-t -r":        func(o *Options) { o.TxDepth, o.RxDepth, o.Iterations, o.Size = 5, 3, 52, 9 },
		"-l":           func(o *Options) { o.PostList, o.TxDepth = 4, 10 },
		"-l -Q -I":     func(o *Options) { o.PostList, o.CQMod, o.Inline, o.Size = 6, 2, 100, 100 },
		"-I":           func(o *Options) { o.Inline, o.Size, o.Iterations = 100, 70, 300 },
		"-I 0 -m":      func(o *Options) { o.Inline, o.Size, o.MTU = 0, 1001, 256 },
		"-c UC":        func(o *Options) { o.Transport = uverbs.UC },
		"-c UD":        func(o *Options) { o.Transport, o.Size, o.Iterations = uverbs.UD, 64, 100 },
		"-x -u -N":     func(o *Options) { o.GIDIndex, o.Timeout, o.NoPeak, o.Gbits = 0, 0, !o.Test.Latency, true },
		"--pkey_index": func(o *Options) { o.PKeyIndex = 0 },
		"-o -A":        func(o *Options) { o.Reads, o.CompareSwap = 2, o.Test.Verb == Atomic },
	}
	for name, change := range variants {
		ran := 0
		for _, test := range Tests() {
			if o := options(test, change); o.Check() == nil {
				ran++
				t.Run(test.String()+" "+name, func(t *testing.T) { checkPair(t, succeed(t, o)) })
			}
		}
		if ran == 0 {
			t.Errorf("%s suits no test", name)
		}
	}
}

func checkPair(t *testing.T, p *pair) {
	o, client, server := p.client.host.options, p.client.report.Results, p.server.report.Results
	if len(client) != 1 || client[0].Bytes != uint64(o.Size) {
		t.Fatalf("the client's results are %+v", client)
	}
	checkResult(t, o, client[0])
	if o.Test.Latency && o.Test.Verb.fetches() {
		if len(server) != 0 {
			t.Errorf("the server has results: %+v", server)
		}
		return
	}
	checkResult(t, o, server[0])
	if o.Test.Latency {
		return
	}
	if (client[0].Bandwidth.Peak == 0) != o.NoPeak {
		t.Errorf("peak %v with NoPeak %v", client[0].Bandwidth.Peak, o.NoPeak)
	}
	if shared := o.Test.Verb != Send || o.Bidirectional && o.Duration == 0; shared && *client[0].Bandwidth != *server[0].Bandwidth {
		t.Errorf("the client reports %+v, the server %+v", client[0].Bandwidth, server[0].Bandwidth)
	}
}

func TestDuration(t *testing.T) {
	for _, test := range Tests() {
		t.Run(test.String(), func(t *testing.T) {
			o := options(test, func(o *Options) {
				o.Duration, o.Size, o.Bidirectional = 250*time.Millisecond, 8, test == Test{Verb: Send} || test == Test{Verb: Read}
			})
			began := time.Now()
			checkPair(t, succeed(t, o))
			if took := time.Since(began); took < o.Duration {
				t.Errorf("it ended after %v", took)
			}
		})
	}
}

func TestMarginsAreNotMeasured(t *testing.T) {
	m := (&session{Options: Options{Duration: 8 * time.Hour, Margin: 2 * time.Hour}}).newMeter(t.Context())
	m.begin()
	var err error
	for ; err == nil; err = m.attend() {
		m.epoch = m.epoch.Add(-time.Hour)
		m.count += 10
	}
	if messages, seconds := m.measured(); !errors.Is(err, errTimeUp) || m.count != 80 || m.from.count != 20 || messages != 40 || int(seconds/3600+0.5) != 4 {
		t.Errorf("%v after %d messages; measured from %+v to %+v", err, m.count, m.from, m.to)
	}
}

func TestAllSizes(t *testing.T) {
	for _, c := range []struct {
		test           Test
		transport      uverbs.Transport
		both           bool
		client, server int
	}{
		{Test{Verb: Write}, uverbs.RC, false, 23, 1},
		{Test{Verb: Read}, uverbs.RC, true, 23, 23},
		{Test{Write, true}, uverbs.RC, false, 23, 23},
		{Test{Verb: Send}, uverbs.UD, true, 9, 9},
		{Test{Send, true}, uverbs.UD, false, 9, 9},
	} {
		p := succeed(t, options(c.test, func(o *Options) {
			o.AllSizes, o.Iterations, o.Transport, o.Bidirectional, o.MTU = true, 5, c.transport, c.both, 512
		}))
		if len(p.client.report.Results) != c.client || len(p.server.report.Results) != c.server {
			t.Errorf("%v: %d rows at the client and %d at the server", c.test, len(p.client.report.Results), len(p.server.report.Results))
		}
		for i, r := range p.client.report.Results {
			if checkResult(t, p.client.host.options, r); r.Bytes != 2<<i {
				t.Errorf("%v: row %d has %d bytes", c.test, i, r.Bytes)
			}
		}
	}
}

// establish takes a pair up to its first round, for tests that look inside.
func establish(t *testing.T, o Options) (server, client *session) {
	p := newPair(t, o, o)
	server, client = p.server.host.newSession(p.server.conn, Server, Output{}), p.client.host.newSession(p.client.conn, Client, Output{})
	both(t, server, client, (*session).establish)
	return server, client
}

func both(t *testing.T, server, client *session, action func(*session) error) {
	t.Helper()
	served := make(chan error, 1)
	go func() { served <- action(server) }()
	expect.OK(t, action(client))
	expect.OK(t, <-served)
}

func TestTheDataMoves(t *testing.T) {
	for _, verb := range []Verb{Send, Write, Read, Atomic} {
		server, client := establish(t, options(Test{Verb: verb}, func(o *Options) { o.QPs, o.Iterations, o.Size = 2, 1030, 8 }))
		clear(server.memory.Bytes())
		both(t, server, client, func(s *session) error { return s.round(t.Context(), s.Size) })
		for i := range 2 {
			outbox, inbox := client.memory.Bytes()[client.lanes[i].outbox:], server.memory.Bytes()[server.lanes[i].inbox:]
			var added uint64
			for at := 0; at < server.cycle; at += server.cacheLine {
				added += binary.NativeEndian.Uint64(inbox[at:])
				if verb != Atomic && !bytes.Equal(outbox[at:at+8], inbox[at:at+8]) {
					t.Fatalf("%s: the buffers of queue pair %d differ at %d", verb, i, at)
				}
			}
			if verb == Atomic && added != 1030 {
				t.Errorf("queue pair %d added %d", i, added)
			}
		}
	}
}

// TestLoopsAllocateNothing looks at stacks, because the in-process device does allocate.
func TestLoopsAllocateNothing(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	before := loopAllocations()
	for _, test := range Tests() {
		succeed(t, options(test, func(o *Options) { o.Iterations, o.Size, o.Bidirectional = 200, 8, !test.Latency }))
	}
	for stack, count := range loopAllocations() {
		if count > before[stack] {
			t.Errorf("%d allocations in\n%s", count-before[stack], stack)
		}
	}
}

// loopAllocations counts the allocations under the measuring loops and outside the device, by stack.
func loopAllocations() map[string]int64 {
	runtime.GC()
	runtime.GC()
	n, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, n+1000)
	n, _ = runtime.MemProfile(records, true)
	counts := map[string]int64{}
	for _, record := range records[:n] {
		var stack string
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			stack += frame.Function + "\n"
		}
		if strings.Contains(stack, "Round).run") && !strings.Contains(stack, "internal/sim.") && !strings.Contains(stack, "internal/spin.") {
			counts[stack] += record.AllocObjects
		}
	}
	return counts
}

func TestCancellationReachesBothEnds(t *testing.T) {
	for _, test := range Tests() {
		for _, events := range []bool{false, true} {
			o := options(test, func(o *Options) {
				if o.Events, o.patience = events, 2*time.Second; events {
					o.Iterations = 1_000_000
				} else {
					o.Duration = time.Hour
				}
			})
			if o.Check() != nil {
				continue
			}
			t.Run(fmt.Sprint(test, " events ", events), func(t *testing.T) {
				p := newPair(t, o, o)
				p.run(p.server.stop)
				if !errors.Is(p.server.err, context.Canceled) || p.client.err == nil {
					t.Errorf("the server ends with %v, the client with %v", p.server.err, p.client.err)
				}
			})
		}
	}
}

func TestPeerDiesWhileWeSpin(t *testing.T) {
	for _, test := range []Test{{Verb: Send}, {Send, true}, {Write, true}} {
		server, client := establish(t, options(test, func(o *Options) { o.patience = 2 * time.Second }))
		// The server of write_lat speaks first, and the client of the others.
		waiter, dead := server, client
		if test.Verb == Write {
			waiter, dead = client, server
		}
		expect.OK(t, waiter.load(waiter.Size))
		dead.control.conn.Close()
		if _, err := waiter.measure(t.Context(), waiter.Size); !errors.Is(err, errPeerGone) {
			t.Errorf("%v: %v", test, err)
		}
	}
}

func TestLostMessagesAreReported(t *testing.T) {
	for _, events := range []bool{false, true} {
		o := options(Test{Verb: Send}, func(o *Options) { o.Transport, o.Size, o.Events = uverbs.UD, 8, events })
		p := newPair(t, o, o)
		p.fabric.Partition(serverAddr, clientAddr)
		server, client := p.server.host.newSession(p.server.conn, Server, Output{}), p.client.host.newSession(p.client.conn, Client, Output{})
		both(t, server, client, (*session).establish)
		server.patience = 20 * time.Millisecond
		sent := make(chan error)
		go func() { sent <- client.round(t.Context(), 8) }()
		expect.Text(t, server.round(t.Context(), 8), "UD does not resend")
		expect.OK(t, <-sent)
	}
}

func TestEndsThatDisagree(t *testing.T) {
	send, write := Test{Verb: Send}, Test{Verb: Write}
	for _, c := range []struct {
		server, client Options
		want           string
	}{
		{options(write, nil), options(write, func(o *Options) { o.QPs = 2 }), "another number of queue pairs"},
		{options(write, nil), options(write, func(o *Options) { o.GIDIndex = 0 }), "different IP versions"},
		{options(write, nil), options(write, func(o *Options) { o.Size = 1 << 20 }), "remote access"},
		{options(send, func(o *Options) { o.Size = 8 }), options(send, nil), "after 0 messages"},
	} {
		p := newPair(t, c.server, c.client)
		if p.run(nil); p.server.err == nil || p.client.err == nil {
			t.Errorf("the server ends with %v, the client with %v", p.server.err, p.client.err)
		}
		expect.Text(t, errors.Join(p.server.err, p.client.err), c.want)
	}
}

func TestSilentPeer(t *testing.T) {
	o := options(Test{Verb: Send}, func(o *Options) { o.patience = 10 * time.Millisecond })
	p := newPair(t, o, o)
	p.server.run(nil)
	expect.Text(t, p.server.err, "has not answered for 10ms")
}

func TestLoopback(t *testing.T) {
	device := rdmatest.NewFabric(t).NewDevice(serverAddr)
	loop := func(change func(*Options)) (report Report, err error) {
		host, err := Prepare(device, options(Test{Verb: Send}, change))
		if err != nil {
			return report, err
		}
		return host.Loopback(t.Context(), Output{})
	}
	if report, err := loop(nil); err != nil || report.Role != Client || len(report.Results) != 1 {
		t.Errorf("report %+v, %v", report, err)
	}
	for want, change := range map[string]func(*Options){
		"no GID 99; leave -x out, or -x 0": func(o *Options) { o.GIDIndex = 99 },
		"no such partition":                func(o *Options) { o.PKeyIndex = 1 },
		"port":                             func(o *Options) { o.Port = 9 },
		"at most the MTU, 256":             func(o *Options) { o.Transport, o.Size, o.MTU = uverbs.UD, 257, 256 },
		"-I 912":                           func(o *Options) { o.Inline = 912 },
		"lower -s or -q":                   func(o *Options) { o.Size, o.QPs = maxSize, 16384 },
		"lower -q, -t or -r":               func(o *Options) { o.Size, o.QPs, o.Iterations, o.RxDepth = 8, 1000, 16000, 16000 },
	} {
		_, err := loop(change)
		expect.Text(t, err, want)
	}
}

func TestTableAndJSON(t *testing.T) {
	for _, c := range []struct {
		options     Options
		table, json string
	}{
		{
			options(Test{Verb: Write}, func(o *Options) { o.Gbits = true }),
			`RDMA_Write BW Test\n.* GID: 00:00:00:00:00:00:00:00:00:00:255:255:10:00:00:02\n.*BW average\[Gb/sec\].*\n 65536 +24 +[\d.]+ +[\d.]+\s+[\d.]+\n-+\n$`,
			`^{"test":"write_bw","role":"client",.*"bandwidth_unit":"Gb/s".*"gid":"10.0.0.2".*"results":\[{"bytes":65536,"iterations":24,"bandwidth":{"peak":`,
		}, {
			options(Test{Atomic, true}, func(o *Options) { o.Histogram = true }),
			`Atomic FETCH_AND_ADD Latency Test\n.*\n 8 +24(\s+[\d.]+){7} *\n\n +from\[usec\].* 100.00%  #+\n`,
			`"latency":{"average_usec":[^,]+,"min_usec":.*"p99_9_usec":[^,]+,"histogram":\[{"from_usec":`,
		},
	} {
		client := &succeed(t, c.options).client
		text, err := json.Marshal(client.report)
		expect.OK(t, err)
		for pattern, got := range map[string]string{c.table: client.table.String(), c.json: string(text)} {
			if !regexp.MustCompile("(?s)" + pattern).MatchString(got) {
				t.Errorf("no match for %s in\n%s", pattern, got)
			}
		}
	}
}
