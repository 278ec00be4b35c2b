package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

type trigger func()

func (f trigger) Write(p []byte) (int, error) { f(); return len(p), nil }

// vacantAddress returns one at which nothing listens any more.
func vacantAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	expect.OK(t, listener.Close())
	return listener.Addr().String()
}

func TestClientWaitsForItsServer(t *testing.T) {
	var listener net.Listener
	client := Client{Address: vacantAddress(t), Wait: time.Hour}
	client.Notices = trigger(func() {
		var err error
		listener, err = net.Listen("tcp", client.Address)
		expect.OK(t, err)
	})
	conn, err := client.Dial(t.Context())
	expect.OK(t, err)
	defer conn.Close()
	accepted, err := Accept(t.Context(), listener)
	expect.OK(t, err)
	expect.OK(t, accepted.Close())
	_, err = conn.Read(make([]byte, 1))
	expect.Error(t, err, io.EOF)
}

func TestClientStopsWaiting(t *testing.T) {
	client := Client{Address: vacantAddress(t), Wait: 200 * time.Millisecond}
	began := time.Now()
	_, err := client.Dial(t.Context())
	expect.Text(t, err, "refused")
	if time.Since(began) < client.Wait {
		t.Errorf("it gave up after %v", time.Since(began))
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	client.Wait, client.Notices = time.Hour, trigger(cancel)
	_, err = client.Dial(ctx)
	expect.Error(t, err, context.Canceled)

	err = client.Retry(t.Context(), func() error { return io.EOF }, func(error) bool { return false })
	expect.Error(t, err, io.EOF)
}

func ExampleClient_Retry() {
	errAbsent := errors.New("nobody listens")
	answers := []error{errAbsent, errAbsent, nil}
	client := Client{Address: "node0:7174", Wait: time.Minute, Notices: os.Stdout}
	fmt.Println(client.Retry(context.Background(), func() (err error) {
		err, answers = answers[0], answers[1:]
		return err
	}, func(err error) bool { return errors.Is(err, errAbsent) }))
	// Output:
	// waiting up to 1m0s for a server at "node0:7174"
	// <nil>
}
