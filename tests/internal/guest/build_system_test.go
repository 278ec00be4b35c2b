//go:build system

package guest

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// provider/mlx5 and tests/conformance/mlx5 are such a pair.
func TestNamesakesAreKeptApartAndLinkedOnce(t *testing.T) {
	module := writeTree(t, map[string]string{
		"go.mod":      "module m",
		"a/x/main.go": `package main; func main() { print("a") }`,
		"b/x/main.go": `package main; func main() { print("b") }`,
	})
	j := &Job{cache: t.TempDir(), config: Config{Arch: hostArch}}
	build := func(name string) os.FileInfo {
		dir, tools := filepath.Join(t.TempDir(), "out"), j.toolchain(false)
		packages, err := tools.listPackages(t.Context(), module, []string{"./" + name + "/x"})
		if err == nil {
			err = j.buildBatch(t.Context(), tools, packages, dir, "", "build")
		}
		if err != nil {
			t.Fatal(err)
		}
		binary := filepath.Join(dir, "x")
		if out, err := exec.Command(binary).CombinedOutput(); err != nil || string(out) != name {
			t.Fatalf("%s/x printed %q, %v", name, out, err)
		}
		info, err := os.Stat(binary)
		if err != nil {
			t.Fatal(err)
		}
		return info
	}
	first := build("a")
	build("b")
	if !os.SameFile(first, build("a")) {
		t.Error("an unchanged program was linked again")
	}
}

func TestALateBinaryTimesOutBeforeItsGuest(t *testing.T) {
	// The host's uptime stands for the guest's, of which 100 seconds are left.
	const script = `read -r now _ </proc/uptime; limit=$((${now%.*} * 1000 + 100000)) same_clock=true
` + testPrelude + `run package / echo`
	out, err := exec.Command("sh", "-c", script).Output()
	_, rest, _ := strings.Cut(string(out), "-test.timeout=")
	word, _, _ := strings.Cut(rest, "\n")
	if limit, _ := time.ParseDuration(word); err != nil || limit <= 0 || limit > 75*time.Second {
		t.Errorf("got %q, %v; want a limit of at most 75 s", out, err)
	}
}
