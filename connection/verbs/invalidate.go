//go:build verbs

package verbs

import "time"

// This file is when the windows of revoked buffers are invalidated. Alone, an invalidation costs a call of C.
// And soft RoCE holds the queue up at each, until all before it has been acknowledged. So they wait for a command.

// Our choices.
const (
	// invalidationTime is the longest that a revoked window stays valid.
	invalidationTime = 100 * time.Millisecond
	// invalidationBatch is how many are worth holding the queue up for.
	invalidationBatch = 32
)

func (l *link) invalidationsAreDueLocked() bool {
	b := &l.buffers
	return l.qp.Idle() || b.revoked.len() >= invalidationBatch || b.revokedBytes >= l.cfg.Memory/4
}

// invalidateLocked adds the ops for all revoked windows.
func (l *link) invalidateLocked() {
	for !l.buffers.revoked.empty() {
		l.makeBatchRoomLocked()
		if l.err != nil {
			return
		}
		l.buffers.invalidate(l.qp)
	}
}

// planInvalidationLocked follows the revocation of a window.
func (l *link) planInvalidationLocked() {
	switch {
	case l.starved:
		l.invalidateLocked()
		l.postUnlessHeldLocked()
	case !l.timing:
		l.timing = true
		l.invalidation.Reset(invalidationTime)
	}
}

// invalidateWhenLate serves the timer, until the link ends.
func (l *link) invalidateWhenLate() {
	defer l.invalidation.Stop()
	for {
		select {
		case <-l.done:
			return
		case <-l.invalidation.C:
		}
		l.mu.Lock()
		l.timing = false
		l.invalidateLocked()
		l.postLocked()
		l.mu.Unlock()
	}
}
