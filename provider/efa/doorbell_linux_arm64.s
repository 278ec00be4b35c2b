#include "go_asm.h"
#include "textflag.h"

// The device is in the outer shareable domain, which sync/atomic does not promise to reach.
#define DMB_OSHLD DMB $0x1
#define DMB_OSH   DMB $0x3
#define DSB_ST    DSB $0xe

// func ringSend(r *sendRing, head uint32)
TEXT ·ringSend(SB), NOSPLIT, $0-12
	MOVD  r+0(FP), R0
	MOVWU head+8(FP), R2
	MOVD  sendRing_staged(R0), R1
	MOVWU sendRing_head(R0), R3
	MOVWU sendRing_mask(R0), R5
	MOVD  sendRing_start(R0), R6
	MOVW  R2, sendRing_head(R0)

	// The device may fetch a request's data as soon as it has the WQE, whose write-combining stores could overtake others.
	DSB_ST

next:
	AND R5, R3, R4
	ADD R4<<6, R6, R4

	// One store of 64 bytes is the likeliest to leave the CPU as one packet.
	VLD4.P 64(R1), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4   [V0.D2, V1.D2, V2.D2, V3.D2], (R4)
	ADDW   $1, R3
	CMPW   R2, R3
	BNE    next

	// Otherwise the doorbell could arrive while a WQE waits in this CPU's buffer.
	DSB_ST
	MOVD sendRing_doorbell(R0), R7
	AND  $const_maxNumber, R2
	MOVW R2, (R7)
	RET

// func acquireFromDevice()
TEXT ·acquireFromDevice(SB), NOSPLIT, $0-0
	DMB_OSHLD
	RET

// func releaseToDevice(register *uint32, value uint32)
TEXT ·releaseToDevice(SB), NOSPLIT, $0-12
	MOVD  register+0(FP), R7
	MOVWU value+8(FP), R1
	DMB_OSH
	MOVW  R1, (R7)
	RET
