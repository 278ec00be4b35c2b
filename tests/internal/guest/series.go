package guest

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
)

const (
	defaultSeries = "6.12"
	// newestSeries is whichever series backportsSuite has at the time of the fetch.
	newestSeries   = "newest"
	backportsSuite = "trixie-backports"
	// hostSuite stands for the host's own apt sources, which are Debian 12's.
	hostSuite = ""
)

// Kernels describes the series of Linux that a guest can run.
const Kernels = "6.12, 6.1, 5.10, " + newestSeries + ", or a later series that " + backportsSuite + " has"

var seriesForm = regexp.MustCompile(`^(\d+)\.(\d+)$`)

// suiteOf returns the Debian suite that has a series of Linux.
func suiteOf(series string) (suite string, known bool) {
	switch series {
	case "6.12", "6.1":
		return hostSuite, true
	case "5.10":
		return "bullseye", true
	}
	return backportsSuite, series == newestSeries || seriesForm.MatchString(series) && compareVersions(series, defaultSeries) > 0
}

var digits = regexp.MustCompile(`\d+`)

// compareVersions orders names by the numbers in them.
func compareVersions(a, b string) int {
	numbers := func(name string) (all []int) {
		for _, text := range digits.FindAllString(name, -1) {
			n, _ := strconv.Atoi(text) // one that is too large becomes the largest
			all = append(all, n)
		}
		return all
	}
	return slices.Compare(numbers(a), numbers(b))
}

// kernelPackages names the packages that make up Debian's current kernel of a series.
func kernelPackages(ctx context.Context, debian *archive, series, arch string) ([]string, error) {
	out, err := debian.run(ctx, "apt-cache", "pkgnames", "linux-image-")
	if err != nil {
		return nil, err
	}
	image := latestImage(string(out), series, arch)
	if suite, _ := suiteOf(series); image == "" && suite == hostSuite {
		return nil, errors.New("apt knows no such kernel: its sources must reach Debian 12's archive and security updates")
	} else if image == "" {
		return nil, fmt.Errorf("the suite %s has no such kernel; its latest is %s", suite, latestImage(string(out), newestSeries, arch))
	}
	// Recent images are empty, and depend on their parts.
	out, err = debian.run(ctx, "apt-cache", "depends", "--important", image)
	return append([]string{image}, imageParts.FindAllString(string(out), -1)...), err
}

var imageParts = regexp.MustCompile(`linux-(base|binary|modules)-\d\S+`)

// latestImage picks the general-purpose kernel from lines of package names, or returns "".
func latestImage(names, series, arch string) string {
	version := regexp.QuoteMeta(series)
	if series == newestSeries {
		version = `\d+\.\d+`
	}
	images := regexp.MustCompile(`(?m)^linux-image-`+version+`\.\S*\d-`+arch+`$`).FindAllString(names, -1)
	if images == nil {
		return ""
	}
	return slices.MaxFunc(images, compareVersions)
}
