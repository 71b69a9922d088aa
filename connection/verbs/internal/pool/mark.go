package pool

import (
	"encoding/binary"
	"math/rand/v2"
)

// Mark is a random value at the end of each page of a buffer that a peer is to write. An adapter does not say which
// bytes have arrived, but a page that still has the mark was not written to its end. The peer cannot read the mark.
type Mark uint64

const markSize = 8

// NewMark marks buf. One of less than 8 bytes is cleared instead.
func NewMark(buf []byte) Mark {
	if len(buf) < markSize {
		clear(buf)
		return 0
	}
	m := rand.Uint64()
	for end := 0; end < len(buf); {
		end = pageEnd(buf, end)
		binary.NativeEndian.PutUint64(buf[end-markSize:], m)
	}
	return Mark(m)
}

// Written returns how many leading bytes of buf count as written. The peer's claim decides only within a page that
// it does not claim to have filled.
func (m Mark) Written(buf []byte, claimed int) int {
	if len(buf) < markSize {
		return claimed
	}
	for start, end := 0, 0; start < len(buf); start = end {
		end = pageEnd(buf, start)
		switch {
		case binary.NativeEndian.Uint64(buf[end-markSize:]) != uint64(m):
		case claimed >= end:
			return start
		default:
			return max(start, claimed)
		}
	}
	return len(buf)
}

// pageEnd returns the end of the page at start. A remainder that is too short for a mark belongs to that page.
func pageEnd(buf []byte, start int) int {
	if len(buf)-start < PageSize+markSize {
		return len(buf)
	}
	return start + PageSize
}
