//go:build !linux || !(amd64 || arm64)

package mlx5

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
)

// Open refuses every device here, so nothing reaches these functions.

const hasDoorbells = false

func ringSend(*sendRing, *sendWQE, bool)          {}
func ringArm(*abi.BE32, unsafe.Pointer, abi.BE64) {}
func acquireFromDevice()                          {}
func releaseToDevice(*abi.BE32, abi.BE32)         {}
