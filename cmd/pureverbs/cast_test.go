package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
)

func FuzzCastInput(f *testing.F) {
	f.Add([]byte("a:1\r\n# b\n[::1]"))
	f.Add([]byte("[web]\nn[01:03] ansible_host='::1'\n[web:vars]\na=b"))
	f.Add(castHeader{0o644, 5}.bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		if header, err := parseCastHeader(b); err == nil && (header.size < 0 || !bytes.Equal(header.bytes(), b)) {
			t.Errorf("%x reads as %+v", b, header)
		}
		members, _ := new(membersFile).parse(b)
		for _, addr := range members {
			if host, port, err := splitMemberAddr(addr); net.JoinHostPort(host, strconv.Itoa(port)) != addr {
				t.Errorf("%q reads again as %q and %d, %v", addr, host, port, err)
			}
		}
	})
}

func TestCastHeaderBytes(t *testing.T) {
	if got := hex.EncodeToString(castHeader{0o755, 0x102030405}.bytes()); got != "636173740101ed0000000102030405" {
		t.Errorf("the header is %s", got)
	}
	expect.Hex(t, "a directory's header", castHeader{os.ModeDir | 0o755, 1024}.bytes(), "63617374 02 01ed 0000000000000400")
}

func TestCastCommandLine(t *testing.T) {
	dir := t.TempDir()
	members := filepath.Join(dir, "members")
	expect.OK(t, os.WriteFile(members, []byte("10.0.0.1\n10.0.0.2:9\n"), 0o600))
	cast := func(args ...string) outcome {
		return execute(t.Context(), append([]string{"cast", "--members", members}, args...)...)
	}
	cast("--list").want(t, 0, "0     10.0.0.1:7475\n1     10.0.0.2:9\n")
	cast("--list").want(t, 0, `line 2: the 9 in "10.0.0.2:9" is taken for a port; if it counts slots, add --slots`)
	cast("--list", "--slots").want(t, 0, "1     10.0.0.2:7475\n")
	cast("x").want(t, exitUsage, "missing --rank")
	cast("--list", "--pkey", "32769").want(t, exitUsage, "in hexadecimal")
	cast("--list", "--pkey", "0x8000").want(t, exitUsage, "in hexadecimal")
	cast("--list", "--sl", "16").want(t, exitUsage, "from 0 to 15")
	cast("--rank", "0").want(t, exitUsage, "missing PATH")
	cast("--rank", "2", "x").want(t, exitUsage, "ranks 0 to 1")
	cast("--rank", "0", "--algorithm", "ring", "x").want(t, exitUsage, "binomial, chain")
	cast("--rank", "0", "--algorithm", "Tree", filepath.Join(dir, "absent")).want(t, exitFailure, "absent")
	cast("--rank", "0", "--meet", "a", "x").want(t, exitUsage, "does not go with")
	cast("--rank", "1", filepath.Join(dir, "absent", "copy")+"/").want(t, exitFailure, "create ")
	cast("--rank", "1", filepath.Join(dir, "absent", "copy")).want(t, exitFailure, "create ")
	execute(t.Context(), "cast", "--rank", "0", "x").want(t, exitUsage, "missing --members")
	execute(t.Context(), "cast", "x").want(t, exitUsage, "missing --members, and no launcher")
	execute(t.Context(), "cast", "--rank", "0", "--world-size", "2", "x").want(t, exitUsage, "missing --meet")
	execute(t.Context(), "cast", "--rank", "2", "--world-size", "2", "--meet", "a", "x").want(t, exitUsage, "ranks 0 to 1")
	t.Setenv("OMPI_COMM_WORLD_RANK", "2")
	cast("x").want(t, exitFailure, "ranks 0 to 1")
	execute(t.Context(), "cast", "x").want(t, exitFailure, "OMPI_COMM_WORLD_SIZE is not set")
}

// castJobs returns jobs whose paths are each alone in a directory.
func castJobs(t *testing.T, count int) []castJob {
	t.Helper()
	if testbed.Guest() {
		t.Skip("tests/e2e/groups runs the command")
	}
	var jobs []castJob
	for _, config := range testgroup.Configs(testbed.Nodes(t, count), group.Config{}) {
		jobs = append(jobs, castJob{config: config, path: filepath.Join(t.TempDir(), "file"), progress: io.Discard})
	}
	return jobs
}

func wantOnlyFile(t *testing.T, path string, content []byte) {
	t.Helper()
	entries, _ := os.ReadDir(filepath.Dir(path))
	if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, content) || len(entries) != 1 {
		t.Errorf("%s has %d bytes, or the wrong ones, among %v: %v", path, len(got), entries, err)
	}
}

func TestCastReplicates(t *testing.T) {
	for _, size := range []int{0, 1, 2*castPieceSize + 5} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			jobs, ctx, content := castJobs(t, 3), testbed.Context(t), testbed.Pattern(size, 1)
			expect.OK(t, errors.Join(os.WriteFile(jobs[0].path, content, 0o700), os.WriteFile(jobs[1].path, []byte("old"), 0o600)))
			testgroup.Each(t, jobs, func(job castJob) error {
				sum, err := job.run(ctx)
				if want := sha256.Sum256(content); err == nil && !bytes.Equal(sum, want[:]) {
					return fmt.Errorf("the checksum is %x", sum)
				}
				return err
			})
			for rank, mode := range []os.FileMode{0o700, 0o600, 0o700} {
				job := jobs[rank]
				wantOnlyFile(t, job.path, content)
				if info, err := os.Stat(job.path); err != nil || runtime.GOOS != "windows" && info.Mode() != mode {
					t.Errorf("the copy is %v, %v", info, err)
				}
			}
		})
	}
}

func TestCastKeepsTheOldFileUnlessTheNewIsWhole(t *testing.T) {
	header := castHeader{0o600, 3}.bytes()
	for complaint, messages := range map[string][][]byte{
		"stopped before the end": {header, []byte("new")},
		"damaged":                {header, []byte("new"), make([]byte, sha256.Size)},
		"2 bytes in place of 3":  {header, []byte("ne")},
		"same pureverbs":         {[]byte("cast\x03")},
	} {
		t.Run(complaint, func(t *testing.T) {
			jobs, ctx := castJobs(t, 2), testbed.Context(t)
			expect.OK(t, os.WriteFile(jobs[1].path, []byte("old"), 0o600))
			testgroup.Each(t, jobs, func(job castJob) error {
				if job.config.Rank == 0 {
					return castMessages(ctx, job.config, messages)
				}
				if _, err := job.run(ctx); err == nil || !strings.Contains(err.Error(), complaint) {
					return errors.Join(errors.New("not the expected complaint"), err)
				}
				return nil
			})
			wantOnlyFile(t, jobs[1].path, []byte("old"))
		})
	}
}

func castMessages(ctx context.Context, config group.Config, messages [][]byte) error {
	g, err := group.Join(ctx, config)
	if err != nil {
		return err
	}
	multicast, err := g.NewMulticast(ctx, group.MulticastConfig{MaxMessage: castPieceSize})
	for i := 0; i < len(messages) && err == nil; i++ {
		err = multicast.Send(ctx, messages[i])
	}
	return errors.Join(err, g.Close())
}
