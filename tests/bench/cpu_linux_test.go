package bench

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

// cpuTime returns what the process has used so far.
func cpuTime(t testing.TB) time.Duration {
	var usage syscall.Rusage
	expect.OK(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// connect returns both ends of a stream, which close with the test.
func connect(t testing.TB, dialer *socket.Dialer, network string, listener net.Listener) (client, server net.Conn) {
	client, err := dialer.DialContext(t.Context(), network, listener.Addr().String())
	expect.OK(t, err)
	t.Cleanup(func() { client.Close() })
	server, err = listener.Accept()
	expect.OK(t, err)
	t.Cleanup(func() { server.Close() })
	return client, server
}

// An echoService is a server with a goroutine for each stream, and the clients' ends. The clients never spin.
type echoService struct{ clients []net.Conn }

const requestSize = 64

func newEchoService(t testing.TB, network string, spin time.Duration, streams int) echoService {
	near, far := testbed.Pair(t)
	addr := anyPort(far)
	if network == "tcp" {
		addr = "127.0.0.1:0"
	}
	listener, err := (&socket.ListenConfig{Device: far.Device, Spin: spin}).Listen(t.Context(), network, addr)
	expect.OK(t, err)
	var (
		service echoService
		serving sync.WaitGroup
	)
	t.Cleanup(func() {
		listener.Close()
		serving.Wait()
	})
	for range streams {
		client, server := connect(t, &socket.Dialer{Device: near.Device, Spin: -1}, network, listener)
		service.clients = append(service.clients, client)
		serving.Go(func() {
			for request := make([]byte, requestSize); ; {
				n, err := server.Read(request)
				if err == nil {
					_, err = server.Write(request[:n])
				}
				if err != nil {
					server.Close() // which its client reports, unless that has left
					return
				}
			}
		})
	}
	return service
}

// ask has each client make so many requests, each after a pause, and returns the process's CPU time for one.
func (s echoService) ask(t testing.TB, requests int, pause time.Duration) time.Duration {
	var asking sync.WaitGroup
	errs, before := make([]error, len(s.clients)), cpuTime(t)
	for i, client := range s.clients {
		asking.Go(func() {
			request, reply := testbed.Pattern(requestSize, uint64(i)), make([]byte, requestSize)
			time.Sleep(pause * time.Duration(i) / time.Duration(len(s.clients))) // so that they do not come in bursts
			for n := 0; n < requests && errs[i] == nil; n++ {
				time.Sleep(pause)
				request[0]++
				errs[i] = roundTrip(client, request, reply)
			}
		})
	}
	asking.Wait()
	used := cpuTime(t) - before
	expect.OK(t, errors.Join(errs...))
	return used / time.Duration(requests*len(s.clients))
}

func roundTrip(conn io.ReadWriter, request, reply []byte) error {
	if _, err := conn.Write(request); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, reply); err != nil {
		return err
	}
	if !bytes.Equal(reply, request) {
		return fmt.Errorf("the echo of %x is %x", request, reply)
	}
	return nil
}

// BenchmarkEcho reports the CPU time for a request to an echo server with 64 streams, with its default
// spinning, with none, and over loopback TCP. The time is the whole process's, so it includes the clients.
func BenchmarkEcho(b *testing.B) {
	const streams, requests = 64, 50
	for _, pause := range []time.Duration{0, 10 * time.Millisecond} {
		b.Run(fmt.Sprint("pause=", pause), func(b *testing.B) {
			services := []echoService{
				newEchoService(b, "rdma", 0, streams), newEchoService(b, "rdma", -1, streams), newEchoService(b, "tcp", 0, streams),
			}
			for _, s := range services {
				s.ask(b, requests, 0) // to warm up
			}
			var micros [3][]float64
			for b.Loop() {
				for i, s := range services {
					micros[i] = append(micros[i], s.ask(b, requests, pause).Seconds()*1e6)
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(micros[0]), "spin-µs")
			b.ReportMetric(median(micros[1]), "no-spin-µs")
			b.ReportMetric(median(micros[2]), "tcp-µs")
			b.ReportMetric(median(micros[0])/median(micros[1]), "spin/no-spin")
		})
	}
}

func TestEchoServiceAnswers(t *testing.T) { newEchoService(t, "rdma", 0, 2).ask(t, 3, 0) }

// BenchmarkIdle reports what a process with both ends of 4,000 idle streams on in-process devices
// uses: its share of a core, and its goroutines. Nobody reads or writes, so all of those are the library's.
func BenchmarkIdle(b *testing.B) {
	const streams = 4000
	b.Run(fmt.Sprint("streams=", streams), func(b *testing.B) { measureIdle(b, streams) })
}

func measureIdle(b *testing.B, streams int) {
	const (
		// The default would take gigabytes, and the size makes no difference to an idle stream.
		bufferSize = 16 * kib
		span       = 3 * time.Second // two periods of keep-alive
	)
	nodes, before := testbed.InProcess(b, 2), runtime.NumGoroutine()
	listener, err := (&socket.ListenConfig{Device: nodes[1].Device, BufferSize: bufferSize}).Listen(b.Context(), "rdma", anyPort(nodes[1]))
	expect.OK(b, err)
	b.Cleanup(func() { listener.Close() })
	for range streams {
		connect(b, &socket.Dialer{Device: nodes[0].Device, BufferSize: bufferSize}, "rdma", listener)
	}
	runtime.GC()
	var shares []float64
	for b.Loop() {
		used, start := cpuTime(b), time.Now()
		time.Sleep(span)
		shares = append(shares, 100*float64(cpuTime(b)-used)/float64(time.Since(start)))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(shares), "%core")
	b.ReportMetric(float64(runtime.NumGoroutine()-before), "goroutines")
}
