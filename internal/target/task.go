package target

import (
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// maxTransfer is our choice: what Linux's initiator sends by default, with room to spare.
const maxTransfer = 4 << 20

// task moves one command's data and sends its response.
type task struct {
	ch       *Channel
	cmd      srp.Cmd
	rsp      srp.Rsp
	buf      *bufpool.Buffer
	disk     *Disk // nil if the LUN has none
	state    atomic.Int32
	admitted bool

	// Guarded by the channel's admission.
	index    int
	watchers []*countdown

	// pending counts the RDMA operations in flight, plus one while they are being posted. At 0, then is called.
	pending atomic.Int32
	failed  atomic.Bool
	then    func(*task)
	settled func(error) // settle, bound once
	iu      []byte
}

var tasks sync.Pool

func newTask(ch *Channel) *task {
	t, ok := tasks.Get().(*task)
	if !ok {
		t = new(task)
		t.settled = t.settle
	}
	t.ch, t.buf, t.admitted = ch, nil, false
	t.failed.Store(false)
	t.state.Store(taskQueued)
	return t
}

func (t *task) release() {
	t.buf.Put()
	if t.admitted {
		t.ch.admission.leave(t)
	}
	tasks.Put(t)
}

func (t *task) start(tag srp.Tag, iu []byte) {
	t.rsp = srp.Rsp{Tag: tag, Credits: 1}
	immediate, ok := t.parse(iu)
	if !ok {
		t.rsp.HasCode, t.rsp.Code = true, srp.ResponseInvalidFields
		t.finish(nil)
		return
	}
	if t.cmd.DataLen() > maxTransfer {
		t.finish(invalidField)
		return
	}
	if t.cmd.Format == srp.FormatImmediate {
		t.buf = bufpool.Get(len(immediate))
		copy(t.buf.B, immediate)
	}
	t.disk = t.ch.disk(t.cmd.LUN)
	admitted := t.ch.admission.enter(t)
	if !admitted {
		t.rsp.Status = scsi.TaskSetFull
		t.finish(nil)
	}
}

// run fetches the command's data, if need be, and executes it.
func (t *task) run() {
	if t.ch.Err() != nil { // a write must not outlive its channel
		t.release()
		return
	}
	if t.state.Load() != taskQueued {
		t.endAborted()
		return
	}
	if t.buf == nil {
		t.buf = bufpool.Get(int(t.cmd.DataLen()))
	}
	if t.cmd.Out && t.cmd.Format != srp.FormatImmediate {
		t.move(t.buf.B, (*task).executeInOrder)
		t.settle(nil)
		return
	}
	t.executeInOrder()
}

func (t *task) parse(iu []byte) (immediate []byte, ok bool) {
	if err := t.cmd.Parse(iu); err != nil {
		return nil, false
	}
	if t.cmd.Format != srp.FormatImmediate {
		return nil, true
	}
	start := int64(t.ch.Login.ImmediateOffset)
	if end := start + t.cmd.DataLen(); t.ch.Login.Immediate && end <= int64(len(iu)) {
		return iu[start:end], true
	}
	return nil, false
}

// move starts the RDMA between data and the command's buffers. The caller must then call settle.
func (t *task) move(data []byte, then func(*task)) {
	t.then = then
	t.pending.Store(1)
	for _, d := range t.cmd.Buffers {
		part := data[:min(len(data), int(d.Len))]
		data = data[len(part):]
		if len(part) == 0 {
			continue
		}
		t.pending.Add(1)
		var err error
		if t.cmd.Out {
			err = t.ch.Read(connection.Region(d), part, t.settled)
		} else {
			err = t.ch.Write(connection.Region(d), part, t.settled)
		}
		if err != nil {
			t.ch.Abort(err)
			t.settle(err)
		}
	}
}

// settle counts one RDMA operation as ended. After the last, the task goes on or, if one has failed, is released.
func (t *task) settle(err error) {
	if err != nil {
		t.failed.Store(true)
	}
	pending := t.pending.Add(-1)
	switch {
	case pending > 0:
	case t.failed.Load():
		t.release()
	default:
		t.then(t)
	}
}

// finish ends a command that returns no data.
func (t *task) finish(sense *scsi.Sense) {
	t.respond(0, sense)
	t.release()
}

// respond sends the response to a command that needed n bytes of its buffer.
func (t *task) respond(n int, sense *scsi.Sense) {
	if sense != nil {
		t.rsp.Status, t.rsp.Sense = scsi.CheckCondition, sense.Append(nil)
	}
	if residual := srp.Residual(t.cmd.DataLen() - int64(n)); t.cmd.Out {
		t.rsp.Out = residual
	} else {
		t.rsp.In = residual
	}
	if amend := t.ch.t.cfg.Amend; amend != nil {
		amend(&t.cmd, &t.rsp)
	}
	t.iu = t.rsp.Append(t.iu[:0])
	t.ch.send(t.iu)
}

// reply ends a command with as much of data as fits its buffers. It keeps data until the task is released.
func (t *task) reply(data []byte) {
	if t.cmd.Out {
		t.finish(invalidField)
		return
	}
	t.move(data, (*task).release)
	t.respond(len(data), nil) // the connection keeps it behind the data
	t.settle(nil)
}
