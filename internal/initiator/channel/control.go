package channel

import (
	"context"
	"errors"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// ErrResetRefused says that the target does not do a LUN RESET.
var ErrResetRefused = errors.New("the target refuses LUN RESET")

// sendPoll is our choice. A command is normally sent within microseconds of its admission.
const sendPoll = time.Millisecond

// admitControl gives c one of the slots and credits that I/O leaves free.
// It never waits, and returns false if there are none.
func (ch *Channel) admitControl(c *Command) bool {
	c.prepare(false)
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.err != nil || ch.credits < 1 || len(ch.free) == 0 {
		return false
	}
	ch.occupyLocked(c)
	return true
}

// probe sends TEST UNIT READY, so that the transport has something to retransmit and can notice a dead peer.
// Any response will do. It returns nil if there was no room for the command.
func (ch *Channel) probe() *Command {
	c := &Command{LUN: ch.cfg.Nexus.ProbeLUN(), Task: Task{CDB: scsi.CDB{byte(scsi.OpTestUnitReady)}}}
	admitted := ch.admitControl(c)
	if !admitted {
		return nil
	}
	ch.send(ch.encode(c))
	return c
}

// abort ends the command that w waits for, with ABORT TASK and then, if that is allowed, LUN RESET.
// It reports whether the command has ended.
func (ch *Channel) abort(w wait) bool {
	release := ch.holdIO() // a reset may or may not abort a command that is sent meanwhile
	defer release()
	abortTask := srp.TskMgmt{LUN: w.lun, Function: srp.AbortTask, Task: w.tag}
	aborted := ch.manage(abortTask, func(c *Command) bool { return c.cmd.Tag == w.tag })
	if aborted {
		return true
	}
	if !ch.isOutstanding(w.tag) { // it has ended by itself, which fails the abort
		return true
	}
	if !ch.cfg.Nexus.MayReset(w.lun) {
		return false
	}
	reset := srp.TskMgmt{LUN: w.lun, Function: srp.LUNReset}
	return ch.manage(reset, func(c *Command) bool { return c.LUN == w.lun })
}

func (ch *Channel) isOutstanding(tag srp.Tag) bool {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	c := ch.slots[tag&(1<<slotBits-1)]
	return c != nil && c.cmd.Tag == tag
}

// holdIO keeps further commands back until release is called. It returns once those before have been sent,
// since a target confirms the abort of a command that it has not yet seen, and then runs that.
func (ch *Channel) holdIO() (release func()) {
	ch.mu.Lock()
	ch.holds++
	ch.mu.Unlock()
	for ch.unsent.Load() > 0 {
		time.Sleep(sendPoll)
	}
	return func() {
		ch.mu.Lock()
		defer ch.mu.Unlock()
		ch.holds--
		ch.room.Broadcast()
	}
}

// manage runs one task management request, and reports whether it succeeded.
// If so, it fails the commands that aborted selects, as those get no response.
func (ch *Channel) manage(request srp.TskMgmt, aborted func(*Command) bool) bool {
	c := new(Command)
	admitted := ch.admitControl(c)
	if !admitted {
		return false
	}
	ch.sendManagement(c, request)
	select {
	case <-c.done:
		if c.Outcome.Err != nil || !c.Outcome.coded {
			return false
		}
	case <-time.After(ch.cfg.AbortTimeout):
		return false
	case <-ch.conn.Done():
		return false
	}
	ch.failAborted(aborted)
	return true
}

func (ch *Channel) sendManagement(c *Command, request srp.TskMgmt) {
	ch.cfg.Counters.Aborts.Add(1)
	request.Tag = c.cmd.Tag
	ch.send(request.Append(nil), nil)
}

// failAborted ends the commands that task management has aborted, as they get no response.
func (ch *Channel) failAborted(aborted func(*Command) bool) {
	ch.mu.Lock()
	lost := ch.dropLocked(nil, aborted)
	ch.mu.Unlock()
	finishAll(lost)
}

// Reset sends one LUN RESET. It has a command's timeout, because it waits for writes that may be slow.
// The unit's commands on other channels may get no response, so there should be none.
func (ch *Channel) Reset(ctx context.Context, lun scsi.LUN) error {
	c := &Command{LUN: lun}
	c.prepare(false)
	if err := ch.admit(ctx, c); err != nil {
		return err
	}
	ch.unsent.Add(-1)
	release := ch.holdIO() // a reset may or may not abort a command that is sent meanwhile
	defer release()
	ch.sendManagement(c, srp.TskMgmt{LUN: lun, Function: srp.LUNReset})
	select {
	case <-c.done:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	o := &c.Outcome
	_, refused := errors.AsType[responseError](o.Err)
	if refused || o.Err == nil && !o.coded {
		return ErrResetRefused
	}
	if o.Err != nil {
		return o.Err
	}
	ch.failAborted(func(other *Command) bool { return other.LUN == lun })
	return nil
}
