package testgroup_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
)

func ExampleEach() {
	var (
		t       *testing.T     // that of the test
		members []*group.Group // from testgroup.Join
	)
	testgroup.Each(t, members, func(g *group.Group) error { return testgroup.Relay(t.Context(), g, 4, 1024) })
}
