package guest

import (
	"context"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/internal/test/testbed/cluster"
)

// testPrelude defines "run PACKAGE DIR BINARY FLAGS...", which reports as go test does.
// A binary gets three quarters of what is left of limit, in milliseconds, so
// that one that hangs prints its goroutines before the guest is stopped.
const testPrelude = `failed=0
run() {
	package=$1 dir=$2 binary=$3 result='ok  ' left=$limit
	shift 3
	read -r start _ </proc/uptime
	! $same_clock || left=$((limit - ${start%.*} * 1000))
	(cd "$dir" && exec "$binary" -test.paniconexit0 -test.timeout=$((left * 3 / 4))ms "$@") || { failed=1 result=FAIL; }
	read -r end _ </proc/uptime
	tenths=$((${end%.*} * 10 + 1${end#*.} / 10 - ${start%.*} * 10 - 1${start#*.} / 10))
	printf '%s\t%s\t%d.%ds\n' "$result" "$package" $((tenths / 10)) $((tenths % 10))
}
`

// packageEnd keeps a cluster's hosts in the same package, even if its tests have crashed on one.
const packageEnd = `[ "$result" != FAIL ] || echo failed >%s
meet %d %s || failed=1
`

// buildTests builds a test binary for each package, and the script that runs them.
func (j *Job) buildTests(ctx context.Context, patterns, flags []string) error {
	if len(patterns) == 0 {
		patterns = []string{"."}
	}
	tools := j.toolchain(j.config.Race, j.config.TestTags()...)
	packages, err := tools.listPackages(ctx, j.config.Dir, patterns)
	if err != nil {
		return err
	}
	packages = slices.DeleteFunc(packages, func(p goPackage) bool { return len(p.testFiles()) == 0 })
	if len(packages) == 0 {
		return fmt.Errorf("no tests in %s", strings.Join(patterns, " "))
	}
	j.script = fmt.Sprintf("limit=%d same_clock=%t\n", j.config.Timeout.Milliseconds(), !j.config.CountInstructions) + testPrelude
	for i, batch := range batches(packages) {
		dir := fmt.Sprint("tests-", i)
		if err := j.buildBatch(ctx, tools, batch, filepath.Join(j.dir, dir), ".test", "test", "-c", "-vet=off"); err != nil {
			return err
		}
		for _, p := range batch {
			binary := path.Join(jobMount, dir, p.binary()+".test")
			own := j.config.PackageFlags[RelativeDir(j.config.Dir, p.Dir)]
			j.script += "run " + shellWords(append([]string{p.ImportPath, p.Dir, binary}, testFlags(slices.Concat(flags, own))...)...) + "\n"
			if j.config.isCluster() {
				j.script += fmt.Sprintf(packageEnd, cluster.ControlPort, cluster.DepthPackage, shellWords("the end of "+p.ImportPath))
			}
		}
	}
	j.script += "exit $failed"
	return nil
}

// RelativeDir spells the directory of a package under root as go test takes it.
func RelativeDir(root, dir string) string { return "." + strings.TrimPrefix(dir, root) }

// testingFlags are the flags of go test that a test binary spells -test.NAME.
var testingFlags = strings.Fields(`bench benchmem benchtime blockprofile blockprofilerate count cpu cpuprofile failfast
	fullpath list memprofile memprofilerate mutexprofile mutexprofilefraction outputdir parallel run short shuffle skip timeout trace v`)

// testFlags respells the flags of go test for a test binary.
func testFlags(args []string) []string {
	args = slices.Clone(args)
	for i, arg := range args {
		flag := strings.TrimLeft(arg, "-")
		if name, _, _ := strings.Cut(flag, "="); flag != arg && slices.Contains(testingFlags, name) {
			args[i] = "-test." + flag
		}
	}
	return args
}
