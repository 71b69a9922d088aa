package disk

import (
	"context"
	"slices"
	"sync"
)

// blockLock keeps other writes off a block while that is read, changed in part and written back.
// Writes of whole blocks share it. Nothing waits for blocks that it does not touch.
type blockLock struct {
	mu sync.Mutex
	// exclusive has the claims that still wait for shared ones too, so that new writes cannot starve them.
	shared, exclusive []span
	// released is closed at the next release. It is nil while nobody waits.
	released chan struct{}
}

func (l *blockLock) tryShare(blocks span) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if slices.ContainsFunc(l.exclusive, blocks.overlaps) {
		return false
	}
	l.shared = append(l.shared, blocks)
	return true
}

// share fails only when ctx ends.
func (l *blockLock) share(ctx context.Context, blocks span) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.awaitFree(ctx, &l.exclusive, blocks); err != nil {
		return err
	}
	l.shared = append(l.shared, blocks)
	return nil
}

func (l *blockLock) unshare(blocks span) { l.release(&l.shared, blocks) }

func (l *blockLock) lock(blocks span) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.awaitFree(context.Background(), &l.exclusive, blocks) // that context never ends
	l.exclusive = append(l.exclusive, blocks)
	_ = l.awaitFree(context.Background(), &l.shared, blocks)
}

func (l *blockLock) unlock(blocks span) { l.release(&l.exclusive, blocks) }

// awaitFree waits until no claim overlaps blocks. It is called with mu held, and unlocks that while it waits.
func (l *blockLock) awaitFree(ctx context.Context, claims *[]span, blocks span) error {
	for slices.ContainsFunc(*claims, blocks.overlaps) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if l.released == nil {
			l.released = make(chan struct{})
		}
		released := l.released
		l.mu.Unlock()
		select {
		case <-released:
		case <-ctx.Done():
		}
		l.mu.Lock()
	}
	return nil
}

func (l *blockLock) release(claims *[]span, blocks span) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(*claims, blocks)
	*claims = slices.Delete(*claims, i, i+1)
	if l.released != nil {
		close(l.released)
		l.released = nil
	}
}
