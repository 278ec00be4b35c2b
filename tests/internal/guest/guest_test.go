package guest

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

func TestCopyUntilStatus(t *testing.T) {
	for _, c := range []struct {
		stream, output string
		status         int
		err            error
	}{
		{"hello\n\x00TOKEN000", "hello\n", 0, nil},
		{"no newline\x00TOKEN137late", "no newline", 137, nil},
		{"\x00\x00TOK\x00TOKEN001", "\x00\x00TOK", 1, nil},
		{"cut\x00TOK", "cut\x00TOK", 0, errNoStatus},
		{"cut\x00TOKEN0", "cut", 0, errNoStatus},
	} {
		for _, src := range []io.Reader{strings.NewReader(c.stream), iotest.OneByteReader(strings.NewReader(c.stream))} {
			var output strings.Builder
			status, err := copyUntilStatus(&output, src, "TOKEN")
			if output.String() != c.output || status != c.status || !errors.Is(err, c.err) {
				t.Errorf("%q: got %q, %d, %v; want %q, %d, %v", c.stream, output.String(), status, err, c.output, c.status, c.err)
			}
		}
	}
}

func TestVerdict(t *testing.T) {
	noise := strings.Repeat("[    9.1] rxe0: qp#17 do_complete: non-flush error status = 10\r\n", 500)
	if err := verdict(noise, nil); err != nil {
		t.Errorf("errors that tests provoke failed the run: %v", err)
	}
	err := verdict(noise+"[    9.2] WARNING: CPU: 0 PID: 1\r\nCall Trace:\r\n"+noise, nil)
	if err == nil || !strings.Contains(err.Error(), "Call Trace:") {
		t.Errorf("got %v, want the warning with its trace", err)
	}
	err = verdict(noise+"last words\r\n", ErrTimeout)
	if !errors.Is(err, ErrTimeout) || !strings.HasSuffix(err.Error(), "last words") {
		t.Errorf("got %v, want a time-out with the end of the console", err)
	}
}

func TestConfigRefusals(t *testing.T) {
	for want, config := range map[string]Config{
		"choose 6.12, 6.1":      {Kernel: "6.1,5.4", Hosts: 2},
		"2 to 4 hosts":          {Hosts: 5},
		"as many hosts":         {Kernel: "6.12,6.1"},
		"rails need a cluster":  {Rails: 2},
		"1 or 2 rails":          {Hosts: 2, Rails: 3},
		"the device rxe, not":   {Hosts: 2, Device: "mlx5"},
		"counted on one host":   {Hosts: 2, CountInstructions: true},
		"choose amd64 or arm64": {Arch: "riscv64"},
		"QEMU lacks for arm64":  {Arch: "ARM64", Device: "mlx5"},
		"no device":             {Device: "siw"},
		"at least 256":          {MemoryMiB: 2},
		"on one CPU":            {CountInstructions: true, CPUs: 2},
		"at least two CPUs":     {NUMA: true, CPUs: 1},
	} {
		if err := config.complete(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestShellWordsSurviveTheShell(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("no POSIX shell")
	}
	words := []string{"", "it's", `$HOME "*" \`, "a\nb", "`id`;"}
	out, err := exec.Command("sh", "-c", "printf '%s|' "+shellWords(words...)).Output()
	if want := strings.Join(words, "|") + "|"; err != nil || string(out) != want {
		t.Errorf("got %q, %v; want %q", out, err, want)
	}
}

func TestTestFlags(t *testing.T) {
	got := testFlags(strings.Fields("-v --run list -count=2 -test.short -seed 1"))
	if want := strings.Fields("-test.v -test.run list -test.count=2 -test.short -seed 1"); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestBatchesKeepEqualNamesApart(t *testing.T) {
	a, b, c, nested := goPackage{ImportPath: "a/x"}, goPackage{ImportPath: "b/x"}, goPackage{ImportPath: "y"}, goPackage{ImportPath: "z"}
	nested.Module.Dir = "nested"
	var got []string
	for _, batch := range batches([]goPackage{a, b, c, nested}) {
		for _, p := range batch {
			got = append(got, p.ImportPath)
		}
		got = append(got, "|")
	}
	if want := "a/x y | b/x | z |"; strings.Join(got, " ") != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// writeTree returns a new directory that holds files, given by path.
func writeTree(t *testing.T, files map[string]string) string {
	root, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range files {
		path := filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text+"\n"), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestDevicePackages(t *testing.T) {
	const tagged = "//go:build kernel\n\npackage p"
	root := writeTree(t, map[string]string{
		"go.mod":                     "module " + modulePath,
		"internal/test/testbed/t.go": "package testbed",
		"imports/p_test.go":          "package p_test\nimport _ \"" + deviceHelper + `"`,
		"plain/p_test.go":            "package p",
		"tagged/p_test.go":           tagged,
		"examples/n/go.mod":          "module nested",
		"examples/n/p/p_test.go":     tagged,
	})
	got, err := DevicePackages(t.Context(), root, "rxe")
	want := []string{filepath.Join(root, "imports"), filepath.Join(root, "tagged"), filepath.Join(root, "examples/n/p")}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}
