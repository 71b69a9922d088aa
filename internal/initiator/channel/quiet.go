package channel

import (
	"context"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// drainTime is our choice. It lets a target run the commands that it had received, but not read.
const drainTime = 100 * time.Millisecond

// Quiet is the moment from which nothing that was sent on an old channel can still reach the target's queue.
// Only a barrier that is sent after it covers that channel's commands. A nil Quiet has been reached.
type Quiet struct {
	closed chan struct{}

	mu sync.Mutex
	at time.Time
}

// NewQuiet is for a channel on which nothing is sent from now on.
func NewQuiet(packetLifetime time.Duration) *Quiet {
	return &Quiet{closed: make(chan struct{}), at: time.Now().Add(packetLifetime + drainTime)}
}

// NoteClosed says that the target has closed the channel, so that packets on their way no longer matter.
func (q *Quiet) NoteClosed() {
	if q == nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	select {
	case <-q.closed:
		return
	default:
	}
	if sooner := time.Now().Add(drainTime); sooner.Before(q.at) {
		q.at = sooner
	}
	close(q.closed)
}

func (q *Quiet) left() time.Duration {
	q.mu.Lock()
	defer q.mu.Unlock()
	return time.Until(q.at)
}

// Reached reports whether the moment has come.
func (q *Quiet) Reached() bool { return q == nil || q.left() <= 0 }

// Wait returns when the moment has come, or ctx has ended.
func (q *Quiet) Wait(ctx context.Context) error {
	if q.Reached() {
		return nil
	}
	select {
	case <-q.closed:
		ctxtime.Sleep(ctx, q.left())
	case <-time.After(q.left()):
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}
