//go:build kernel

package examples

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestHello(t *testing.T) {
	const outcome = `server: left with counter 42 and text "HELLO, world"`
	launch(t, "hello").exits(0, "using the RDMA device", outcome)

	server := launch(t, "hello", "serve", freeAddr(t))
	launch(t, "hello", "call", server.listens().String()).exits(0, `read "hello, world"`, "added 41 to 0", "swapped 41", `"HELLO, world"`)
	server.exits(0, `received "hello"`, "with immediate 7", "with immediate 12", outcome)
}

func TestKV(t *testing.T) {
	serverDevice, clientDevice := ends(t, "PUREVERBS_TEST_DEVICES")
	server := launch(t, "kv", "-device", serverDevice, "serve", freeAddr(t))
	addr := server.listens().String()
	launch(t, "kv", "put", addr, "color", "deep blue").exits(0)
	launch(t, "kv", "-device", clientDevice, "get", addr, "color").exits(0, `"deep blue"`)
	launch(t, "kv", "delete", addr, "color").exits(0)
	launch(t, "kv", "get", addr, "color").exits(1, "no such key")
	server.interrupt()
}

// withMemlock runs a command under a limit on locked memory, and without root's right to pass it.
func withMemlock(limit int, words ...string) []string {
	return slices.Concat([]string{"prlimit", fmt.Sprint("--memlock=", limit), "setpriv", "--bounding-set=-ipc_lock"}, words)
}

func TestFileCopyWithinMemlock(t *testing.T) {
	const limit = 8 << 20
	source, dir := filepath.Join(t.TempDir(), "large file"), t.TempDir()
	data := testbed.Pattern(limit+12345, 1)
	expect.OK(t, os.WriteFile(source, data, 0o600))
	receiver := launch(t, withMemlock(limit, "filecopy", "receive", freeAddr(t), dir)...)
	send := []string{"filecopy", "send", source, receiver.listens().String()}

	launch(t, withMemlock(limit, send...)...).exits(0, fmt.Sprintf("%x", sha256.Sum256(data)))
	if got, err := os.ReadFile(filepath.Join(dir, "large file")); err != nil || !bytes.Equal(got, data) {
		t.Errorf("the copy differs: %d bytes of %d, %v", len(got), len(data), err)
	}
	// This shows that the limit binds, and that a sender's failure leaves nothing.
	expect.OK(t, os.Remove(filepath.Join(dir, "large file")))
	launch(t, withMemlock(limit/8, send...)...).exits(1, "memlock")
	receiver.prints(`stored "large file"`, `failed "large file"`)
	receiver.interrupt()
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("the directory holds %v, %v", left, err)
	}
}

func TestRdmappAgainstC(t *testing.T) {
	ours, theirs := ends(t, "PUREVERBS_TEST_DEVICES")
	t.Run("server", func(t *testing.T) {
		server := launch(t, "rdmapp", "-device", ours, "0")
		port := fmt.Sprint(server.listens().Port())
		for range 2 {
			launch(t, "rdmapp_peer", theirs, port).exits(0, "ok")
			server.prints(`received "world"`, `wrote "world"`, "counter at 4422")
		}
		server.interrupt()
	})
	t.Run("client", func(t *testing.T) {
		server := launch(t, "rdmapp_peer", theirs)
		client := launch(t, "rdmapp", "-device", ours, "127.0.0.1", fmt.Sprint(server.listens().Port()))
		client.exits(0, `received "hello"`, `read "hello"`, "added 1 to 42", "swapped 43")
		server.exits(0, "ok")
	})
}
