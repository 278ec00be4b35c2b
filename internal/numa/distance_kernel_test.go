//go:build kernel && linux

package numa

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestANodeIsNearestToItsOwnProcessors(t *testing.T) {
	nodes, err := Nodes()
	expect.OK(t, err)
	for _, node := range nodes {
		expect.OK(t, node.Run(1, func([]byte) error {
			distances, err := Distances()
			for _, other := range nodes {
				if other.ID != node.ID && distances[other.ID] <= distances[node.ID] {
					t.Errorf("from node %d, the distances are %v", node.ID, distances)
				}
			}
			return err
		}))
	}
}
