//go:build !linux || !(amd64 || arm64)

package efa

import "unsafe"

// Only simulated devices open here, and their locks put the accesses in order.

const hasBarriers = false

func ringSend(r *sendRing, head uint32) {
	ring := unsafe.Slice((*sendWQE)(r.start), r.mask+1)
	for _, wqe := range unsafe.Slice(r.staged, head-r.head) {
		ring[r.head&r.mask] = wqe
		r.head++
	}
	*r.doorbell = head & maxNumber
}

func acquireFromDevice() {}

func releaseToDevice(register *uint32, value uint32) { *register = value }
