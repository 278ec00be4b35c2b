package kernel

import (
	"slices"
	"testing"
	"testing/fstest"
)

// A guest shows version 2 with the whole tree in sight. These are the other layouts.
func TestCgroupLimitsInContainers(t *testing.T) {
	for name, test := range map[string]struct{ self, dir string }{
		"version 1":                 {"5:cpu:/other\n4:rdma:/job/step\n0::/unified\n", "sys/fs/cgroup/rdma/job"},
		"version 1, mounted deeper": {"4:rdma:/docker/abc\n", "sys/fs/cgroup/rdma"},
		"a cgroup namespace":        {"0::/\n", "sys/fs/cgroup"},
		"outside its namespace":     {"0::/../..\n", "sys/fs/cgroup"},
		"no proc":                   {"", "sys/fs/cgroup"},
	} {
		root := fstest.MapFS{
			"proc/self/cgroup":         {Data: []byte(test.self)},
			test.dir + "/rdma.max":     {Data: []byte("mlx5_10 hca_handle=1 hca_object=1 \nmlx5_1 hca_handle=5 hca_object=90 \nrxe0 hca_handle=max hca_object=max \n")},
			test.dir + "/rdma.current": {Data: []byte("mlx5_1 hca_handle=2 hca_object=90 \n")},
		}
		want := []CgroupLimit{{"/" + test.dir, "mlx5_1", CgroupObjects, 90, 90}, {"/" + test.dir, "mlx5_1", CgroupHandles, 5, 2}}
		if got := cgroupLimits(root, "mlx5_1"); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
		if got := cgroupLimits(root, "rxe0"); got != nil {
			t.Errorf("%s: rxe0 has no limit, but got %v", name, got)
		}
	}
}
