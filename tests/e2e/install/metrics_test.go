//go:build release

package install

import (
	"path/filepath"
	"strings"
	"testing"
)

// A user's build ignores the replace directive in metrics/go.mod, and so gets the library at the
// version that the file requires. That must be a commit of this repository, with all that the collector uses.
func TestGetTheMetricsModuleAlone(t *testing.T) {
	repository := filepath.Join(t.TempDir(), "repository")
	script(t, "../../..", `go mod download -C metrics && git clone -q . "$REPOSITORY" && git -C "$REPOSITORY" branch under-test`, "REPOSITORY="+repository)
	dependencies := "file://" + filepath.Join(strings.TrimSpace(script(t, ".", "go env GOMODCACHE")), "cache", "download")
	wantAll(t, script(t, t.TempDir(), `
		go mod init example.com/user
		cat >main.go <<GO
package main

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"$MODULE/metrics"
)

func main() { fmt.Println("registered:", prometheus.Register(metrics.NewCollector())) }
GO
		go get $MODULE/metrics@under-test
		go run .`,
		"MODULE="+module, "GOMODCACHE="+t.TempDir(), "CGO_ENABLED=0", "GOFLAGS=-modcacherw -trimpath", "GOSUMDB=off",
		"GOPROXY="+dependencies, "GONOPROXY="+module, "GIT_ALLOW_PROTOCOL=file",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+repository+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module),
		"registered: <nil>")
}
