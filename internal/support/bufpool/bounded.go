package bufpool

import (
	"context"
	"math/bits"
	"sync"
)

// Bounded lends buffers up to a high-water mark. From there it lends none until its borrowers are
// down to half of that. It keeps what comes back, so steady work allocates nothing and needs no collector.
type Bounded struct {
	high int

	mu         sync.Mutex
	lent, kept int
	free       [bits.UintSize][]*Buffer
	stalled    chan struct{} // closed at the low mark; nil while it lends
}

// NewBounded returns a pool of high bytes. A larger buffer is lent when no other is.
func NewBounded(high int) *Bounded { return &Bounded{high: high} }

// Get waits for a buffer of length n.
func (p *Bounded) Get(ctx context.Context, n int) (*Buffer, error) {
	for {
		b, stalled := p.try(n)
		if b != nil {
			return b, nil
		}
		select {
		case <-stalled:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// TryGet returns nil where Get would wait.
func (p *Bounded) TryGet(n int) *Buffer {
	b, _ := p.try(n)
	return b
}

// try returns a buffer, or else a channel that is closed when the pool lends again.
func (p *Bounded) try(n int) (b *Buffer, stalled chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := class(n)
	if p.stalled == nil && p.lent > 0 && p.lent+1<<c > p.high {
		p.stalled = make(chan struct{})
	}
	if p.stalled != nil {
		return nil, p.stalled
	}
	p.lent += 1 << c
	if len(p.free[c]) > 0 {
		b = p.popLocked(c)
	} else {
		p.trimLocked()
		b = &Buffer{make([]byte, 1<<c)}
	}
	b.B = b.B[:n]
	return b, nil
}

func (p *Bounded) popLocked(c int) *Buffer {
	last := len(p.free[c]) - 1
	b := p.free[c][last]
	p.free[c][last] = nil
	p.free[c] = p.free[c][:last]
	p.kept -= 1 << c
	return b
}

// trimLocked drops free buffers, the largest first, until all fit below the mark.
func (p *Bounded) trimLocked() {
	for c := len(p.free) - 1; p.kept > 0 && p.lent+p.kept > p.high; {
		if len(p.free[c]) == 0 {
			c--
		} else {
			p.popLocked(c)
		}
	}
}

// Put gives b back.
func (p *Bounded) Put(b *Buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := class(cap(b.B))
	p.free[c] = append(p.free[c], b)
	p.lent -= 1 << c
	p.kept += 1 << c
	p.trimLocked()
	if p.stalled != nil && p.lent <= p.high/2 {
		close(p.stalled)
		p.stalled = nil
	}
}
