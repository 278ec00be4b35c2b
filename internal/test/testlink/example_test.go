//go:build linux

package testlink_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testlink"
)

func ExampleRxe() {
	var t *testing.T // that of a test with the build tag "kernel"

	device := testlink.Rxe(t, "spare", "10.79.0.1/24")
	device.Unconfigure(t, "10.79.0.1/24") // the guest's own devices keep their addresses
}
