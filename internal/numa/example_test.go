package numa_test

import (
	"fmt"
	"log"

	"github.com/pureverbs/pureverbs/internal/numa"
)

func ExampleNode_Run() {
	nodes, err := numa.Nodes()
	if err != nil {
		log.Fatal(err)
	}
	for _, node := range nodes {
		err := node.Run(1<<20, func(memory []byte) error {
			fmt.Println("on the processors", node.CPUs, "with memory of node", numa.NodeOf(memory))
			return nil
		})
		if err != nil {
			fmt.Println("node", node.ID, "cannot be used:", err)
		}
	}
}
