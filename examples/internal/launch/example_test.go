package launch_test

import (
	"context"
	"fmt"

	"github.com/pureverbs/pureverbs/examples/internal/launch"
	"github.com/pureverbs/pureverbs/group"
)

func ExampleInProcess() {
	err := launch.InProcess(context.Background(), 2, func(ctx context.Context, g *group.Group) error {
		fmt.Println("rank", g.Rank(), "of", len(g.Members()))
		return g.Barrier(ctx)
	})
	if err != nil {
		panic(err)
	}
	// Unordered output:
	// rank 0 of 2
	// rank 1 of 2
}
