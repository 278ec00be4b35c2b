//go:build compat

package compat

import (
	"flag"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/guest"
)

var exhaustive = flag.Bool("exhaustive", false, "also have the two builds talk on the ConnectX model")

// buildPeers returns a directory in which "released" and "today" each hold the programs peer and pureverbs.
func buildPeers(t *testing.T) string {
	const peer = "./tests/interop/compat/peer"
	today, released := trees(t)
	expect.OK(t, os.CopyFS(filepath.Join(released, peer), os.DirFS(filepath.Join(today, peer))))
	builds := t.TempDir()
	for name, tree := range map[string]string{"released": released, "today": today} {
		run(t, tree, "go", "build", "-ldflags=-w", "-o", filepath.Join(builds, name)+"/", peer, "./cmd/pureverbs")
	}
	return builds
}

func TestReleasedPeersTalkToTodays(t *testing.T) {
	builds := buildPeers(t)
	type bed struct {
		name          string
		config        guest.Config
		first, second string // the addresses of the even ranks and of the odd ones
	}
	beds := []bed{
		{"separate-hosts", guest.Config{Hosts: 2, Kernel: "6.12,6.1"}, "10.77.0.1", "10.77.0.2"},
	}
	if *exhaustive { // the library has other defaults on hardware than on rxe
		beds = append(beds, bed{"mlx5", guest.Config{Device: "mlx5"}, "10.78.0.1", "10.78.0.1"})
	}
	for _, bed := range beds {
		t.Run(bed.name, func(t *testing.T) {
			bed.config.Output, bed.config.Timeout = t.Output(), 8*time.Minute
			job, err := guest.Command(t.Context(), bed.config, []string{"sh", "converse.sh", builds, bed.first, bed.second})
			expect.OK(t, err)
			defer job.Close()
			status, err := job.Run(t.Context())
			if err != nil || status != 0 {
				t.Fatalf("the conversation failed with status %d (%v)", status, err)
			}
		})
	}
}
