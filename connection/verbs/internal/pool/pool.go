// Package pool hands out pieces of registered memory, and finds the pages of a piece that a peer has not written.
package pool

import (
	"cmp"
	"slices"
)

// PageSize is the unit of a piece.
const PageSize = 4096

// RoundUp returns the bytes of the pages that hold n bytes.
func RoundUp(n int) int { return (n + PageSize - 1) / PageSize * PageSize }

// pieceSize gives even an empty piece a page, and so an offset of its own.
func pieceSize(n int) int { return RoundUp(max(n, 1)) }

// extent is a range of offsets.
type extent struct{ start, end int }

// Pool is the free parts of a range of offsets. It allocates nothing after [New], and is not safe for concurrent use.
type Pool struct {
	free []extent // in order, and none touches another
}

// New returns a pool of the offsets below size, which is a multiple of [PageSize].
func New(size int) *Pool {
	return &Pool{free: append(make([]extent, 0, size/PageSize/2+1), extent{0, size})}
}

// Take returns the lowest offset that has room for n bytes, so that light work stays in the cache.
func (p *Pool) Take(n int) (offset int, ok bool) {
	n = pieceSize(n)
	i := slices.IndexFunc(p.free, func(e extent) bool { return e.end-e.start >= n })
	if i < 0 {
		return 0, false
	}
	offset = p.free[i].start
	p.free[i].start += n
	if p.free[i].start == p.free[i].end {
		p.free = slices.Delete(p.free, i, i+1)
	}
	return offset, true
}

// Put gives back what Take has returned for n bytes.
func (p *Pool) Put(offset, n int) {
	piece := extent{offset, offset + pieceSize(n)}
	first, _ := slices.BinarySearchFunc(p.free, offset, func(e extent, at int) int { return cmp.Compare(e.start, at) })
	end := first
	if end < len(p.free) && p.free[end].start == piece.end {
		piece.end = p.free[end].end
		end++
	}
	if first > 0 && p.free[first-1].end == piece.start {
		first--
		piece.start = p.free[first].start
	}
	p.free = slices.Replace(p.free, first, end, piece)
}
