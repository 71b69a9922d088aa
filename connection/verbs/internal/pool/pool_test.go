package pool

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The model is a flag for each page.
func TestPoolAgainstAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const pages = 24
		type piece struct{ offset, n int }
		p, capacity := New(pages*PageSize), pages/2+1
		var used [pages]bool
		var taken []piece
		pagesOf := func(p piece) []bool { return used[p.offset/PageSize:][:pieceSize(p.n)/PageSize] }
		set := func(p piece, to bool) { copy(pagesOf(p), slices.Repeat([]bool{to}, pages)) }
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				want := piece{0, rapid.IntRange(0, 4*PageSize).Draw(t, "n")}
				fits := func() bool { return want.offset+pieceSize(want.n) <= pages*PageSize }
				for fits() && slices.Contains(pagesOf(want), true) {
					want.offset += PageSize
				}
				offset, ok := p.Take(want.n)
				check.Equal(t, ok, fits())
				if ok {
					check.Equal(t, offset, want.offset)
					set(want, true)
					taken = append(taken, want)
				}
			},
			"put": func(t *rapid.T) {
				if len(taken) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(taken)-1).Draw(t, "piece")
				p.Put(taken[i].offset, taken[i].n)
				set(taken[i], false)
				taken = slices.Delete(taken, i, i+1)
			},
			"": func(t *rapid.T) { check.Equal(t, cap(p.free), capacity) },
		})
	})
}

func TestMarkBoundsWhatAPeerHasWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		buf := make([]byte, rapid.IntRange(markSize, 3*PageSize+2*markSize).Draw(t, "size"))
		mark := NewMark(buf)
		written := rapid.IntRange(0, len(buf)).Draw(t, "written")
		clear(buf[:written])
		honest := mark.Written(buf, written)
		check.That(t, honest >= written, "only %d of an honest claim count", honest)
		// A write that ends within a mark destroys it, and so counts to the end of that page.
		lying := mark.Written(buf, len(buf))
		check.That(t, lying < written+markSize, "%d of a false claim count", lying)
	})
}
