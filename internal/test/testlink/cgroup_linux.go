package testlink

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// CgroupDir is the cgroup whose limits InCgroup sets.
const CgroupDir = "/sys/fs/cgroup/pod"

// InCgroup moves the process into a new cgroup below CgroupDir until the test ends. The result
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
		expect.OK(t, os.Remove(own))
		expect.OK(t, os.Remove(CgroupDir))
	})
	return func(line string) { write(CgroupDir+"/rdma.max", line) }
}
