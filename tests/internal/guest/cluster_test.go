package guest

import (
	"bufio"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
)

func TestSwitchLearnsAndOutlivesAStoppedHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ethernet := newEthernetSwitch()
		var cables [4]net.Conn
		var received [4]int
		for i := range cables {
			ours, theirs := net.Pipe()
			defer ours.Close()
			cables[i] = ours
			go ethernet.serve(theirs)
		}
		for i, cable := range cables[:3] { // the last host reads nothing
			go func() {
				for in := bufio.NewReader(cable); ; received[i]++ {
					if _, err := readFrame(in); err != nil {
						return
					}
				}
			}()
		}
		send := func(from, to byte, count int) {
			for range count {
				synctest.Wait()
				frame := [lengthSize + ethernetHeader]byte{3: ethernetHeader, 9: to, 15: from}
				if _, err := cables[from].Write(frame[:]); err != nil {
					t.Fatal(err)
				}
			}
			synctest.Wait()
		}
		want := func(what string, counts [4]int) {
			t.Helper()
			if received != counts {
				t.Fatalf("after %s the hosts have %v frames, want %v", what, received, counts)
			}
		}
		send(0, 1, 1)
		want("one for an unknown address", [4]int{0, 1, 1})
		send(1, 0, 1)
		want("the answer", [4]int{1, 1, 1})
		send(3, 0, 1)
		send(0, 3, portQueue+10)
		send(0, 1, 1)
		want("too many for the stopped host", [4]int{2, 2, 1})
	})
}

func TestLinesOfHostsDoNotMix(t *testing.T) {
	var output strings.Builder
	var mu sync.Mutex
	a, b := &linePrefixer{to: &output, mu: &mu, prefix: "a: "}, &linePrefixer{to: &output, mu: &mu, prefix: "b: "}
	fmt.Fprint(a, "one\nt")
	fmt.Fprint(b, "other\n\n")
	fmt.Fprint(a, "wo\nunfinished")
	a.flush()
	b.flush()
	if want := "a: one\nb: other\nb: \na: two\na: unfinished\n"; output.String() != want {
		t.Errorf("got %q, want %q", &output, want)
	}
}
