//go:build kernel

package examples

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
