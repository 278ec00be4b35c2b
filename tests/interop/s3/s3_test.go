//go:build kernel && mlx5

package s3

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/tests/internal/process"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// object is what s3rdma_peer puts, and expects to get.
var object = func() []byte {
	b := make([]byte, 1_500_001)
	for i := range b {
		b[i] = byte(i % 251)
	}
	return b
}()

var portInOutput = regexp.MustCompile(`(?:port |listening on 127\.0\.0\.1:)(\d+)\n`)

func startServer(t *testing.T, line string) (port string) {
	server := process.Start(t, line)
	server.Await("it listened", func() bool { return portInOutput.MatchString(server.Output()) })
	return portInOutput.FindStringSubmatch(server.Output())[1]
}

func wantObject(t *testing.T, path string) {
	got, err := os.ReadFile(path)
	if err != nil || !bytes.Equal(got, object) {
		t.Errorf("%s has %d bytes that are not the object's (%v)", path, len(got), err)
	}
}

func TestCClient(t *testing.T) {
	dir := t.TempDir()
	port := startServer(t, "s3rdma serve 127.0.0.1:0 "+dir)
	for _, verb := range []string{"put", "get"} {
		process.Start(t, fmt.Sprintf("s3rdma_peer %s %s /bucket/key %d", verb, port, len(object))).Wait(0)
	}
	wantObject(t, filepath.Join(dir, "bucket", "key"))
}

func TestCServer(t *testing.T) {
	url, dir := "http://127.0.0.1:"+startServer(t, "s3rdma_peer serve")+"/bucket/key", t.TempDir()
	from, to := filepath.Join(dir, "from"), filepath.Join(dir, "to")
	expect.OK(t, os.WriteFile(from, object, 0o600))
	process.Start(t, "s3rdma put "+url+" "+from).Wait(0, "1500001 of them by RDMA")
	process.Start(t, "s3rdma get "+url+" "+to).Wait(0, "1500001 of them by RDMA")
	wantObject(t, to)
}

var noDC = flag.Bool("no-dc", false, "the guest was started with --no-dc")

// The tests of DC skip a device without it, so this one holds the model to its options.
func TestDCIsFound(t *testing.T) {
	server, err := s3rdma.NewServer(s3rdma.Config{})
	expect.OK(t, err)
	if *noDC {
		expect.Error(t, server.Fallback(), uverbs.ErrUnsupported, "lacks the DC transport")
	} else {
		expect.OK(t, server.Fallback())
	}
	expect.OK(t, server.Close())
}
