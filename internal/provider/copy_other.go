//go:build !amd64 || race

package provider

import "unsafe"

// Here the runtime's copy is as good, or the race detector must see the accesses.

const hasWideCopy = false

func copyWide(_, _ unsafe.Pointer, _ uintptr) {}
