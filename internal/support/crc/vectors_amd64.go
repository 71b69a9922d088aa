package crc

import (
	"hash/crc32"
	"unsafe"

	"golang.org/x/sys/cpu"
)

// vectorWays returns byVectors if the processor can run it.
func vectorWays() []way {
	if !cpu.X86.HasAVX2 || !cpu.X86.HasVPCLMULQDQ {
		return nil
	}
	return []way{byVectors}
}

// byVectors multiplies 32 bytes at a time. Without AVX-512, the library multiplies only 16.
// It copies while it waits for the products.
func byVectors(sum uint32, p, to []byte) uint32 {
	const lane, least = 16, 128
	if len(p) < least {
		copy(to, p)
		return byLibrary(sum, p)
	}
	whole := len(p) &^ (lane - 1)
	if to != nil {
		copy(to[whole:len(p)], p[whole:])
	}
	return ^byTable(fold(^sum, p[:whole], &folding, unsafe.SliceData(to)), p[whole:])
}

// factors is what fold multiplies by. Each is a polynomial of 33 bits, whose lowest bit is x³².
type factors struct {
	// Each pair moves the two halves of a lane forward by that many bytes, and keeps the message's CRC.
	by128, by32, by16 [2]uint64
	// by4 does so for the first 4 bytes of the last 12.
	by4 [2]uint64
	// divisor is x⁶⁴ divided by the CRC's polynomial, and that polynomial.
	divisor [2]uint64
}

// The comments have the powers of x whose remainders these are.
var folding = factors{
	by128:   [2]uint64{0x1e88ef372, 0x14a7fe880}, // 1056, 992
	by32:    [2]uint64{0x0f1da05aa, 0x15a546366}, // 288, 224
	by16:    [2]uint64{0x1751997d0, 0x0ccaa009e}, // 160, 96
	by4:     [2]uint64{0x163cd6124},              // 64
	divisor: [2]uint64{0x1f7011641, crc32.IEEE<<1 | 1},
}

// fold returns the CRC's register after p, which has at least 128 bytes, and a multiple of 16.
// It also copies p, unless to is nil.
//
//go:noescape
func fold(register uint32, p []byte, f *factors, to *byte) uint32
