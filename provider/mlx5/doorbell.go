//go:build linux && (amd64 || arm64)

package mlx5

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
)

// These are assembly for the barriers, for the width and order of the stores,
// and because the scheduler cannot move a goroutine to another CPU in the middle
// of one, which would leave a doorbell behind in a write-combining buffer.

const hasDoorbells = true

// ringSend hands the WQEs before r.head to the device. It writes the first 8 bytes of the last WQE
// to the register, or all its blocks if it is alone and fits: BlueFlame saves the device a fetch, which pays only for a lone
// request. As in libmlx5, a bare control segment never goes that way. It then turns to the register's other half.
//
//go:noescape
func ringSend(r *sendRing, last *sendWQE, alone bool)

// ringArm stores the first half of doorbell in word, then all of it in register.
//
//go:noescape
func ringArm(word *abi.BE32, register unsafe.Pointer, doorbell abi.BE64)

// acquireFromDevice keeps later loads behind the one that saw an entry's owner change.
func acquireFromDevice()
