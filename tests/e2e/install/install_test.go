//go:build release

package install

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const (
	module  = "github.com/pureverbs/pureverbs"
	version = "v0.0.1-test"
)

// script runs shell commands in dir, and returns what they print.
func script(t *testing.T, dir, commands string, env ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "bash", "-euo", "pipefail", "-c", commands)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", commands, err, output)
	}
	return string(output)
}

func wantAll(t *testing.T, output string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(output, phrase) {
			t.Errorf("no %q in:\n%s", phrase, output)
		}
	}
}

// useFromOutside installs the command, and builds a new module that imports the library.
const useFromOutside = `
go install $MODULE/cmd/pureverbs@$VERSION
"$GOBIN/pureverbs" version
"$GOBIN/pureverbs" demo
go mod init example.com/user
cat >main.go <<GO
package main

import (
	"fmt"
	"net/netip"

	"$MODULE/qp"
	"$MODULE/rdmatest"
)

func main() {
	var fabric rdmatest.Fabric
	_, err := qp.Loopback(qp.Config{Device: fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))})
	fmt.Println("loopback:", err)
}
GO
go get $MODULE/qp@$VERSION $MODULE/rdmatest@$VERSION
go run .
`

func TestInstall(t *testing.T) {
	repository := t.TempDir()
	script(t, "../../..", `
		go mod download
		git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -T - -c | tar -x -C "$REPOSITORY"
		cd "$REPOSITORY"
		git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm test && git tag $VERSION`,
		"REPOSITORY="+repository, "VERSION="+version)

	// The dependencies come from this machine's module cache, which has the layout of a proxy.
	proxy := func(cache string) string { return "file://" + filepath.Join(cache, "cache", "download") }
	dependencies := proxy(strings.TrimSpace(script(t, ".", "go env GOMODCACHE")))
	use := func(t *testing.T, cache string, env ...string) {
		wantAll(t, script(t, t.TempDir(), useFromOutside, append(env,
			"MODULE="+module, "VERSION="+version, "GOBIN="+t.TempDir(), "GOMODCACHE="+cache,
			"CGO_ENABLED=0", "GOFLAGS=-modcacherw -trimpath", "GOSUMDB=off")...),
			"pureverbs "+version, "passed, with every byte checked", "loopback: <nil>")
	}
	fromGit := t.TempDir()
	t.Run("git", func(t *testing.T) {
		use(t, fromGit, "GOPROXY="+dependencies, "GONOPROXY="+module, "GIT_ALLOW_PROTOCOL=file",
			"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+repository+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module)
	})
	// The go command has made a module zip of the repository.
	t.Run("zip", func(t *testing.T) { use(t, t.TempDir(), "GOPROXY="+proxy(fromGit), "GONOPROXY=none") })

	t.Run("archives", func(t *testing.T) {
		out := t.TempDir()
		wantAll(t, script(t, repository, `
			tools/release "$OUT" && cd "$OUT" && sha256sum -c SHA256SUMS
			for archive in *.tar.gz; do tar -xzf "$archive"; done
			*-amd64/pureverbs version
			qemu-aarch64 *-arm64/pureverbs version
			qemu-aarch64 *-arm64/pureverbs demo`, "OUT="+out),
			"pureverbs "+version, "linux/amd64", "linux/arm64", "passed, with every byte checked")
		for _, arch := range []string{"amd64", "arm64"} {
			binary, err := elf.Open(filepath.Join(out, "pureverbs-"+version+"-linux-"+arch, "pureverbs"))
			if err != nil {
				t.Fatal(err)
			}
			if binary.Section(".interp") != nil {
				t.Errorf("the binary for %s is not static", arch)
			}
			binary.Close()
		}
	})
}
