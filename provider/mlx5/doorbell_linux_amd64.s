#include "go_asm.h"
#include "textflag.h"

#define COPY8(offset) MOVQ offset(SI), AX; MOVQ AX, offset(DI)

// func ringSend(r *sendRing, last *sendWQE, alone bool)
TEXT ·ringSend(SB), NOSPLIT, $0-17
	MOVQ r+0(FP), BX
	MOVQ last+8(FP), SI

	// Stores to ordinary memory keep their order, so the WQEs precede the record.
	MOVWLZX sendRing_head(BX), AX
	BSWAPL  AX
	MOVQ    sendRing_counter(BX), DX
	MOVL    AX, (DX)

	MOVQ (sendRing_register+register_offset)(BX), DX
	MOVQ (sendRing_register+register_base)(BX), DI
	ADDQ DX, DI
	XORQ (sendRing_register+register_halfSize)(BX), DX
	MOVQ DX, (sendRing_register+register_offset)(BX)

	// A write-combining store could overtake the record, and the device would read a stale one.
	SFENCE
	COPY8(0)
	CMPB alone+16(FP), $0
	JEQ  flush

	// The first word ends in the count of segments.
	MOVBLZX 7(SI), CX
	SHLL    $4, CX
	CMPQ    CX, (sendRing_register+register_halfSize)(BX)
	JHI     flush
	CMPQ CX, $const_segmentSize
	JLS  flush

rest:
	COPY8(8)
	COPY8(16)
	COPY8(24)
	COPY8(32)
	COPY8(40)
	COPY8(48)
	COPY8(56)
	SUBQ $const_blockSize, CX
	JGT  next

flush:
	// Otherwise this doorbell could wait in this CPU's buffer while the next one, from another CPU, arrives.
	SFENCE
	RET

next:
	ADDQ $const_blockSize, SI
	ADDQ $const_blockSize, DI
	COPY8(0)
	JMP  rest

// func ringArm(word *abi.BE32, register unsafe.Pointer, doorbell abi.BE64)
TEXT ·ringArm(SB), NOSPLIT, $0-24
	MOVQ word+0(FP), DX
	MOVQ register+8(FP), DI
	MOVQ doorbell+16(FP), AX
	MOVL AX, (DX)
	SFENCE
	MOVQ AX, (DI)
	SFENCE
	RET

// func acquireFromDevice()
TEXT ·acquireFromDevice(SB), NOSPLIT, $0-0
	LFENCE
	RET
