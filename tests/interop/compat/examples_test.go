//go:build compat

package compat

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

const (
	library = "github.com/pureverbs/pureverbs"
	// userModule stands for a user's module, which cannot reach the library's internal packages.
	userModule = "example.com/released"
)

// copiedTrees are what examples/README.md tells a user to copy.
var copiedTrees = []string{"examples/", "internal/progress"}

// shmemHelper is what one Example of shmem borrows from that package's tests.
const shmemHelper = "package shmem_test; func must(err error) { if err != nil { panic(err) } }"

// isExample reports whether a file of the released tree is part of a program in
// examples or of its tests, or holds a public package's Example functions.
func isExample(path string) bool {
	switch {
	case path == "examples/grpc/main_test.go": // it needs internal/test/testbed
		return false
	case strings.HasPrefix(path, copiedTrees[0]) || strings.HasPrefix(path, copiedTrees[1]):
		return strings.HasSuffix(path, ".go")
	}
	return strings.HasSuffix(path, "example_test.go")
}

func TestReleasedExamplesRunOnTodaysLibrary(t *testing.T) {
	today, released := trees(t)
	module := t.TempDir()
	write := func(path string, text []byte) error {
		path = filepath.Join(module, path)
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, text, 0o644))
	}
	expect.OK(t, fs.WalkDir(os.DirFS(released), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || !isExample(path) {
			return err
		}
		text, err := os.ReadFile(filepath.Join(released, path))
		for _, tree := range copiedTrees {
			text = bytes.ReplaceAll(text, []byte(`"`+library+"/"+tree), []byte(`"`+userModule+"/"+tree))
		}
		return errors.Join(err, write(path, text))
	}))
	expect.OK(t, write("shmem/must_test.go", []byte(shmemHelper)))
	// Today's gRPC example requires all that the library and the examples do, at versions that fit together.
	for _, name := range []string{"go.mod", "go.sum"} {
		text, err := os.ReadFile(filepath.Join(today, "examples", "grpc", name))
		expect.OK(t, errors.Join(err, write(name, text)))
	}
	run(t, module, "go", "mod", "edit", "-module", userModule, "-replace", library+"="+today)
	// This also compiles the programs that have no tests.
	t.Logf("\n%s", run(t, module, "go", "test", "-vet=off", "-ldflags=-w", "./..."))
}
