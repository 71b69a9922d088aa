package crc

import (
	"math/rand/v2"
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
			check.Equal(t, f(sum, message[start:]), want)
		}
		check.Equal(t, Update(sum, message[start:]), want)
	}
}

func BenchmarkPacket(b *testing.B) {
	p := make([]byte, 4096)
	for name, f := range map[string]way{"library": byLibrary, "shifts": byShifts, "fastest": Update} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(p)))
			for b.Loop() {
				f(1, p)
			}
		})
	}
}
