package hangup

import (
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A watcher is an epoll instance, on which one goroutine parks. It lasts while it has connections.
type watcher struct {
	epoll *os.File
	fd    int
	reads map[int32]func() // nil for one that has run
}

var shared struct {
	sync.Mutex
	*watcher
	lastKey int32
}

// whenReadable runs read in a goroutine of its own once that would not wait, or at once if conn cannot be watched.
func whenReadable(conn net.Conn, read func()) (stop func()) {
	shared.Lock()
	defer shared.Unlock()
	if shared.watcher == nil {
		shared.watcher = newWatcher()
	}
	w := shared.watcher
	if w == nil {
		go read()
		return func() {}
	}
	shared.lastKey++
	key := shared.lastKey
	w.reads[key] = read
	if !w.add(conn, key) {
		w.start(key)
	}
	return func() {
		shared.Lock()
		defer shared.Unlock()
		delete(w.reads, key) // closing conn takes it out of the instance
		if len(w.reads) == 0 && shared.watcher == w {
			shared.watcher = nil
			_ = w.epoll.Close() // it has nothing to lose
		}
	}
}

func newWatcher() *watcher {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil
	}
	_ = unix.SetNonblock(fd, true) // which cannot fail on a descriptor that is open
	w := &watcher{epoll: os.NewFile(uintptr(fd), "epoll"), fd: fd, reads: map[int32]func(){}}
	raw, _ := w.epoll.SyscallConn() // which fails only on a nil file
	go func() { _ = raw.Read(w.takeEvents) }()
	return w
}

func (w *watcher) add(conn net.Conn, key int32) (added bool) {
	socket, isSocket := conn.(syscall.Conn)
	if !isSocket {
		return false
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) { // added stays false if that fails
		added = unix.EpollCtl(w.fd, unix.EPOLL_CTL_ADD, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT, Fd: key}) == nil
	})
	return added
}

// start expects the lock to be held.
func (w *watcher) start(key int32) {
	if read := w.reads[key]; read != nil {
		w.reads[key] = nil
		go read()
	}
}

// takeEvents never reports that it is done, so it runs whenever there are events, until the instance is closed.
// It takes no lock, because Close waits for it under one.
func (w *watcher) takeEvents(fd uintptr) (done bool) {
	for {
		events := make([]unix.EpollEvent, 64)
		n, err := unix.EpollWait(int(fd), events, 0)
		if err == unix.EINTR {
			continue
		}
		if n <= 0 {
			return false
		}
		go func() {
			shared.Lock()
			defer shared.Unlock()
			for _, event := range events[:n] {
				w.start(event.Fd)
			}
		}()
	}
}
