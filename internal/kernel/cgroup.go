package kernel

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A CgroupLimit is one limit in the file rdma.max of a cgroup.
type CgroupLimit struct {
	Dir       string // of the cgroup
	Device    string
	Resource  string // CgroupHandles or CgroupObjects
	Max, Used int
}

// What the RDMA controller counts.
const (
	CgroupHandles = "hca_handle" // open devices
	CgroupObjects = "hca_object" // PDs, CQs, queue pairs, regions and all the rest
)

// Room returns how many more the cgroup allows.
func (l CgroupLimit) Room() int { return max(l.Max-l.Used, 0) }

func (l CgroupLimit) String() string {
	return fmt.Sprintf("the cgroup %s allows %s=%d on %s in its rdma.max, and uses %d", l.Dir, l.Resource, l.Max, l.Device, l.Used)
}

// Remedy says how to get more.
func (l CgroupLimit) Remedy() string {
	return fmt.Sprintf("close what its processes do not use, or raise the limit, as with `echo %s %s=max >%s/rdma.max`", l.Device, l.Resource, l.Dir)
}

// CgroupLimits returns the limits on a device in the process's cgroup and in those above
// it, from the one with the least room. A container may be unable to see some or all of them.
func CgroupLimits(device string) []CgroupLimit { return cgroupLimits(os.DirFS("/"), device) }

func cgroupLimits(root fs.FS, device string) (limits []CgroupLimit) {
	mount, group := rdmaCgroup(root)
	for {
		dir := path.Join(mount, group)
		allowed, used := cgroupCounts(root, dir+"/rdma.max", device), cgroupCounts(root, dir+"/rdma.current", device)
		for _, resource := range [...]string{CgroupHandles, CgroupObjects} {
			if most, limited := allowed[resource]; limited {
				limits = append(limits, CgroupLimit{Dir: "/" + dir, Device: device, Resource: resource, Max: most, Used: used[resource]})
			}
		}
		if group == "/" {
			break
		}
		group = path.Dir(group)
	}
	slices.SortStableFunc(limits, func(a, b CgroupLimit) int { return a.Room() - b.Room() })
	return limits
}

// rdmaCgroup returns where the controller is mounted by convention, and the process's path below that.
func rdmaCgroup(root fs.FS) (mount, group string) {
	mount, group = "sys/fs/cgroup", "/"
	text, _ := fs.ReadFile(root, "proc/self/cgroup") // without it, a container's own cgroup is still at the top
	for line := range strings.Lines(string(text)) {
		_, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		controllers, name, _ := strings.Cut(rest, ":")
		switch {
		case controllers == "": // version 2
			group = path.Join("/", name)
		case slices.Contains(strings.Split(controllers, ","), "rdma"):
			return path.Join(mount, controllers), path.Join("/", name)
		}
	}
	return mount, group
}

// cgroupCounts reads a line such as "mlx5_0 hca_handle=2 hca_object=max". It leaves out what is not a number.
func cgroupCounts(root fs.FS, file, device string) map[string]int {
	counts := map[string]int{}
	text, _ := fs.ReadFile(root, file) // absent where the controller is not enabled
	for line := range strings.Lines(string(text)) {
		fields, isOurs := strings.CutPrefix(line, device+" ")
		for field := range strings.FieldsSeq(fields) {
			resource, value, _ := strings.Cut(field, "=")
			if count, err := strconv.Atoi(value); err == nil && isOurs {
				counts[resource] = count
			}
		}
	}
	return counts
}
