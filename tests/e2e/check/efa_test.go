//go:build kernel && efa

package check

import (
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/checkreport"
	"github.com/pureverbs/pureverbs/tests/internal/efa/control"
)

func TestCheckFindsOneCorruptByteOnEFA(t *testing.T) {
	wantOneCorruptByteFound(t, control.Corrupt, 5, "do not trust this rail with data; move to another instance")
}

func TestCheckBlamesTheSecurityGroup(t *testing.T) {
	slow(t)
	expect.OK(t, control.Block(1, true))
	defer func() { expect.OK(t, control.Block(1, false)) }()
	betweenCards(t, 1).WantFailures(t, checkreport.Failure{Heading: fmt.Sprintf("unreachable: %s efa_0 to %s efa_1", hostname(t, 0), hostname(t, 1)), Detail: "got no answer", Remedy: "security group"})
}
