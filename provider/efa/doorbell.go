//go:build linux && (amd64 || arm64)

package efa

const hasBarriers = true

// ringSend copies staged WQEs into the ring until it has had head of them, and rings its doorbell.
//
// It is assembly for the barriers, for the width of the stores, and because the scheduler cannot move a
// goroutine to another CPU in the middle of it, which would leave words behind in a write-combining buffer.
//
//go:noescape
func ringSend(r *sendRing, head uint32)
