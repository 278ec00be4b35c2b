// Command peer is one member of a conversation that uses every wire protocol
// of the library and checks every byte. It may use only the released API, as it
// is built against both the released library and today's.
//
//	peer pair  RANK HOST:PORT HOST:PORT
//	peer group RANK HOST:PORT HOST:PORT HOST:PORT...
//
// The addresses are those of the ranks, on interfaces with RDMA. In a pair,
// rank 0 listens and rank 1 dials. The first failure ends the program.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

// patient keeps a stalled emulator from looking like a dead peer.
var patient = uverbs.ConnectConfig{AckTimeout: 2 * time.Second}

const everyAccess = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic

func main() {
	log.SetFlags(log.Lshortfile | log.Lmsgprefix)
	if len(os.Args) < 5 || os.Args[1] != "pair" && os.Args[1] != "group" {
		log.Fatal("usage: peer pair|group RANK HOST:PORT HOST:PORT...")
	}
	rank, addrs := must(strconv.Atoi(os.Args[2])), os.Args[3:]
	if os.Args[1] == "pair" {
		runPair(rank, addrs)
	} else {
		runGroup(rank, addrs)
	}
}

const scenarioLimit = time.Minute

// scenario runs one part of the conversation, and reports it.
func scenario(name string, run func(context.Context)) {
	log.SetPrefix("FAIL " + name + ": ")
	// Not every call takes a context.
	watchdog := time.AfterFunc(scenarioLimit, func() { log.Fatal("hung for ", scenarioLimit) })
	defer watchdog.Stop()
	start := time.Now()
	run(context.Background())
	fmt.Printf("ok %s (%.1f s)\n", name, time.Since(start).Seconds())
}

// fail reports the line that called its caller, and exits.
func fail(format string, args ...any) {
	_ = log.Output(3, fmt.Sprintf(format, args...))
	os.Exit(1)
}

func check(err error) {
	if err != nil {
		fail("%v", err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		fail("%v", err)
	}
	return value
}

func equal[T comparable](what string, got, want T) {
	if got != want {
		fail("%s is %v, want %v", what, got, want)
	}
}

func wantError(err, target error) {
	if !errors.Is(err, target) {
		fail("got the error %v, want %v", err, target)
	}
}

// pattern returns bytes that differ with the rank that made them and with their number.
func pattern(size, rank, number int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(rank), byte(number), byte(number >> 8)}).Read(b) // never fails
	return b
}

func wantPattern(got []byte, size, rank, number int) {
	if !bytes.Equal(got, pattern(size, rank, number)) {
		fail("%d bytes are not the %d of rank %d's pattern %d", len(got), size, rank, number)
	}
}

// sizeOf spreads the sizes of numbered messages from 0 to maxMessage, across those at which paths change.
func sizeOf(number int) int {
	sizes := []int{1, 0, 63, 89, 4096, 4097, 20_000, maxMessage}
	return sizes[number%len(sizes)]
}

// together runs two functions at once, as a send may wait for the peer's receive.
func together(first, second func()) {
	var running sync.WaitGroup
	running.Go(first)
	second()
	running.Wait()
}
