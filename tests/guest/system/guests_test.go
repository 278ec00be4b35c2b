//go:build system

package system

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/guest"
)

var (
	exhaustive = flag.Bool("exhaustive", false, "boot every guest, and run every package at full length in those that can")
	arch       = flag.String("arch", "amd64", "boot the guests of this `architecture`")
)

// failedGuests has the output of each guest that failed. Only the guest whose turn it is adds to it.
var failedGuests []string

// TestMain repeats failures at the end, because the output of later guests buries them, and a long log is often cut.
func TestMain(m *testing.M) {
	m.Run()
	fmt.Print(strings.Join(failedGuests, ""))
}

// selection returns the packages to run and the flags for all of them, and sets the flags for single ones.
func (b *boot) selection(t *testing.T, root string) (packages, flags []string) {
	flags = append([]string{"-timeout=5m", fmt.Sprint("-short=", b.short)}, b.filter...)
	if *exhaustive {
		flags = []string{"-timeout=1h"}
	}
	if b.fixed != nil {
		b.config.PackageFlags = b.fixed
		return slices.Sorted(maps.Keys(b.fixed)), flags
	}
	dirs, err := guest.DevicePackages(t.Context(), root, b.config.Device)
	if err != nil {
		t.Fatal(err)
	}
	for _, dir := range dirs {
		packages = append(packages, guest.RelativeDir(root, dir))
	}
	for _, name := range slices.Concat(b.only, b.except, slices.Collect(maps.Keys(exhaustiveFlags))) {
		if !slices.Contains(packages, name) {
			t.Fatalf("the table names %s, which has no device tests", name)
		}
	}
	packages = slices.DeleteFunc(packages, func(name string) bool {
		return slices.Contains(b.except, name) || b.only != nil && !*exhaustive && !slices.Contains(b.only, name)
	})
	if *exhaustive {
		b.config.PackageFlags = exhaustiveFlags
		return packages, flags
	}
	return packages, flags
}

// run builds the guest's programs, calls built, and boots once turn is closed.
func (b boot) run(t *testing.T, root string, built func(), turn <-chan struct{}) {
	var output strings.Builder
	b.config.Dir, b.config.Output, b.config.Timeout = root, io.MultiWriter(t.Output(), &output), 20*time.Minute
	if *exhaustive {
		b.config.Timeout = 4 * time.Hour
	}
	packages, flags := b.selection(t, root)
	job, err := guest.Tests(t.Context(), b.config, packages, flags)
	if err != nil {
		t.Fatal(err)
	}
	defer job.Close()
	built()
	<-turn
	start := time.Now()
	status, err := job.Run(t.Context())
	t.Logf("the guest ran for %.0f s", time.Since(start).Seconds())
	switch {
	case err != nil:
	case status != 0:
		err = errors.New("tests failed in the guest")
	case (b.only != nil && !*exhaustive || b.fixed != nil) && strings.Contains(output.String(), "no tests to run"):
		err = errors.New("the table names a package in which it selects no test")
	}
	if err != nil {
		failedGuests = append(failedGuests, fmt.Sprintf("-- the guest %s printed:\n%s%v\n", b.name, &output, err))
		t.Fatal(err)
	}
}

// One guest runs at a time, and meanwhile the later ones' programs are built, one guest's after the other.
func TestGuests(t *testing.T) {
	root, err := guest.ModuleRoot(".")
	if err != nil {
		t.Fatal(err)
	}
	chosen := slices.DeleteFunc(slices.Clone(boots), func(b boot) bool {
		return cmp.Or(b.config.Arch, "amd64") != *arch || b.exhaustiveOnly && !*exhaustive
	})
	if len(chosen) == 0 {
		t.Fatalf("no guest has the architecture %q", *arch)
	}
	last, first := make(chan struct{}), true
	close(last)
	for _, b := range chosen {
		turn, built, ended := last, make(chan struct{}), make(chan struct{})
		buildNext := sync.OnceFunc(func() { close(built) })
		go func() {
			t.Run(b.name, func(t *testing.T) {
				b.config.BuildGently, first = !first, false
				b.run(t, root, buildNext, turn)
			})
			buildNext() // if the row was left out, or its build failed
			<-turn
			close(ended)
		}()
		<-built
		last = ended
	}
	<-last
}
