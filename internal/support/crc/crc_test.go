package crc

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestEveryWayAgreesWithTheLibrary(t *testing.T) {
	message := make([]byte, 4200)
	_, _ = rand.NewChaCha8([32]byte{}).Read(message) // it never fails
	for start := range message {
		sum := byLibrary(0, message[:start])
		want := byLibrary(sum, message[start:])
		for _, f := range ways() {
			check.Equal(t, f(sum, message[start:], nil), want)
			copied := make([]byte, len(message)+1)
			check.Equal(t, f(sum, message[start:], copied[start:len(message)]), want)
			check.That(t, bytes.Equal(copied, slices.Concat(make([]byte, start), message[start:], []byte{0})),
				"the copy from %d is wrong", start)
		}
		check.Equal(t, Update(sum, message[start:]), want)
	}
}

func BenchmarkPacket(b *testing.B) {
	p := make([]byte, 4096)
	named := map[string]func(uint32, []byte) uint32{"library": byLibrary, "shifts": byShifts, "fastest": Update}
	for name, f := range named {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(p)))
			for b.Loop() {
				f(1, p)
			}
		})
	}
}
