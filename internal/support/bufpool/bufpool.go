// Package bufpool recycles byte buffers in power-of-two sizes. Callers bound how many they hold.
package bufpool

import (
	"math/bits"
	"sync"
)

// Buffer is borrowed memory. B holds whatever its last user left there.
type Buffer struct {
	B []byte
}

var pools [bits.UintSize]sync.Pool

func class(n int) int { return bits.Len(uint(max(n, 64) - 1)) }

// Get borrows a buffer of length n.
func Get(n int) *Buffer {
	c := class(n)
	b, ok := pools[c].Get().(*Buffer)
	if !ok {
		b = &Buffer{make([]byte, 1<<c)}
	}
	b.B = b.B[:n]
	return b
}

// Put gives b back. It accepts nil.
func (b *Buffer) Put() {
	if b != nil {
		pools[class(cap(b.B))].Put(b)
	}
}
