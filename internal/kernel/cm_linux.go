package kernel

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
)

// cmFile is a channel to the running kernel's connection manager.
//
// The kernel takes commands only from threads that share one credential object
// with the opener, and after setuid every thread has its own. So at the first
// refusal a thread is set aside. It opens the node anew, moves all identifiers
// over, and from then on runs every command.
type cmFile struct {
	// mu is held for reading across each command, and for writing to change what follows.
	mu sync.RWMutex
	// nodes ends with the descriptor in use. The earlier ones stay open, because a
	// request that was unread when its listener moved still belongs to one of them.
	nodes  []*cmNode
	jobs   chan func() // for the thread that was set aside, if any
	closed bool

	idsMu sync.Mutex
	// ids counts, because a number can be given out again before its destroyer gets here.
	ids map[uint32]int
}

func (host) OpenCM() (CMFile, error) {
	node, err := openCMNode()
	if err != nil {
		return nil, err
	}
	return &cmFile{nodes: []*cmNode{node}, ids: map[uint32]int{}}, nil
}

func (f *cmFile) Do(command uint32, in, target []byte) error {
	// A privilege drop is a few calls in a row, and each replaces the credentials.
	const maxReopenings = 8
	for range maxReopenings {
		node, err := f.try(command, in, target)
		if !errors.Is(err, errStranger) {
			return err
		}
		if err := f.replace(node); err != nil {
			return fmt.Errorf("the process changed its credentials, so the connection manager must be opened again: %w", err)
		}
	}
	return errStranger
}

func (f *cmFile) current() *cmNode { return f.nodes[len(f.nodes)-1] }

func (f *cmFile) try(command uint32, in, target []byte) (node *cmNode, err error) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	node = f.current()
	f.onThread(func() {
		if err = node.do(command, in, target); err == nil {
			f.track(command, in, target)
		}
	})
	return node, err
}

// onThread runs job on the thread that was set aside, or here if there is none.
func (f *cmFile) onThread(job func()) {
	if f.jobs == nil {
		job()
		return
	}
	done := make(chan struct{})
	f.jobs <- func() { job(); close(done) }
	<-done
}

// track keeps the list of identifiers, after a command that succeeded.
func (f *cmFile) track(command uint32, in, target []byte) {
	switch command {
	case abi.UCMCmdCreateID:
		var resp abi.UCMCreateIDResp
		copy(Bytes(&resp), target)
		f.count(resp.ID, 1)
	case abi.UCMCmdDestroyID:
		var request abi.UCMDestroyID
		copy(Bytes(&request), in)
		f.count(request.ID, -1)
	case abi.UCMCmdGetEvent:
		var event abi.UCMEventResp
		copy(Bytes(&event), target)
		if event.Event == abi.CMEventConnectRequest {
			f.count(event.ID, 1)
			f.gather(event.ID)
		}
	}
}

func (f *cmFile) count(id uint32, change int) {
	f.idsMu.Lock()
	defer f.idsMu.Unlock()
	f.ids[id] += change
	if f.ids[id] == 0 {
		delete(f.ids, id)
	}
}

// gather moves an identifier to the current descriptor from whichever has it. One
// whose device is gone cannot move, and is destroyed by Close.
func (f *cmFile) gather(id uint32) {
	for _, old := range f.nodes[:len(f.nodes)-1] {
		if f.current().adopt(id, old) == nil {
			return
		}
	}
}

// replace opens a successor to stale, unless another goroutine has done so.
func (f *cmFile) replace(stale *cmNode) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return fs.ErrClosed
	}
	if f.current() != stale {
		return nil
	}
	if f.jobs == nil {
		f.jobs = make(chan func())
		go serveOnOneThread(f.jobs)
	}
	f.onThread(func() {
		var node *cmNode
		if node, err = openCMNode(); err != nil {
			return
		}
		f.nodes = append(f.nodes, node)
		for id := range f.ids {
			f.gather(id)
		}
		err = stale.file.SetReadDeadline(time.Unix(1, 0)) // sends Next to the successor
	})
	return err
}

func serveOnOneThread(jobs <-chan func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for job := range jobs {
		job()
	}
}

// Next fetches with a write, but the descriptor signals an event as readable.
func (f *cmFile) Next(event *abi.UCMEventResp) error {
	for {
		f.mu.RLock()
		node := f.current()
		f.mu.RUnlock()
		var err error
		waitErr := node.raw.Read(func(uintptr) bool {
			err = f.Do(abi.UCMCmdGetEvent, Bytes(new(abi.UCMGetEvent)), Bytes(event))
			return !errors.Is(err, unix.EAGAIN)
		})
		if waitErr == nil {
			return err
		}
		if !errors.Is(waitErr, os.ErrDeadlineExceeded) {
			return waitErr
		}
	}
}

func (f *cmFile) Close() error {
	f.mu.Lock()
	if f.jobs != nil {
		close(f.jobs)
	}
	f.jobs, f.closed = nil, true
	nodes := f.nodes
	f.mu.Unlock() // closing waits for Next, which may be waiting for the lock

	var errs []error
	// Newest first: its unread events may refer to identifiers of the older ones.
	for _, node := range slices.Backward(nodes) {
		errs = append(errs, node.file.Close())
	}
	return errors.Join(errs...)
}
