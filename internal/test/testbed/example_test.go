package testbed

import "testing"

// The same test runs in process, in a guest, and on the devices that -device names.
func ExamplePair() {
	var t *testing.T // that of the test, whose package's TestMain calls Main

	a, b := Pair(t)
	t.Logf("from %s at %v to %s at %v", a.Device.Name(), a.Addr, b.Device.Name(), b.Addr)
}
