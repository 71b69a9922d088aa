package target

import (
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// The states of a task. It leaves the first once.
const (
	// taskQueued waits for a buffer, its data or earlier tasks.
	taskQueued int32 = iota
	taskExecuting
	// taskAborted ends without a response.
	taskAborted
	// taskAbortedByOther ends with TASK ABORTED, as its own initiator has not asked for that.
	taskAbortedByOther
)

// manageTasks answers a task management request once the tasks that it aborts have ended. One
// that is already executing ends as usual. To abort a task that does not exist is a success.
func (ch *Channel) manageTasks(tag srp.Tag, iu []byte) {
	answer := func(code srp.ResponseCode) {
		owed := ch.owed.Swap(0)
		rsp := srp.Rsp{Tag: tag, Credits: 1 + owed, HasCode: true, Code: code}
		ch.send(rsp.Append(nil))
	}
	succeed := func() { answer(srp.ResponseOK) }
	var request srp.TskMgmt
	if err := request.Parse(iu); err != nil {
		answer(srp.ResponseInvalidFields)
		return
	}
	switch disk := ch.disk(request.LUN); {
	case request.Function != srp.AbortTask && request.Function != srp.LUNReset:
		answer(srp.ResponseUnsupported)
	case disk == nil:
		answer(srp.ResponseFailed)
	case request.Function == srp.AbortTask:
		ch.abortTask(disk, request.Task, succeed)
	default:
		ch.resetDisk(disk, succeed)
	}
}

func (ch *Channel) abortTask(disk *Disk, tag srp.Tag, then func()) {
	afterTasks([]*Channel{ch}, func(t *task) bool {
		if t.disk != disk || t.cmd.Tag != tag {
			return false
		}
		t.state.CompareAndSwap(taskQueued, taskAborted)
		return true
	}, then)
}

// resetDisk aborts the disk's tasks on all channels, and calls then when they have ended.
// It waits for another channel's task only if that is writing, since its initiator may be gone.
func (ch *Channel) resetDisk(disk *Disk, then func()) {
	for _, l := range disk.listeners() {
		l.pending.raise(attentionReset)
	}
	afterTasks(disk.users.list(), func(t *task) bool {
		if t.ch != ch || t.disk != disk {
			return t.abortForOther(disk)
		}
		t.state.CompareAndSwap(taskQueued, taskAborted)
		return true
	}, then)
}

// abortForOther aborts t, if it is on disk and has not begun, because another initiator has asked for that.
// It reports whether t is writing to the disk, so that the other initiator must wait for it.
func (t *task) abortForOther(disk *Disk) bool {
	if t.disk != disk {
		return false
	}
	t.state.CompareAndSwap(taskQueued, taskAbortedByOther)
	return t.writes(disk)
}

// endAborted ends a task that was aborted before it executed.
func (t *task) endAborted() {
	if t.state.Load() == taskAbortedByOther {
		t.rsp.Status = scsi.TaskAborted
		t.finish(nil)
		return
	}
	t.ch.owed.Add(1)
	t.release()
}
