package hangup_test

import (
	"fmt"
	"log"
	"net"
	"runtime"
	"testing"

	"github.com/pureverbs/pureverbs/internal/hangup"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestOnlyTheConnectionThatIsClosedIsReported(t *testing.T) {
	const count = 200
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	defer listener.Close()
	before, ended := runtime.NumGoroutine(), make(chan int, count)
	var peers []*net.TCPConn
	for i := range count {
		peer, err := net.Dial("tcp", listener.Addr().String())
		expect.OK(t, err)
		defer peer.Close()
		conn, err := listener.Accept()
		expect.OK(t, err)
		defer conn.Close()
		defer hangup.Watch(conn, func() { ended <- i })()
		peers = append(peers, peer.(*net.TCPConn))
	}
	if added := runtime.NumGoroutine() - before; added > count/10 && runtime.GOOS == "linux" {
		t.Errorf("%d connections take %d goroutines", count, added)
	}
	expect.OK(t, peers[0].SetLinger(0)) // so that it resets
	expect.OK(t, peers[0].Close())
	for i := 1; i < count; i++ {
		expect.OK(t, peers[i].Close())
		if got := <-ended; got != i {
			t.Fatalf("connection %d was reported in place of %d", got, i)
		}
	}
}

func ExampleWatch() {
	conn, peer := net.Pipe()
	ended := make(chan struct{})
	stop := hangup.Watch(conn, func() { close(ended) })
	defer stop()
	if err := peer.Close(); err != nil {
		log.Print(err)
	}
	<-ended
	fmt.Println("the peer has closed")
	// Output: the peer has closed
}
