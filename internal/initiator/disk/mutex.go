package disk

import "context"

// mutex is a lock that may be held across I/O. Unlike a wait for a
// sync.Mutex, a wait for it lets the clock of a simulation advance.
type mutex chan struct{}

func newMutex() mutex { return make(mutex, 1) }

// Lock gives up when ctx ends.
func (m mutex) Lock(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (m mutex) Unlock() { <-m }
