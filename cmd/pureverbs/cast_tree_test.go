//go:build unix

package main

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
)

// describeTree returns the mode and the content of everything under dir.
func describeTree(t *testing.T, dir string) map[string]string {
	t.Helper()
	entries := map[string]string{}
	expect.OK(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			b, _ := os.ReadFile(path)
			content = fmt.Sprintf("%x", sha256.Sum256(b))
		}
		entries[strings.TrimPrefix(path, dir)] = fmt.Sprint(info.Mode(), " ", content)
		return nil
	}))
	return entries
}

func wantTree(t *testing.T, dir string, want map[string]string) {
	t.Helper()
	if got := describeTree(t, dir); !maps.Equal(got, want) {
		t.Errorf("%s has\n%q, want\n%q", dir, got, want)
	}
}

func writeFiles(t *testing.T, dir string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(dir, name)
		expect.OK(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o750), os.WriteFile(path, []byte(content), 0o640)))
	}
}

func runCast(t *testing.T, jobs []castJob) {
	t.Helper()
	ctx, sums := testbed.Context(t), make([][]byte, len(jobs))
	testgroup.Each(t, jobs, func(job castJob) (err error) {
		sums[job.config.Rank], err = job.run(ctx)
		return err
	})
	for _, sum := range sums {
		if !bytes.Equal(sum, sums[0]) {
			t.Errorf("the checksums are %x", sums)
		}
	}
}

func TestCastReplicatesADirectory(t *testing.T) {
	jobs := castJobs(t, 3)
	source := jobs[0].path
	writeFiles(t, source, map[string]string{
		"empty": "", "a/b/large": string(testbed.Pattern(castPieceSize+3, 1)), "frozen/x": "x", "-rf \n\x1b[2J*é": "odd", strings.Repeat("long/", 60) + "name": "y",
	})
	expect.OK(t, errors.Join(os.Mkdir(filepath.Join(source, "hollow"), 0o700), os.Symlink("/no/where", filepath.Join(source, "a/link")),
		os.Chmod(filepath.Join(source, "empty"), 0o755), os.Chmod(filepath.Join(source, "frozen"), 0o555)))
	t.Cleanup(func() {
		for _, job := range jobs {
			expect.OK(t, os.Chmod(filepath.Join(job.path, "frozen"), 0o755))
		}
	})
	plain := jobs[2].path
	jobs[2].path += "/"
	runCast(t, jobs)
	for _, path := range []string{jobs[1].path, plain} {
		wantTree(t, path, describeTree(t, source))
		if beside, _ := os.ReadDir(filepath.Dir(path)); len(beside) != 1 {
			t.Errorf("beside the copy are %v", beside)
		}
	}
}

func TestCastMergesIntoADirectory(t *testing.T) {
	jobs, outside := castJobs(t, 2), filepath.Join(t.TempDir(), "outside")
	writeFiles(t, jobs[0].path, map[string]string{"same": "1", "d/changed": "new", "d/e/added": "2", "was a link": "3"})
	writeFiles(t, jobs[1].path, map[string]string{"same": "1", "d/changed": "old", "d/kept": "4"})
	expect.OK(t, os.Symlink(outside, filepath.Join(jobs[1].path, "was a link")))
	want := describeTree(t, jobs[0].path)
	want["/d/kept"] = describeTree(t, jobs[1].path)["/d/kept"]
	runCast(t, jobs)
	wantTree(t, jobs[1].path, want)
	if _, err := os.Lstat(outside); err == nil {
		t.Error("a file was written through a link")
	}
}

func TestCastPutsANewDirectoryWhereALinkLeads(t *testing.T) {
	jobs, shared := castJobs(t, 2), t.TempDir()
	target := filepath.Join(shared, "new")
	writeFiles(t, jobs[0].path, map[string]string{"d/a": "1"})
	expect.OK(t, errors.Join(os.Symlink(target, jobs[1].path), os.Chmod(shared, 0o770|fs.ModeSetgid)))
	runCast(t, jobs)
	for _, dir := range []string{jobs[0].path, filepath.Join(jobs[0].path, "d")} {
		expect.OK(t, os.Chmod(dir, 0o750|fs.ModeSetgid)) // as the copy's directories inherit it
	}
	wantTree(t, target, describeTree(t, jobs[0].path))
}

// Members that share a host or a file system have the same PATH, which for some is the original.
func TestCastAmongMembersWithTheSamePath(t *testing.T) {
	jobs := castJobs(t, 5)
	jobs[1].path, jobs[3].path, jobs[4].path = jobs[0].path, jobs[2].path, jobs[2].path
	writeFiles(t, jobs[0].path, map[string]string{"a": "1", "d/b": "2"})
	want := describeTree(t, jobs[0].path)
	before, err := os.Stat(filepath.Join(jobs[0].path, "a"))
	expect.OK(t, err)
	runCast(t, jobs)
	wantTree(t, jobs[0].path, want)
	wantTree(t, jobs[2].path, want)
	if after, err := os.Stat(filepath.Join(jobs[0].path, "a")); err != nil || !os.SameFile(before, after) {
		t.Errorf("the original was replaced: %v", err)
	}
}

func archiveMessages(t *testing.T, headers ...tar.Header) [][]byte {
	t.Helper()
	var b bytes.Buffer
	archive := tar.NewWriter(&b)
	for _, header := range headers {
		header.Mode = 0o700
		expect.OK(t, archive.WriteHeader(&header))
	}
	expect.OK(t, archive.Close())
	sum := sha256.Sum256(b.Bytes())
	return [][]byte{castHeader{fs.ModeDir | 0o700, int64(b.Len())}.bytes(), b.Bytes(), sum[:]}
}

func TestCastKeepsAPeersNamesInsideTheTarget(t *testing.T) {
	home := t.TempDir()
	target, outside := filepath.Join(home, "target"), filepath.Join(home, "outside")
	writeFiles(t, home, map[string]string{"target/file": "old", "target/dir/x": "old", "outside/x": "old"})
	expect.OK(t, os.Symlink(outside, filepath.Join(target, "link")))
	want := describeTree(t, home)
	file := func(name string) tar.Header { return tar.Header{Name: name, Typeflag: tar.TypeReg} }
	dir := func(name string) tar.Header { return tar.Header{Name: name, Typeflag: tar.TypeDir} }
	link := tar.Header{Name: "l", Typeflag: tar.TypeSymlink, Linkname: outside}
	damaged := archiveMessages(t, file("file"))
	clear(damaged[2])
	for i, c := range []struct {
		complaint string
		messages  [][]byte
	}{
		{"does not lie in", archiveMessages(t, file("../x"))},
		{"does not lie in", archiveMessages(t, file(filepath.Join(outside, "x")))},
		{"does not lie in", archiveMessages(t, dir("d"), file("d/../../x"))},
		{"does not lie in", archiveMessages(t, link, file("l/x"))},
		{"exists", archiveMessages(t, link, dir("l"), file("l/x"))},
		{"exists", archiveMessages(t, link, file("l"))},
		{"the original is a directory", archiveMessages(t, file("file"), dir("link"), file("link/x"))},
		{"it is a directory", archiveMessages(t, file("file"), file("dir"))},
		{"not a regular file, a directory", archiveMessages(t, tar.Header{Name: "h", Typeflag: tar.TypeLink, Linkname: "../outside/x"})},
		{"damaged", damaged},
		{"stopped before the end", damaged[:2]},
		{"sends a file", [][]byte{castHeader{0o600, 0}.bytes()}},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			jobs, ctx := castJobs(t, 2), testbed.Context(t)
			jobs[1].path = target
			sent := make(chan error)
			go func() { sent <- castMessages(ctx, jobs[0].config, c.messages) }()
			_, err := jobs[1].run(ctx)
			<-sent // which fails if the receiver stops first
			expect.Text(t, err, c.complaint)
			wantTree(t, home, want)
		})
	}
}

func TestCastRefusesWhatItCannotCopy(t *testing.T) {
	dir := t.TempDir()
	writeFiles(t, dir, map[string]string{"grows": "1"})
	tree, err := openCastTree(t.Context(), dir, 0o700)
	expect.OK(t, err)
	writeFiles(t, dir, map[string]string{"grows": "12"})
	expect.Text(t, tree.(*castTree).pack(new(byteCount)), "grows changed while")

	pipe := filepath.Join(dir, "pipe")
	expect.OK(t, syscall.Mkfifo(pipe, 0o600))
	for _, path := range []string{dir, pipe} {
		_, err = openCastSource(t.Context(), path)
		expect.Text(t, err, "pipe is not a regular file")
	}
	_, err = createCastTarget(t.Context(), pipe)
	expect.Text(t, err, "not a regular file")
}
