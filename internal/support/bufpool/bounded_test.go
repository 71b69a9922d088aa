package bufpool

import (
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestStallsAtTheHighMarkAndResumesAtTheLow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewBounded(4096)
		lent := make(chan *Buffer, 9)
		get := func(n int) {
			go func() {
				b, _ := p.Get(t.Context(), n)
				lent <- b
			}()
			synctest.Wait()
		}
		put := func() {
			p.Put(<-lent)
			synctest.Wait()
			check.That(t, p.lent+p.kept <= 4096 || p.kept == 0, "it holds %d and %d bytes", p.lent, p.kept)
		}
		for range 5 {
			get(1000)
		}
		check.Equal(t, len(lent), 4)
		put()
		check.Equal(t, len(lent), 3) // there would be room
		put()
		check.Equal(t, len(lent), 3)

		get(1 << 20)
		put()
		put()
		check.Equal(t, len(lent), 1)
		put()
		check.Equal(t, p.lent, 1<<20)
		put()
		check.Equal(t, p.kept, 0)
	})
}

func TestSteadyWorkAllocatesNothing(t *testing.T) {
	p := NewBounded(4096)
	allocations := testing.AllocsPerRun(10, func() {
		b, _ := p.Get(t.Context(), 1000)
		p.Put(b)
		runtime.GC()
	})
	check.Equal(t, allocations, 0)
}
