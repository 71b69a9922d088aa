package disk

import (
	"context"

	"golang.org/x/sync/semaphore"
)

// mutex is a lock that may be held across I/O. Unlike a wait for a
// sync.Mutex, a wait for it lets the clock of a simulation advance.
type mutex struct{ weight *semaphore.Weighted }

func newMutex() mutex { return mutex{semaphore.NewWeighted(1)} }

// Lock gives up when ctx ends.
func (m mutex) Lock(ctx context.Context) error {
	if err := m.weight.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	return nil
}

func (m mutex) Unlock() { m.weight.Release(1) }
