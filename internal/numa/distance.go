package numa

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

const sysNodes = "/sys/devices/system/node"

// Distances says how far each node is from the processors that this process may use. Only the order of the values matters.
// The result is empty if the kernel does not tell, as without NUMA support.
func Distances() (map[int]int, error) {
	nodes, err := Nodes()
	if err != nil || len(nodes) == 1 {
		return nil, err
	}
	distances := map[int]int{}
	for _, from := range nodes {
		if len(from.CPUs) == 0 {
			continue
		}
		row, err := os.ReadFile(fmt.Sprintf("%s/node%d/distance", sysNodes, from.ID))
		if err != nil {
			return nil, fmt.Errorf("read the distances of NUMA node %d: %w", from.ID, err)
		}
		// The row has a number for each node that is online.
		for i, text := range strings.Fields(string(row)) {
			distance, err := strconv.Atoi(text)
			if err != nil || i >= len(nodes) {
				return nil, fmt.Errorf("the distances of NUMA node %d are %q, but there are %d nodes", from.ID, row, len(nodes))
			}
			distances[nodes[i].ID] += distance
		}
	}
	return distances, nil
}
