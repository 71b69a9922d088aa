package channel

import (
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// stallTime is our choice, and far above the latency of a disk that works.
const stallTime = 5 * time.Second

// wait is something that a channel waits for. Its zero value is nothing.
type wait struct {
	// issue numbers a command or, if credit is set, the one that cannot be sent.
	issue  uint64
	tag    srp.Tag
	lun    scsi.LUN
	op     scsi.Opcode
	credit bool
	// timeout is the command's own, if it has one.
	timeout time.Duration
}

func (c *Command) wait() wait {
	return wait{issue: c.number(), tag: c.cmd.Tag, lun: c.LUN, op: c.CDB.Opcode(), timeout: c.Timeout}
}

// watcher is the state of [Channel.Watch].
type watcher struct {
	*Channel
	// checked is the time of the last round, and lastHeard that of the last IU, at the earliest.
	checked, lastHeard time.Time
	// busySince is when commands were first seen outstanding. It is zero while there are none.
	busySince time.Time
	// longest has been the longest wait since then.
	longest, stalled wait
	since            time.Time
	lastProbe        *Command
}

// Watch sends probes and times commands out, until the channel has ended. A command's time runs
// only once it is the oldest, so that a long queue on a slow path is not taken for silence.
func (ch *Channel) Watch() {
	now := time.Now()
	w := watcher{Channel: ch, checked: now, lastHeard: now, since: now}
	tick := time.NewTimer(w.plan(false))
	defer tick.Stop()
	for {
		roused := false
		select {
		case <-ch.conn.Done():
			ch.End(ch.conn.Err())
			return
		case <-ch.wake:
			roused = true
		case <-tick.C:
		}
		w.keepAlive()
		w.checkWaits()
		w.checked = time.Now()
		tick.Reset(w.plan(roused))
	}
}

// rouseLocked makes Watch plan its next round again.
func (ch *Channel) rouseLocked() {
	ch.dozing = false
	select {
	case ch.wake <- struct{}{}:
	default:
	}
}

func (w *watcher) probing() bool { return w.lastProbe != nil && len(w.lastProbe.done) == 0 }

// keepAlive sends a probe if the target has been silent for too long.
func (w *watcher) keepAlive() {
	received := w.heard.Swap(false)
	if received {
		w.lastHeard = w.checked
		return
	}
	silence := time.Since(w.lastHeard)
	waited := !w.busySince.IsZero() && min(silence, time.Since(w.busySince)) >= w.cfg.BusyKeepalive
	if w.cfg.Keepalive > 0 && (silence >= w.cfg.Keepalive || waited) && !w.probing() {
		w.lastProbe = w.probe()
	}
}

// checkWaits reports a stall, and ends a wait that has lasted too long.
func (w *watcher) checkWaits() {
	longest, overdue := w.waits()
	timeout := w.cfg.CommandTimeout
	switch waited := time.Since(w.since); {
	case overdue != wait{}:
		w.timeOut(overdue, overdue.timeout)
	case longest != w.longest || longest == wait{}:
		w.longest, w.since = longest, time.Now()
	case waited >= timeout:
		w.timeOut(longest, timeout)
	case longest != w.stalled && waited >= min(stallTime, timeout/2):
		w.stalled = longest
		w.cfg.Nexus.NoteStall()
	}
}

// waits returns the oldest command without a timeout of its own or, if there is none, any wait for a credit.
// It also returns a command whose own timeout has passed.
func (ch *Channel) waits() (longest, overdue wait) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.waiting > 0 && ch.credits < 1 {
		longest = wait{issue: ch.issued + 1, credit: true}
	}
	for _, c := range ch.slots {
		switch {
		case c == nil:
		case c.Timeout > 0:
			if time.Until(c.deadline) <= 0 {
				overdue = c.wait()
			}
		case longest.issue == 0 || c.number() < longest.issue:
			longest = c.wait()
		}
	}
	return longest, overdue
}

// timeOut ends a wait: by task management if it can, and otherwise by ending the channel.
func (ch *Channel) timeOut(w wait, limit time.Duration) {
	if w.credit {
		ch.End(fmt.Errorf("%w with a credit within %v", ErrTimeout, limit))
		return
	}
	if ch.cfg.AbortTimeout > 0 {
		ended := ch.abort(w)
		if ended {
			return
		}
	}
	ch.End(fmt.Errorf("%w to %v within %v", ErrTimeout, w.op, limit))
}

// plan returns how long Watch may sleep. These wake-ups are an idle channel's whole cost.
// A round that a command has caused counts as busy, or each command of a light load would cause one.
func (w *watcher) plan(roused bool) time.Duration {
	pause := w.cfg.CommandTimeout / 32
	if keepalive := w.cfg.Keepalive; keepalive > 0 {
		pause = min(pause, max(keepalive-time.Since(w.lastHeard), keepalive/4))
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	busy := roused
	for _, c := range w.slots {
		if c == nil || c == w.lastProbe {
			continue
		}
		busy = true
		if c.Timeout > 0 {
			pause = min(pause, time.Until(c.deadline))
		}
	}
	switch {
	case w.cfg.BusyKeepalive >= w.cfg.Keepalive:
	case busy:
		pause = min(pause, w.cfg.BusyKeepalive/2)
		if w.busySince.IsZero() {
			w.busySince = time.Now()
		}
	default:
		w.dozing, w.busySince = true, time.Time{}
	}
	return max(pause, time.Millisecond)
}
