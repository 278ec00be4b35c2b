package testlink

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// CgroupDir is the cgroup whose limits InCgroup sets.
const CgroupDir = "/sys/fs/cgroup/pod"

// InCgroup moves the process into a cgroup below CgroupDir until the test ends. The result
// writes a line such as "rxe0 hca_object=3" to rdma.max. What was open before does not count.
func InCgroup(t testing.TB) (limit func(line string)) {
	t.Helper()
	const root, own = "/sys/fs/cgroup", CgroupDir + "/container"
	write := func(file, text string) { expect.OK(t, os.WriteFile(file, []byte(text), 0)) }
	expect.OK(t, unix.Mount("none", root, "cgroup2", 0, ""))
	t.Cleanup(func() { expect.OK(t, unix.Unmount(root, 0)) })
	write(root+"/cgroup.subtree_control", "+rdma")
	expect.OK(t, os.MkdirAll(own, 0o755))
	write(own+"/cgroup.procs", "0")
	t.Cleanup(func() {
		write(root+"/cgroup.procs", "0")
		// The cgroups stay: Linux keeps a dangling pool for one that is removed with a
		// limit set, and crashes when the device's driver is unloaded.
		limits, err := os.ReadFile(CgroupDir + "/rdma.max")
		expect.OK(t, err)
		for line := range strings.Lines(string(limits)) {
			write(CgroupDir+"/rdma.max", strings.Fields(line)[0]+" hca_handle=max hca_object=max")
		}
	})
	return func(line string) { write(CgroupDir+"/rdma.max", line) }
}
