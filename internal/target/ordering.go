package target

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// users is the channels that may have tasks on a disk, the oldest first.
// A closed channel stays until its last task has ended.
type users struct {
	mu       sync.Mutex
	channels []*Channel
}

func (u *users) add(ch *Channel) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if !slices.Contains(u.channels, ch) {
		u.channels = append(u.channels, ch)
	}
}

func (u *users) remove(ch *Channel) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.channels = slices.DeleteFunc(u.channels, func(each *Channel) bool { return each == ch })
}

func (u *users) list() []*Channel {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.channels)
}

// oldest returns the first channel of a nexus, or nil.
func (u *users) oldest(n nexus) (first *Channel) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, ch := range u.channels {
		if ch.nexus() == n && (first == nil || ch.arrival < first.arrival) {
			first = ch
		}
	}
	return first
}

// countdown calls then when a set of tasks has ended. It starts at 1, so that it cannot end while tasks are added.
type countdown struct {
	left atomic.Int32
	then func()
}

// afterTasks runs then, on any goroutine, when the chosen tasks of some channels have ended.
// choose runs under a channel's lock.
func afterTasks(channels []*Channel, choose func(*task) bool, then func()) {
	c := &countdown{then: then}
	c.left.Store(1)
	for _, ch := range channels {
		ch.admission.watch(choose, c)
	}
	c.done()
}

func (c *countdown) done() {
	left := c.left.Add(-1)
	if left == 0 {
		c.then()
	}
}

// awaited returns the channels whose writes must end before t runs.
func (t *task) awaited() []*Channel {
	emulation := t.ch.emulation()
	switch {
	case t.disk == nil:
		return nil
	case emulation == SCST && t.cmd.CDB.Opcode() == scsi.OpLogSelect:
		return t.disk.users.list()
	case !t.cmd.Ordered:
		return nil
	case emulation == Native || emulation == LIO:
		return t.disk.users.list()
	}
	return []*Channel{t.ch}
}

// executeInOrder executes t, if need be after the writes that the disk has begun. One that
// is still fetching its data is not waited for, as its initiator may never send that.
func (t *task) executeInOrder() {
	channels := t.awaited()
	if channels == nil {
		t.execute()
		return
	}
	disk := t.disk
	afterTasks(channels, func(other *task) bool { return other.writes(disk) }, t.execute)
}

// writes reports whether t has begun to change d, and so can no longer be aborted.
func (t *task) writes(d *Disk) bool {
	return t.disk == d && t.cmd.Out && t.state.Load() == taskExecuting
}
