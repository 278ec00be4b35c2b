package launch

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/group"
)

func ExampleInProcess() {
	fmt.Println(InProcess(context.Background(), 2, func(ctx context.Context, g *group.Group) error { return g.Barrier(ctx) }))
	// Output: <nil>
}

func TestARankWithoutMembersIsRefused(t *testing.T) {
	err := start(t.Context(), "", 1, 1, func(context.Context, *group.Group) error { return nil })
	if !errors.Is(err, errRankAlone) {
		t.Errorf("the error is %v", err)
	}
}
