#include "go_asm.h"
#include "textflag.h"

// MOVE moves each 16-byte lane of sum forward by the distance of by, and adds it to the lane of next that is there.
#define MOVE(by, next, sum, scratch) \
	VPCLMULQDQ $0x00, by, sum, scratch; \
	VPCLMULQDQ $0x11, by, sum, sum;     \
	VPXOR      next, scratch, scratch;  \
	VPXOR      scratch, sum, sum

// The processor's own prefetching stops at the end of a page. A message's next packet usually follows in memory.
#define AHEAD 2048

// func fold(register uint32, p []byte, f *factors, to *byte) uint32
TEXT ·fold(SB), NOSPLIT, $0-52
	MOVL register+0(FP), AX
	MOVQ p_base+8(FP), SI
	MOVQ p_len+16(FP), CX
	MOVQ f+32(FP), DX
	MOVQ to+40(FP), DI

	// Y0 to Y3 stand for all that is before SI. CX bytes are left.
	VMOVD          AX, X0
	VMOVDQU        (SI), Y9
	VMOVDQU        32(SI), Y10
	VMOVDQU        64(SI), Y11
	VMOVDQU        96(SI), Y12
	VPXOR          Y9, Y0, Y0
	VMOVDQA        Y10, Y1
	VMOVDQA        Y11, Y2
	VMOVDQA        Y12, Y3
	VBROADCASTI128 factors_by128(DX), Y4
	JMP            copy128

move128:
	PREFETCHT0 AHEAD(SI)
	PREFETCHT0 (AHEAD+64)(SI)
	VMOVDQU    (SI), Y9
	VMOVDQU    32(SI), Y10
	VMOVDQU    64(SI), Y11
	VMOVDQU    96(SI), Y12
	MOVE(Y4, Y9, Y0, Y5)
	MOVE(Y4, Y10, Y1, Y6)
	MOVE(Y4, Y11, Y2, Y7)
	MOVE(Y4, Y12, Y3, Y8)

copy128:
	TESTQ   DI, DI
	JZ      next128
	VMOVDQU Y9, (DI)
	VMOVDQU Y10, 32(DI)
	VMOVDQU Y11, 64(DI)
	VMOVDQU Y12, 96(DI)
	ADDQ    $128, DI

next128:
	ADDQ $128, SI
	SUBQ $128, CX
	CMPQ CX, $128
	JAE  move128

	// Now Y0 alone does.
	VBROADCASTI128 factors_by32(DX), Y4
	MOVE(Y4, Y1, Y0, Y5)
	MOVE(Y4, Y2, Y0, Y5)
	MOVE(Y4, Y3, Y0, Y5)

	// Now X0 alone does.
	VMOVDQU      factors_by16(DX), X4
	VEXTRACTI128 $1, Y0, X1
	MOVE(X4, X1, X0, X5)
	JMP          next16

move16:
	VMOVDQU (SI), X9
	MOVE(X4, X9, X0, X5)
	ADDQ    $16, SI
	TESTQ   DI, DI
	JZ      next16
	VMOVDQU X9, (DI)
	ADDQ    $16, DI

next16:
	SUBQ $16, CX
	JAE  move16

	// The register is the remainder of X0 times x³². Shorten that product to 12 bytes, and then to 8.
	VPCLMULQDQ $0x10, X4, X0, X5
	VPSRLDQ    $8, X0, X0
	VPXOR      X5, X0, X0
	VPCMPEQD   X6, X6, X6
	VPSRLQ     $32, X6, X6                    // keeps the first 4 bytes of 8
	VPAND      X6, X0, X5
	VPCLMULQDQ $0x00, factors_by4(DX), X5, X5
	VPSRLDQ    $4, X0, X0
	VPXOR      X5, X0, X0

	// Find the quotient, and take that multiple of the polynomial away.
	VPAND      X6, X0, X5
	VPCLMULQDQ $0x00, factors_divisor(DX), X5, X5
	VPAND      X6, X5, X5
	VPCLMULQDQ $0x10, factors_divisor(DX), X5, X5
	VPXOR      X5, X0, X0
	VPEXTRD    $1, X0, AX
	VZEROUPPER
	MOVL       AX, ret+48(FP)
	RET
