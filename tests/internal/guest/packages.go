package guest

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const (
	modulePath    = "github.com/pureverbs/pureverbs"
	deviceHelper  = modulePath + "/internal/test/testbed"
	kernelTestTag = "kernel"
)

// ModuleRoot returns the top of the checkout that holds dir.
func ModuleRoot(dir string) (string, error) {
	root, ok := nearestDirWith(dir, filepath.Join("tests", "guest"))
	if !ok {
		return "", fmt.Errorf("%s is not inside a checkout of pureverbs", dir)
	}
	return root, nil
}

// nearestDirWith returns dir or the closest directory above it that holds name.
func nearestDirWith(dir, name string) (string, bool) {
	dir, err := filepath.Abs(dir)
	for err == nil {
		if exists(filepath.Join(dir, name)) {
			return dir, true
		}
		if dir == filepath.Dir(dir) {
			break
		}
		dir = filepath.Dir(dir)
	}
	return "", false
}

// goPackage holds the fields that we ask of go list.
type goPackage struct {
	Dir, ImportPath, Name     string
	Module                    struct{ Dir string }
	TestGoFiles, XTestGoFiles []string
	TestImports, XTestImports []string
}

// binary is the name that the go tool gives to the package's program.
func (p goPackage) binary() string { return path.Base(p.ImportPath) }

func (p goPackage) testFiles() []string { return slices.Concat(p.TestGoFiles, p.XTestGoFiles) }

// A toolchain is the go tool, set up to build for a guest.
type toolchain struct {
	arch   string
	tags   []string
	race   bool // needs cgo; without it, programs are static
	gently bool // at low priority
}

// command runs a verb of the go tool. With -trimpath, all checkouts and tests/run share what is compiled.
func (t toolchain) command(ctx context.Context, dir, verb string, args ...string) *exec.Cmd {
	argv, cgo := []string{"go", verb, "-trimpath", "-buildvcs=false", "-tags=" + strings.Join(t.tags, ",")}, "0"
	if t.race {
		argv, cgo = append(argv, "-race"), "1"
	}
	if t.gently {
		argv = append([]string{"nice", "-n", "19"}, argv...)
	}
	cmd := hostCommand(ctx, dir, argv[0], append(argv[1:], args...)...)
	cmd.Env = append(cmd.Environ(), "GOOS=linux", "GOARCH="+t.arch, "CGO_ENABLED="+cgo)
	if t.arch != hostArch {
		cmd.Env = append(cmd.Env, "CC="+architectures[t.arch].gcc)
	}
	return cmd
}

// listPackages expands patterns as the go tool does in dir, except that a
// directory may also lie in a nested module.
func (t toolchain) listPackages(ctx context.Context, dir string, patterns []string) ([]goPackage, error) {
	var modules []string
	patternsOf := map[string][]string{}
	for _, pattern := range patterns {
		if strings.HasPrefix(pattern, ".") {
			pattern = filepath.Join(dir, pattern)
		}
		module, _ := nearestDirWith(dir, "go.mod")
		if filepath.IsAbs(pattern) {
			module, _ = nearestDirWith(pattern, "go.mod")
		}
		if patternsOf[module] == nil {
			modules = append(modules, module)
		}
		patternsOf[module] = append(patternsOf[module], pattern)
	}
	var packages []goPackage
	for _, module := range modules {
		const fields = "-json=Dir,ImportPath,Name,Module,TestGoFiles,XTestGoFiles,TestImports,XTestImports"
		out, err := output(t.command(ctx, module, "list", append([]string{fields}, patternsOf[module]...)...))
		if err != nil {
			return nil, err
		}
		for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
			var p goPackage
			if err := decoder.Decode(&p); err != nil {
				return nil, err
			}
			packages = append(packages, p)
		}
	}
	return packages, nil
}

// treePatterns matches every package in and below dir, in nested modules too.
func treePatterns(dir string) ([]string, error) {
	if !exists(dir) {
		return nil, nil
	}
	patterns := []string{filepath.Join(dir, "...")}
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || path == "." || !entry.IsDir():
			return err
		case entry.Name() == "testdata" || strings.ContainsAny(entry.Name()[:1], "._"):
			return fs.SkipDir
		case exists(filepath.Join(dir, path, "go.mod")):
			patterns = append(patterns, filepath.Join(dir, path, "..."))
		}
		return nil
	})
	return patterns, err
}

// DevicePackages returns the directories, under root, of the packages that
// belong in a guest with a kind of device: their tests import internal/test/testbed,
// or some of their test files are built only with the tags "kernel" and device.
func DevicePackages(ctx context.Context, root, device string) ([]string, error) {
	patterns, err := treePatterns(root)
	if err != nil {
		return nil, err
	}
	untagged, err := toolchain{arch: hostArch}.listPackages(ctx, root, patterns)
	if err != nil {
		return nil, err
	}
	hostFiles := map[string][]string{}
	for _, p := range untagged {
		hostFiles[p.Dir] = p.testFiles()
	}
	tagged, err := toolchain{arch: hostArch, tags: []string{kernelTestTag, device}}.listPackages(ctx, root, patterns)
	if err != nil {
		return nil, err
	}
	var dirs []string
	for _, p := range tagged {
		guestOnly := func(file string) bool { return !slices.Contains(hostFiles[p.Dir], file) }
		if slices.Contains(slices.Concat(p.TestImports, p.XTestImports), deviceHelper) ||
			slices.ContainsFunc(p.testFiles(), guestOnly) {
			dirs = append(dirs, p.Dir)
		}
	}
	return dirs, nil
}
