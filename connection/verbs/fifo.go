//go:build verbs

package verbs

// fifo is a queue of a fixed capacity.
type fifo[T any] struct {
	items        []T
	start, count int
}

func newFIFO[T any](capacity int) fifo[T] { return fifo[T]{items: make([]T, capacity)} }

func (f *fifo[T]) len() int    { return f.count }
func (f *fifo[T]) empty() bool { return f.count == 0 }
func (f *fifo[T]) full() bool  { return f.count == len(f.items) }
func (f *fifo[T]) first() T    { return f.items[f.start] }

func (f *fifo[T]) push(item T) {
	f.items[(f.start+f.count)%len(f.items)] = item
	f.count++
}

func (f *fifo[T]) pop() T {
	item := f.first()
	f.start = (f.start + 1) % len(f.items)
	f.count--
	return item
}
