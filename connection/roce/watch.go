package roce

import (
	"time"

	"github.com/srpinit/srpinit/internal/aio"
)

// This file lets a busy driver stand in for a queue pair's timer.

var _ aio.Timed = (*queuePair)(nil)

// stuckTime is how late the timer fires while a driver watches the deadlines. The value is our choice.
const stuckTime = 100 * time.Millisecond

func (q *queuePair) Watch() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.watchers++
}

func (q *queuePair) Unwatch() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.watchers--
	q.settleLocked()
}

func (q *queuePair) Tick(now time.Time) time.Time {
	due := q.deadline()
	if due.IsZero() || now.Before(due) {
		return due
	}
	q.expire()
	return q.deadline()
}

func (q *queuePair) deadline() time.Time {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.deadlineLocked()
}
