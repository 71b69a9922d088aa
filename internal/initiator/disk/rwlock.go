package disk

import (
	"context"
	"math"

	"golang.org/x/sync/semaphore"
)

// rwLock is a lock that may be held across I/O. Unlike a wait for a
// sync.RWMutex, a wait for it lets the clock of a simulation advance.
type rwLock struct{ weights *semaphore.Weighted }

const exclusive = math.MaxInt32

func newRWLock() rwLock { return rwLock{semaphore.NewWeighted(exclusive)} }

// Lock and RLock ignore the error of Acquire, which fails only when its context ends.
func (l rwLock) Lock()    { _ = l.weights.Acquire(context.Background(), exclusive) }
func (l rwLock) RLock()   { _ = l.weights.Acquire(context.Background(), 1) }
func (l rwLock) Unlock()  { l.weights.Release(exclusive) }
func (l rwLock) RUnlock() { l.weights.Release(1) }

func (l rwLock) TryRLock() bool { return l.weights.TryAcquire(1) }

// LockWithin and RLockWithin give up when ctx ends.
func (l rwLock) LockWithin(ctx context.Context) error  { return l.acquire(ctx, exclusive) }
func (l rwLock) RLockWithin(ctx context.Context) error { return l.acquire(ctx, 1) }

func (l rwLock) acquire(ctx context.Context, weight int64) error {
	if err := l.weights.Acquire(ctx, weight); err != nil {
		return context.Cause(ctx)
	}
	return nil
}
