//go:build kernel && efa

package check

import (
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/efa/control"
)

func TestCheckFindsOneCorruptByte(t *testing.T) {
	wantOneCorruptByteFound(t, control.Corrupt, 5, "do not trust this rail with data; move to another instance")
}

func TestCheckBlamesTheSecurityGroup(t *testing.T) {
	expect.OK(t, control.Block(1, true))
	defer func() { expect.OK(t, control.Block(1, false)) }()
	betweenCards(t, 1, "").wantFailures(t, failure{fmt.Sprintf("unreachable: %s efa_0 to %[1]s efa_1", hostname(t)), "got no answer", "security group"})
}
