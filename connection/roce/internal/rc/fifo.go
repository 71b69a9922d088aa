package rc

// fifo is a queue on a ring that grows by doubling. Its users bound its length.
type fifo[T any] struct {
	ring    []T
	head, n int
}

func (f *fifo[T]) len() int { return f.n }

// at returns the ith oldest element, which is valid until the next push.
func (f *fifo[T]) at(i int) *T { return &f.ring[(f.head+i)&(len(f.ring)-1)] }

func (f *fifo[T]) push(v T) {
	if f.n == len(f.ring) {
		ring := make([]T, max(8, 2*f.n))
		for i := range f.n {
			ring[i] = *f.at(i)
		}
		f.ring, f.head = ring, 0
	}
	f.n++
	*f.at(f.n - 1) = v
}

func (f *fifo[T]) pop() T {
	var zero T
	v := *f.at(0)
	*f.at(0) = zero
	f.head, f.n = (f.head+1)&(len(f.ring)-1), f.n-1
	return v
}

// dropNewest removes the last element pushed.
func (f *fifo[T]) dropNewest() {
	var zero T
	*f.at(f.n - 1) = zero
	f.n--
}
