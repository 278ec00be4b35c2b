#include "go_asm.h"
#include "textflag.h"

// The ring is aligned to its WQEs, so the CPU never splits such a store within a word.
#define COPY16(offset) MOVOU offset(SI), X0; MOVOU X0, offset(DI)

// func ringSend(r *sendRing, head uint32)
TEXT ·ringSend(SB), NOSPLIT, $0-12
	MOVQ r+0(FP), BX
	MOVL head+8(FP), DX
	MOVQ sendRing_staged(BX), SI
	MOVL sendRing_head(BX), CX
	MOVL DX, sendRing_head(BX)

	// The device may fetch a request's data as soon as it has the WQE, whose write-combining stores could overtake others.
	SFENCE

next:
	MOVL CX, DI
	ANDL sendRing_mask(BX), DI
	SHLQ $6, DI
	ADDQ sendRing_start(BX), DI
	COPY16(0)
	COPY16(16)
	COPY16(32)
	COPY16(48)
	ADDQ $const_wqeSize, SI
	INCL CX
	CMPL CX, DX
	JNE  next

	// Otherwise the doorbell could arrive while a WQE waits in this CPU's buffer.
	SFENCE
	MOVQ    sendRing_doorbell(BX), BX
	MOVWLZX DX, DX
	MOVL    DX, (BX)
	RET
