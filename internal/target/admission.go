package target

import (
	"slices"
	"sync"
)

// Our choices.
const (
	// dataBudget keeps a channel's buffers in the cache: enough to fill one while another is sent.
	dataBudget = 2 << 20
	// maxTasks is far above any credit limit. A channel that has more is told TASK SET FULL.
	maxTasks = 2048
)

// admission bounds what one channel holds. Tasks wait their turn for a buffer, in order.
type admission struct {
	mu      sync.Mutex
	tasks   []*task // in no order
	held    int64
	waiting []*task
}

// enter starts t now or later, and reports whether there was room for it.
func (a *admission) enter(t *task) bool {
	a.mu.Lock()
	if len(a.tasks) == maxTasks {
		a.mu.Unlock()
		return false
	}
	t.index = len(a.tasks)
	t.admitted = true
	a.tasks = append(a.tasks, t)
	a.waiting = append(a.waiting, t)
	a.startAndUnlock()
	return true
}

// leave gives back what a finished task held, and tells those who wait for it.
func (a *admission) leave(t *task) {
	a.mu.Lock()
	last := a.tasks[len(a.tasks)-1]
	a.tasks[t.index] = last
	last.index = t.index
	a.tasks = a.tasks[:len(a.tasks)-1]
	a.held -= t.cmd.DataLen()
	watchers := t.watchers
	t.watchers = nil
	a.startAndUnlock()
	for _, c := range watchers {
		c.done()
	}
}

// watch adds the chosen tasks to c.
func (a *admission) watch(choose func(*task) bool, c *countdown) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, t := range a.tasks {
		if choose(t) {
			c.left.Add(1)
			t.watchers = append(t.watchers, c)
		}
	}
}

// startAndUnlock runs the waiting tasks that fit the budget, and releases the lock.
func (a *admission) startAndUnlock() {
	defer a.mu.Unlock()
	for len(a.waiting) > 0 && a.held < dataBudget {
		t := a.waiting[0]
		a.waiting = slices.Delete(a.waiting, 0, 1)
		a.held += t.cmd.DataLen()
		a.mu.Unlock()
		t.run()
		a.mu.Lock()
	}
}
