//go:build !race

package provider

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

var hasWideCopy = cpu.X86.HasAVX

// copyWide copies n bytes, more than 128, between ranges that do not overlap. It needs hasWideCopy.
// The runtime's copy takes more instructions to choose its way than this takes for 512 bytes.
//
//go:noescape
func copyWide(to, from unsafe.Pointer, n uintptr)
