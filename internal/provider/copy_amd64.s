//go:build !race

#include "textflag.h"

#define COPY32(offset, at) VMOVDQU offset(SI)(at*1), Y0; VMOVDQU Y0, offset(DI)(at*1)
#define COPY128(at) COPY32(0, at); COPY32(32, at); COPY32(64, at); COPY32(96, at)

// func copyWide(to, from unsafe.Pointer, n uintptr)
TEXT ·copyWide(SB), NOSPLIT, $0-24
	MOVQ to+0(FP), DI
	MOVQ from+8(FP), SI
	MOVQ n+16(FP), CX
	SUBQ $128, CX
	XORL AX, AX

next:
	COPY128(AX)
	ADDQ $128, AX
	CMPQ AX, CX
	JLO  next

	// The last 128 bytes may repeat some.
	COPY128(CX)
	VZEROUPPER
	RET
