#include "go_asm.h"
#include "textflag.h"

// The device is in the outer shareable domain, which sync/atomic does not promise to reach.
#define DMB_OSHLD DMB $0x1
#define DMB_OSHST DMB $0x2
#define DSB_ST    DSB $0xe

// func ringSend(r *sendRing, last *sendWQE, alone bool)
TEXT ·ringSend(SB), NOSPLIT, $0-17
	MOVD r+0(FP), R0
	MOVD last+8(FP), R1
	MOVBU alone+16(FP), R2

	// The device may fetch WQEs as soon as the record counts them.
	MOVHU sendRing_head(R0), R3
	REVW  R3, R3
	MOVD  sendRing_counter(R0), R4
	DMB_OSHST
	MOVW  R3, (R4)

	MOVD (sendRing_register+register_offset)(R0), R3
	MOVD (sendRing_register+register_base)(R0), R4
	MOVD (sendRing_register+register_halfSize)(R0), R5
	ADD  R3, R4
	EOR  R5, R3
	MOVD R3, (sendRing_register+register_offset)(R0)

	// A write-combining store could overtake the record, and the device would read a stale one.
	DSB_ST
	CBZ  R2, plain

	// The first word ends in the count of segments.
	MOVBU 7(R1), R2
	LSL   $4, R2
	CMP   R5, R2
	BHI   plain
	CMP   $const_segmentSize, R2
	BHI   blueflame

plain:
	MOVD (R1), R3
	MOVD R3, (R4)

flush:
	// Otherwise this doorbell could wait in this CPU's buffer while the next one, from another CPU, arrives.
	DSB_ST
	RET

blueflame:
	// One store of 64 bytes is the likeliest to leave the CPU as one packet.
	VLD4.P 64(R1), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4.P [V0.D2, V1.D2, V2.D2, V3.D2], 64(R4)
	SUBS   $const_blockSize, R2
	BGT    blueflame
	B      flush

// func ringArm(word *abi.BE32, register unsafe.Pointer, doorbell abi.BE64)
TEXT ·ringArm(SB), NOSPLIT, $0-24
	MOVD word+0(FP), R0
	MOVD register+8(FP), R1
	MOVD doorbell+16(FP), R2
	MOVW R2, (R0)
	DSB_ST
	MOVD R2, (R1)
	DSB_ST
	RET

// func acquireFromDevice()
TEXT ·acquireFromDevice(SB), NOSPLIT, $0-0
	DMB_OSHLD
	RET

// func releaseToDevice(word *abi.BE32, value abi.BE32)
TEXT ·releaseToDevice(SB), NOSPLIT, $0-12
	MOVD  word+0(FP), R0
	MOVWU value+8(FP), R1
	DMB_OSHST
	MOVW  R1, (R0)
	RET
