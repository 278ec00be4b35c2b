package soak

import (
	"bufio"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

const readyLine = "listening"

// A victim is a server that gets killed. On real devices it is a process of its own.
type victim struct {
	t *testing.T
	*site
	trouble trouble
	lives   atomic.Int32
	end     func() // nil while it is dead
}

// port is new in each life, since the kernel may still be cleaning up after the last.
func (v *victim) port() int { return steadyPort + services*(1+int(v.lives.Load())%1000) }

func (v *victim) start() {
	v.lives.Add(1)
	if testbed.Real() {
		v.startProcess()
	} else {
		node := v.servers.Through(v.t, v.servers.System)
		s := startServer(v.t, host{node, v.servers.management}, v.port())
		v.end = func() {
			node.Device.Close()
			s.stop()
		}
	}
	v.keepStep("the peers are up")
	v.trouble.end()
}

func (v *victim) startProcess() {
	cmd := testbed.Child(v.t, v.servers.Name+" "+v.servers.managementAt(v.port()))
	cmd.Stderr = os.Stderr
	output, err := cmd.StdoutPipe()
	expect.OK(v.t, err)
	_, err = cmd.StdinPipe()
	expect.OK(v.t, err)
	expect.OK(v.t, cmd.Start())
	v.end = func() {
		_ = cmd.Process.Kill() // Wait tells if it was dead already
		if err := cmd.Wait(); cmd.ProcessState.Exited() {
			v.t.Errorf("the peer died by itself: %v", err)
		}
	}
	var said string
	for lines := bufio.NewScanner(output); lines.Scan(); said += lines.Text() + "\n" {
		if lines.Text() == readyLine {
			return
		}
	}
	v.t.Fatalf("the peer did not start:\n%s", said)
}

func (v *victim) kill() {
	v.trouble.begin()
	v.keepStep("the peers are about to die")
	v.stop()
}

func (v *victim) stop() {
	if v.end != nil {
		v.end()
		v.end = nil
	}
}

// serveUntilKilled is the victim's process. role has its device, and its management address with its first port.
func serveUntilKilled(t *testing.T, role string) {
	device, text, _ := strings.Cut(role, " ")
	management, err := netip.ParseAddrPort(text)
	expect.OK(t, err)
	startServer(t, host{testbed.Open(t, kernel.Host(), device), management.Addr()}, int(management.Port()))
	fmt.Println(readyLine)
	_, _ = io.Copy(io.Discard, os.Stdin) // ends if the parent dies first
}
