package target

import "sync"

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
	tasks   int
	held    int64
	waiting []*task
}

// enter starts t now or later, and reports whether there was room for it.
func (a *admission) enter(t *task) bool {
	a.mu.Lock()
	if a.tasks == maxTasks {
		a.mu.Unlock()
		return false
	}
	a.tasks++
	t.admitted, a.waiting = true, append(a.waiting, t)
	a.startAndUnlock()
	return true
}

// leave gives back what a finished task held.
func (a *admission) leave(t *task) {
	a.mu.Lock()
	a.tasks--
	a.held -= t.cmd.DataLen()
	a.startAndUnlock()
}

func (a *admission) startAndUnlock() {
	defer a.mu.Unlock()
	for len(a.waiting) > 0 && a.held < dataBudget {
		t := a.waiting[0]
		a.waiting = a.waiting[:copy(a.waiting, a.waiting[1:])]
		a.held += t.cmd.DataLen()
		a.mu.Unlock()
		t.run()
		a.mu.Lock()
	}
}
