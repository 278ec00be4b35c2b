//go:build !linux

package link

import (
	"errors"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestOnlyOnLinux(t *testing.T) {
	expect.Error(t, Add("rxe0", "eth0"), errors.ErrUnsupported, "Linux driver")
	expect.Error(t, Delete("rxe0"), errors.ErrUnsupported, "Linux driver")
}
