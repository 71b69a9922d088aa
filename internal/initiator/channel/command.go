package channel

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// commandLoad is our choice: the bytes that take about as long as a command without any.
const commandLoad = 16 << 10

// Task is a SCSI command and its buffer.
type Task struct {
	CDB scsi.CDB
	// ExtraCDB is the rest of a long CDB.
	ExtraCDB []byte
	Data     []byte
	// Out says that Data goes to the target.
	Out     bool
	Ordered bool
	// Timeout, if set, replaces [Config.CommandTimeout], and runs from when the command is sent.
	Timeout time.Duration
}

// Owner follows a command. Admit and Record run under the channel's lock. No method may block.
type Owner interface {
	// Admit is the last step before the command is sent. An error keeps it back.
	Admit() error
	// Record follows each Admit that has succeeded, when the command has its outcome and its key is revoked.
	Record()
	// Finish follows Record for a command of [Channel.Start]. It may start another.
	Finish()
}

// Command is one issue of a task. It may be used again once it has finished.
type Command struct {
	Task
	LUN scsi.LUN
	// Owner may be nil for [Channel.Do].
	Owner   Owner
	Outcome Outcome

	// The channel's lock guards the rest while the command has a slot.
	cmd      srp.Cmd
	buffer   [1]ib.RETH
	iu       []byte
	deadline time.Time     // zero without a Timeout
	counted  int           // its bytes in the read window
	started  bool          // by Start
	done     chan struct{} // capacity 1; filled when any other finishes
}

// Outcome is how a command has ended.
type Outcome struct {
	// Err says that there is no status. Only Quiet counts then.
	Err error
	// Quiet goes with [ErrLost]. It is nil if the target has promised that the command has ended.
	Quiet    *Quiet
	Status   scsi.Status
	Sense    scsi.Sense
	RawSense []byte
	// Moved is the bytes that the target both claims to have moved, and did.
	Moved int
	// Overrun is how many more bytes the command needed than its buffer has.
	Overrun int

	// coded says that the response had a code, as that of task management must.
	coded bool
}

// Ran reports whether the command has succeeded.
func (o *Outcome) Ran() bool {
	return o.Err == nil && (o.Status == scsi.Good || o.Sense.Key == scsi.RecoveredError && !o.Sense.Deferred)
}

// number returns c's place among all commands that the channel has issued, from 1.
func (c *Command) number() uint64 { return uint64(c.cmd.Tag >> slotBits) }

func (c *Command) load() int64 { return commandLoad + int64(len(c.Data)) }

func (c *Command) prepare(started bool) {
	c.cmd = srp.Cmd{LUN: c.LUN, CDB: c.CDB, ExtraCDB: c.ExtraCDB, Ordered: c.Ordered, Out: c.Out}
	c.started = started
	if !started && c.done == nil {
		c.done = make(chan struct{}, 1)
	}
}

func (c *Command) record(o Outcome) {
	c.Outcome = o
	if c.Owner != nil {
		c.Owner.Record()
	}
}

func (c *Command) finish() {
	if c.started {
		c.Owner.Finish()
		return
	}
	c.done <- struct{}{}
}

// Do sends c once, and waits for its outcome. ctx ends the wait for room. Once c is sent, only abandon does.
// The command then goes on with its buffer, and c must not be used again.
func (ch *Channel) Do(ctx context.Context, c *Command, abandon <-chan struct{}) (o Outcome, abandoned bool) {
	c.prepare(false)
	if err := ch.admit(ctx, c); err != nil {
		return Outcome{Err: err}, false
	}
	ch.send(ch.encode(c))
	ch.unsent.Add(-1)
	select {
	case <-c.done:
		return c.Outcome, false
	case <-abandon:
		return Outcome{Err: context.Cause(ctx)}, true
	}
}

// Start sends c and returns true, unless c would have to wait, or another caller is waiting for room.
// It sends under the lock, because the command may end at any time once the lock is released.
func (ch *Channel) Start(c *Command, driver *aio.Driver) bool {
	c.prepare(true)
	ch.mu.Lock()
	if ch.waiting > 0 || !ch.hasRoomLocked() || !ch.windowAdmitsLocked(c) {
		ch.mu.Unlock()
		return false
	}
	if err := ch.enterLocked(c); err != nil {
		ch.mu.Unlock()
		return false
	}
	if driver != nil {
		ch.conn.Drive(driver)
	}
	err := ch.conn.Send(ch.encode(c))
	ch.mu.Unlock()
	if err != nil {
		ch.End(err)
	}
	return true
}

func (ch *Channel) send(iu, data []byte) {
	if err := ch.conn.Send(iu, data); err != nil {
		ch.End(err)
	}
}

// encode returns the IU of an admitted command, and the data that must follow it.
func (ch *Channel) encode(c *Command) (iu, immediate []byte) {
	c.iu = c.cmd.Append(c.iu[:0])
	if c.cmd.Format != srp.FormatImmediate {
		return c.iu, nil
	}
	c.iu = append(c.iu, make([]byte, ch.conn.Limits.ImmediateOffset-len(c.iu))...)
	return c.iu, c.Data
}

// admit waits for the read window, a credit, a slot and registered memory. It gives c its tag and its
// buffer's descriptor. After a success the caller must take c from the count of unsent commands.
func (ch *Channel) admit(ctx context.Context, c *Command) error {
	if ctx.Done() != nil {
		stop := context.AfterFunc(ctx, ch.wakeAll)
		defer stop()
	}
	ch.mu.Lock()
	defer ch.mu.Unlock()
	defer ch.wakeLocked()
	defer ch.stopStarvingLocked(c)
	defer ch.unholdLocked(c)
	for ch.err == nil && ctx.Err() == nil {
		switch {
		case !ch.windowAdmitsLocked(c):
			ch.holdLocked(c)
		case ch.hasRoomLocked() && (ch.starved == nil || ch.starved == c):
			err := ch.enterLocked(c)
			if err == nil {
				ch.unsent.Add(1)
			}
			if !errors.Is(err, connection.ErrFull) {
				return err
			}
			ch.starved = c
		}
		ch.load.Add(c.load())
		ch.waiting++
		ch.room.Wait()
		ch.waiting--
		ch.load.Add(-c.load())
	}
	if ch.err != nil {
		return ErrEnded
	}
	return context.Cause(ctx)
}

func (ch *Channel) stopStarvingLocked(c *Command) {
	if ch.starved == c {
		ch.starved = nil
	}
}

// enterLocked makes c outstanding, unless it cannot be described or its owner refuses it.
func (ch *Channel) enterLocked(c *Command) error {
	if err := ch.attachData(c); err != nil {
		return err
	}
	if c.Owner != nil {
		if err := c.Owner.Admit(); err != nil {
			_, _ = ch.revoke(c, 0) // the target has not learnt the key
			return err
		}
	}
	ch.occupyLocked(c)
	if ch.dozing || c.Timeout > 0 {
		ch.rouseLocked()
	}
	return nil
}

// occupyLocked gives c a slot, a credit and a tag.
func (ch *Channel) occupyLocked(c *Command) {
	last := len(ch.free) - 1
	slot := ch.free[last]
	ch.free = ch.free[:last]
	ch.slots[slot] = c
	ch.credits--
	ch.issued++
	ch.load.Add(c.load())
	ch.reads.begin(c)
	c.cmd.Tag = srp.Tag(ch.issued<<slotBits | uint64(slot))
	c.deadline = time.Time{}
	if c.Timeout > 0 {
		c.deadline = time.Now().Add(c.Timeout)
	}
}

// attachData puts a small write into the command, and gives any other buffer a key of its own.
func (ch *Channel) attachData(c *Command) error {
	limits := &ch.conn.Limits
	hasImmediate := limits.ImmediateOffset >= srp.MinImmediateOffset+len(c.ExtraCDB) && ch.cfg.Nexus.MayCarryData()
	switch {
	case srp.MinIULen+len(c.ExtraCDB) > limits.MessageSize:
		return fmt.Errorf("the CDB does not fit a message of %d bytes: %w", limits.MessageSize, fs.ErrInvalid)
	case len(c.Data) == 0:
	case c.Out && hasImmediate && limits.ImmediateOffset+len(c.Data) <= limits.MessageSize:
		c.cmd.Format, c.cmd.ImmediateLen = srp.FormatImmediate, uint32(len(c.Data))
	default:
		access := connection.RemoteWrite
		if c.Out {
			access = connection.RemoteRead
		}
		region, err := ch.conn.Register(c.Data, access)
		switch {
		case err == nil:
		case ch.conn.Err() != nil:
			return ErrEnded
		case errors.Is(err, connection.ErrFull):
			return err
		default:
			return fmt.Errorf("register a buffer: %w", err)
		}
		c.buffer[0] = ib.RETH(region)
		c.cmd.Format, c.cmd.Buffers = srp.FormatDirect, c.buffer[:]
	}
	return nil
}

// releaseLocked frees a slot and revokes its command's key. Of the bytes that the target claims to have moved,
// the transport may know better. It returns the transport's count.
func (ch *Channel) releaseLocked(slot, claimed int) (moved int, err error) {
	c := ch.slots[slot]
	ch.slots[slot] = nil
	ch.free = append(ch.free, slot)
	ch.load.Add(-c.load())
	ch.reads.end(c)
	return ch.revoke(c, claimed)
}

func (ch *Channel) revoke(c *Command, claimed int) (moved int, err error) {
	if c.cmd.Format != srp.FormatDirect {
		return len(c.Data), nil
	}
	return ch.conn.Revoke(connection.Region(c.buffer[0]), claimed)
}

func (ch *Channel) outstandingLocked() int { return len(ch.slots) - len(ch.free) }

// hasRoomLocked reports whether a command may be sent now.
// It keeps the last credit for task management, unless there is no task to manage.
func (ch *Channel) hasRoomLocked() bool {
	return ch.err == nil && ch.holds == 0 && ch.outstandingLocked() < ch.depth &&
		(ch.credits > 1 || ch.credits == 1 && ch.outstandingLocked() == 0)
}

// wakeLocked wakes one waiter if it can proceed. That one wakes the next.
func (ch *Channel) wakeLocked() {
	switch {
	case ch.waiting == 0 || !ch.hasRoomLocked():
	case ch.starved != nil || len(ch.reads.held) > 0: // not every waiter can
		ch.room.Broadcast()
	default:
		ch.room.Signal()
	}
}

func (ch *Channel) wakeAll() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.room.Broadcast()
}
