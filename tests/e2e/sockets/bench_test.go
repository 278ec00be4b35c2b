//go:build kernel

package sockets

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

// A load is what rstream does: the client sends count transfers and the server as many back, iterations times.
type load struct{ size, count, iterations int }

func (l load) transfers() float64 { return float64(2 * l.count * l.iterations) }

func (l load) play(conn net.Conn, isClient bool) (elapsed time.Duration, allocations uint64, err error) {
	buffer := make([]byte, l.size)
	var reader io.Reader = conn // a conversion in the loop would allocate its cache at a random time
	iterate := func(iterations, count int) {
		for turn := range 2 * iterations {
			for i := 0; i < count && err == nil; i++ {
				if isClient == (turn%2 == 0) {
					_, err = conn.Write(buffer)
				} else {
					_, err = io.ReadFull(reader, buffer)
				}
			}
		}
	}
	iterate(min(l.iterations, 20), min(l.count, 8)) // a stream registers its buffers as it needs them, and rsockets on connecting
	began := time.Now()
	iterate(l.iterations, l.count)
	elapsed = time.Since(began)

	// Only after the full load have the queues, above all that of arrived chunks, grown to their size.
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	iterate(l.iterations, l.count)
	runtime.ReadMemStats(&after)
	return elapsed, after.Mallocs - before.Mallocs, err
}

const serverVariable = "PUREVERBS_STREAM_SERVER"

// BenchmarkServer is the other process of BenchmarkStreams.
func BenchmarkServer(b *testing.B) {
	var network, addr string
	var l load
	if _, err := fmt.Sscan(os.Getenv(serverVariable), &network, &addr, &l.size, &l.count, &l.iterations); err != nil {
		b.Skip("BenchmarkStreams starts this")
	}
	listener, err := new(socket.ListenConfig).Listen(b.Context(), network, addr)
	expect.OK(b, err)
	defer listener.Close()
	fmt.Fprintln(os.Stderr, listener.Addr())
	conn, err := listener.Accept()
	expect.OK(b, err)
	_, _, err = l.play(conn, false)
	_, endErr := io.Copy(io.Discard, conn) // so that closing takes none of the client's time
	expect.OK(b, errors.Join(err, endErr, conn.Close()))
}

// runOurs returns the microseconds and the client's allocations for each transfer.
func runOurs(b *testing.B, node *testbed.Node, network string, l load) (micros, allocations float64) {
	server := exec.CommandContext(b.Context(), os.Args[0], "-test.run=^$", "-test.bench=^BenchmarkServer$", "-test.benchtime=1x")
	server.Env = append(server.Environ(), fmt.Sprintln(serverVariable+"="+network, anyPort(node), l.size, l.count, l.iterations))
	output, err := server.StderrPipe()
	expect.OK(b, errors.Join(err, server.Start()))
	addr, err := bufio.NewReader(output).ReadString('\n')
	expect.OK(b, err)
	conn, err := new(socket.Dialer).Dial(network, addr)
	expect.OK(b, err)
	elapsed, count, err := l.play(conn, true)
	expect.OK(b, errors.Join(err, conn.Close(), server.Wait()))
	return elapsed.Seconds() * 1e6 / l.transfers(), float64(count) / l.transfers()
}

var nextPort = 7600

// runRstream returns the microseconds for each transfer.
func runRstream(b *testing.B, node *testbed.Node, mode string, l load) float64 {
	nextPort++
	options := fmt.Sprintf("%s -p %d -S %d -C %d -I %d", mode, nextPort, l.size, l.count, l.iterations)
	server := exec.CommandContext(b.Context(), "rstream", strings.Fields(options+" -b "+node.Addr.String())...)
	server.Stderr = os.Stderr
	expect.OK(b, server.Start())
	testbed.Await(b, "rstream to listen", func() bool {
		if strings.Contains(mode, "-T s") {
			sockets, _ := os.ReadFile("/proc/net/tcp") // the wait reports its absence
			return bytes.Contains(sockets, fmt.Appendf(nil, ":%04X 00000000:0000 0A", nextPort))
		}
		return regexp.MustCompile(fmt.Sprintf(`LISTEN.*:%d\b`, nextPort)).MatchString(run(b, "rdma resource show cm_id"))
	})
	output, err := exec.CommandContext(b.Context(), "rstream", strings.Fields(options+" -s "+node.Addr.String())...).CombinedOutput()
	if err != nil {
		_ = server.Process.Kill() // it may have ended
	}
	if err := errors.Join(err, server.Wait()); err != nil {
		b.Errorf("rstream %s: %v\n%s", options, err, output)
		return math.Inf(1)
	}
	words := bytes.Fields(output)
	micros, err := strconv.ParseFloat(string(words[len(words)-1]), 64)
	expect.OK(b, err)
	return micros
}

// runRstreamWithoutSpinning spares rsockets the 10 µs for which it polls, which on one CPU keep its peer from running.
func runRstreamWithoutSpinning(b *testing.B, node *testbed.Node, l load) float64 {
	const setting = "/etc/rdma/rsocket/polling_time"
	expect.OK(b, errors.Join(os.MkdirAll(filepath.Dir(setting), 0o755), os.WriteFile(setting, []byte("0\n"), 0o644)))
	defer func() { expect.OK(b, os.Remove(setting)) }()
	return runRstream(b, node, "-T b", l)
}

// BenchmarkStreams reports the median microseconds for each transfer, between two processes
// on one device. rsockets counts with the better of its ways to wait. docs/performance.md has the method.
func BenchmarkStreams(b *testing.B) {
	if !testbed.Guest() || runtime.NumCPU() > 1 {
		// With more CPUs rsockets would do better by busy polling, which on one takes a time slice for each transfer.
		b.Skip("it needs a guest with --count-instructions")
	}
	for _, l := range []load{{size: 64, count: 1, iterations: 200}, {size: 64 << 10, count: 32, iterations: 1}} {
		b.Run(fmt.Sprint(l.size, "B"), func(b *testing.B) {
			node, samples := testbed.One(b), map[string][]float64{}
			add := func(unit string, value float64) { samples[unit] = append(samples[unit], value) }
			for b.Loop() {
				micros, allocations := runOurs(b, node, "rdma", l)
				add("stream-µs", micros)
				add("stream-allocs", allocations)
				add("rsockets-blocking-µs", runRstream(b, node, "-T b", l))
				add("rsockets-no-spin-µs", runRstreamWithoutSpinning(b, node, l))
				add("tcp-c-µs", runRstream(b, node, "-T s -T b", l))
				micros, _ = runOurs(b, node, "tcp", l)
				add("tcp-go-µs", micros)
			}
			medians := map[string]float64{}
			for unit, values := range samples {
				slices.Sort(values)
				medians[unit] = values[len(values)/2]
				b.ReportMetric(medians[unit], unit)
			}
			best := min(medians["rsockets-blocking-µs"], medians["rsockets-no-spin-µs"])
			b.ReportMetric(medians["stream-µs"]/best, "stream/rsockets")
			b.ReportMetric(0, "ns/op")
		})
	}
}
