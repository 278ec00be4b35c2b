//go:build kernel && linux

package main

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/uverbs"
)

const nobody = 65534

// A container is a root that holds only the command, /dev/infiniband and /sys.
type container struct {
	root string
	attr syscall.SysProcAttr
}

func builtCommand(t *testing.T) string {
	t.Helper()
	path, err := exec.LookPath("pureverbs")
	expect.OK(t, err)
	return path
}

func newContainer(t *testing.T) *container {
	t.Helper()
	root := t.TempDir()
	c := &container{root, syscall.SysProcAttr{Chroot: root, Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}}
	expect.OK(t, errors.Join(os.Chmod(root, 0o755), os.MkdirAll(root+"/dev/infiniband", 0o755),
		os.Mkdir(root+"/sys", 0o755), os.WriteFile(root+"/pureverbs", nil, 0o755)))
	for source, target := range map[string]string{"/sys": root + "/sys", builtCommand(t): root + "/pureverbs"} {
		expect.OK(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
		t.Cleanup(func() { expect.OK(t, unix.Unmount(target, unix.MNT_DETACH)) })
	}
	nodes, err := filepath.Glob("/dev/infiniband/uverbs*")
	expect.OK(t, err)
	for _, node := range nodes {
		var stat unix.Stat_t
		expect.OK(t, unix.Stat(node, &stat))
		expect.OK(t, errors.Join(unix.Mknod(root+node, unix.S_IFCHR, int(stat.Rdev)), os.Chmod(root+node, 0o666)))
	}
	return c
}

func (c *container) execute(t *testing.T, args ...string) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "/pureverbs", args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = "/", []string{}, &stdout, &stderr, &c.attr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func listedInfo(t *testing.T, name string) uverbs.DeviceInfo {
	t.Helper()
	infos, err := uverbs.Devices()
	i := slices.IndexFunc(infos, func(info uverbs.DeviceInfo) bool { return info.Name == name })
	if i < 0 {
		t.Fatalf("%s is not among %+v: %v", name, infos, err)
	}
	return infos[i]
}

func TestCommandIsStatic(t *testing.T) {
	out, err := exec.Command("ldd", builtCommand(t)).CombinedOutput()
	if !strings.Contains(string(out), "not a dynamic executable") {
		t.Errorf("ldd: %v\n%s", err, out)
	}
}

func TestNoDeviceOnARealKernel(t *testing.T) {
	testlink.ExclusiveNamespaces(t)
	testlink.InNewNetwork(t, func(testing.TB) {
		execute(t.Context(), "devices").want(t, 0, "no RDMA device")
		execute(t.Context(), "devices", "--json").want(t, 0, "[]\n")
		doctor(t).wantFinding(t, 1, "failure namespace", "rdma dev set")
		if _, err := uverbs.Open(""); !errors.Is(err, uverbs.ErrNoDevice) || !strings.Contains(err.Error(), "link add") {
			t.Errorf("Open: %v", err)
		}
	})
}

func TestBareRoot(t *testing.T) {
	testlink.Rxe(t, "hidden")
	testlink.Rxe(t, "locked")
	testlink.Rxe(t, "moved")
	hidden, locked, moved := listedInfo(t, "hidden").Node, listedInfo(t, "locked").Node, listedInfo(t, "moved").Node
	c := newContainer(t)
	expect.OK(t, errors.Join(os.Remove(c.root+hidden), os.Chmod(c.root+locked, 0o600), os.Rename(c.root+moved, c.root+"/dev/nic")))

	got := c.execute(t, "doctor", "--json")
	for name := range strings.SplitSeq(os.Getenv("PUREVERBS_TEST_DEVICES")+",moved", ",") {
		got.wantFinding(t, 0, "ok loopback "+name)
	}
	got.wantFinding(t, 0, "ok node moved", "/dev/nic")
	got.wantFinding(t, 0, "failure node hidden", "open "+hidden+": no such file", "--device "+hidden)
	got.wantFinding(t, 0, "failure permissions locked", "mode 600", "user 65534", "chmod 666 "+locked)
	got.wantFinding(t, 0, "warning cm", "/dev/infiniband/rdma_cm")
	c.execute(t, "devices").want(t, 0, "unusable", "hidden: open "+hidden, "locked: open "+locked+": permission denied")
}

func TestMemlockInAContainer(t *testing.T) {
	testlink.Rxe(t, "small", "10.79.0.1/24")
	var old unix.Rlimit
	expect.OK(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	defer func() { expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()
	c := newContainer(t)
	limited := func(limit uint64) outcome {
		expect.OK(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: old.Max}))
		return c.execute(t, "doctor", "--json", "10.79.0.1")
	}
	limited(64<<10).wantFinding(t, 0, "warning memlock", "only 64 KiB", "ulimit -l")

	c.attr.AmbientCaps = []uintptr{unix.CAP_IPC_LOCK}
	limited(0).wantFinding(t, 0, "ok memlock", "any amount")

	// Root in a user namespace has the capability, but not where it counts.
	ids := []syscall.SysProcIDMap{{HostID: nobody, Size: 1}}
	c.attr.Cloneflags, c.attr.UidMappings, c.attr.GidMappings = unix.CLONE_NEWUSER, ids, ids
	c.attr.Credential = &syscall.Credential{NoSetGroups: true}
	expect.OK(t, os.Chmod(filepath.Dir(c.root), 0o755))
	got := limited(0)
	got.wantFinding(t, 1, "failure memlock", "only 0 KiB")
	got.wantFinding(t, 1, "failure loopback small", "locked-memory limit")
}

func TestForbiddenNodeKeepsItsError(t *testing.T) {
	testlink.Rxe(t, "locked")
	node := listedInfo(t, "locked").Node
	expect.OK(t, os.Chmod(node, 0o600))
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	expect.OK(t, unix.Setfsuid(nobody))
	defer func() { expect.OK(t, unix.Setfsuid(0)) }()

	_, openErr := uverbs.Open("locked")
	for _, err := range []error{listedInfo(t, "locked").Err, openErr} {
		if path, ok := errors.AsType[*fs.PathError](err); !ok || path.Path != node || !errors.Is(err, fs.ErrPermission) {
			t.Errorf("got %v, want a permission error for %s", err, node)
		}
	}
}
