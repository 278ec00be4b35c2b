package cluster_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/test/testbed/cluster"
)

func ExampleLayout_HostsFile() {
	fmt.Print(cluster.Layout{Size: 2, Rails: 1}.HostsFile())
	// Output:
	// 127.0.0.1 localhost
	// ::1 localhost
	// 10.76.0.1 node0
	// 10.77.0.1 node0-rail0
	// 10.76.0.2 node1
	// 10.77.0.2 node1-rail0
}
