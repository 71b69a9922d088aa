package nbd

import (
	"slices"
	"sync"
	"sync/atomic"
)

// order runs overlapping changes to one export as they arrived. NBD leaves that to each client,
// but a client that has died cannot keep its last write from landing on top of its successor's.
type order struct {
	used    atomic.Bool
	mu      sync.Mutex
	changes []*change
}

// change is a write, a trim or a write of zeroes that is queued or running.
type change struct {
	start, end uint64
	done       chan struct{}
	after      []chan struct{}
}

// join queues a change to a range behind those that overlap it. The caller must wait, make the change, and leave.
func (o *order) join(offset uint64, length uint32) *change {
	c := &change{start: offset, end: offset + uint64(length), done: make(chan struct{})}
	o.used.Store(true)
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, earlier := range o.changes {
		if earlier.start < c.end && c.start < earlier.end {
			c.after = append(c.after, earlier.done)
		}
	}
	o.changes = append(o.changes, c)
	return c
}

// first reports whether no earlier change overlaps c, so that it need not wait.
func (c *change) first() bool { return len(c.after) == 0 }

// wait returns when the earlier changes that overlap c have ended.
func (c *change) wait() {
	for _, done := range c.after {
		<-done
	}
}

// leave ends a change, and lets those behind it run.
func (o *order) leave(c *change) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.changes = slices.DeleteFunc(o.changes, func(other *change) bool { return other == c })
	close(c.done)
}
