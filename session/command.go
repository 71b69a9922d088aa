package session

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// request is a SCSI command and its buffer.
type request struct {
	lun     scsi.LUN
	cdb     scsi.CDB
	data    []byte
	out     bool
	ordered bool
	// noWait makes the command fail at once if the unit is on standby or becoming ready.
	noWait bool
	// cached says that success leaves data in a cache that the target can lose.
	cached bool
	// disk, if set, must be confirmed as the one behind lun when the command is sent.
	disk *LUN
	// first, if set, is how an issue by [LUN.Start] has ended.
	first *outcome
	// transfer says that it is a READ or WRITE, which was asked for when the session's age was began.
	transfer bool
	began    time.Duration
}

// refusal returns why r may not be sent, if it would change a disk whose writes fail.
// The answer is final only once the disk has been seen to be confirmed.
func (r *request) refusal() error {
	if !r.out || r.disk == nil {
		return nil
	}
	if err := r.disk.WriteErr(); err != nil {
		return err
	}
	if r.disk.postponed.Load() != nil {
		return errFencePostponed
	}
	return nil
}

// errFencePostponed says that a write was held back, because a reservation has kept its disk from being fenced.
var errFencePostponed = errors.New("the disk is not fenced yet")

// errUnconfirmed says that a request was held back, because its disk has to be confirmed first.
var errUnconfirmed = errors.New("the target keeps reporting changes, so the disk's identity cannot be confirmed")

// outcome is how one issue of a request ended.
type outcome struct {
	err    error // nothing below counts if it is set
	status scsi.Status
	sense  scsi.Sense
	// moved is the bytes that the target both claims to have moved, and did.
	moved int
	// overrun says that the command needed a larger buffer.
	overrun bool
	// coded says that the response had a code, as that of task management must.
	coded bool
	// standby says that the port does not serve the unit, and cannot be left yet.
	standby bool
	conn    *login.Conn
}

// command is one issue of a request. The session's lock guards it while it has a slot.
type command struct {
	srp.Cmd
	conn   *login.Conn
	length int
	done   chan outcome // capacity 1; filled by whoever frees its slot
	// started is the request of [LUN.Start]. If it has a caller, that gets the outcome instead of done.
	started started
	// These are those of the request.
	disk     *LUN
	transfer bool
	began    time.Duration

	buffer [1]ib.RETH
	iu     []byte
}

// number returns c's place among all commands that the session has issued, from 1.
func (c *command) number() uint64 { return uint64(c.Tag >> slotBits) }

func (c *command) finish(o outcome) {
	if c.started.caller != nil {
		c.handBack(o)
		return
	}
	c.done <- o
}

func (s *Session) newCommand(r *request) *command {
	c, ok := s.spare.Get().(*command)
	if !ok {
		c = &command{done: make(chan outcome, 1)}
	}
	c.Cmd = srp.Cmd{LUN: r.lun, CDB: r.cdb, Ordered: r.ordered, Out: r.out}
	c.length = len(r.data)
	c.disk, c.transfer, c.began = r.disk, r.transfer, r.began
	return c
}

// encode appends the IU of an admitted command to b, and returns the part of data that must follow it.
func (c *command) encode(b, data []byte) (iu, immediate []byte) {
	iu = c.Append(b)
	if c.Format != srp.FormatImmediate {
		return iu, nil
	}
	return append(iu, make([]byte, c.conn.Limits.ImmediateOffset-len(iu))...), data
}

// issue sends r once and waits for its outcome. If ctx ends first, the command goes on with r.data:
// so only a request that changes nothing and owns its buffer may pass a context that can end.
func (s *Session) issue(ctx context.Context, r *request) outcome {
	if o := r.first; o != nil {
		r.first = nil
		return *o
	}
	c := s.newCommand(r)
	if err := s.admit(ctx, c, r); err != nil {
		s.spare.Put(c)
		return outcome{err: err}
	}
	var immediate []byte
	c.iu, immediate = c.encode(c.iu[:0], r.data)
	s.send(c.conn, c.iu, immediate)
	select {
	case o := <-c.done:
		o.conn = c.conn
		c.conn = nil
		s.spare.Put(c)
		return o
	case <-ctx.Done():
		return outcome{err: context.Cause(ctx)}
	}
}

// admit waits for a credit and a slot, and gives c its tag and its buffer's descriptor.
func (s *Session) admit(ctx context.Context, c *command, r *request) error {
	if ctx.Done() != nil {
		stop := context.AfterFunc(ctx, s.wakeAll)
		defer stop()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.wakeLocked()
	for s.state < Failing && ctx.Err() == nil && !s.hasRoomLocked() {
		s.waiting++
		s.room.Wait()
		s.waiting--
	}
	if s.state >= Failing {
		return s.err
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if r.disk != nil && !r.disk.confirmed() {
		return errUnconfirmed
	}
	if err := r.refusal(); err != nil {
		return err
	}
	if err := s.attachData(c, r.data); err != nil {
		return s.channelErrorLocked(err)
	}
	s.occupyLocked(c)
	return nil
}

// channelErrorLocked returns the error for a command that its channel has failed with err.
// If the channel has ended and the session recovers, it leaves the channel and returns errLost.
func (s *Session) channelErrorLocked(err error) error {
	if ended := s.conn.Err(); ended != nil && s.recovery != nil {
		s.loseLocked(s.conn, ended)
		return errLost
	}
	return err
}

// occupyLocked gives c a slot, a credit and a tag.
func (s *Session) occupyLocked(c *command) {
	last := len(s.free) - 1
	slot := s.free[last]
	s.free = s.free[:last]
	s.slots[slot] = c
	s.credits--
	s.issued++
	c.conn = s.conn
	c.Tag = srp.Tag(s.issued<<slotBits | uint64(slot))
}

// attachData puts a small write into the command, and gives any other buffer a key of its own.
func (s *Session) attachData(c *command, data []byte) error {
	limits := &s.conn.Limits
	hasImmediate := limits.ImmediateOffset >= srp.MinImmediateOffset
	switch {
	case len(data) == 0:
	case c.Out && hasImmediate && limits.ImmediateOffset+len(data) <= limits.MessageSize:
		c.Format, c.ImmediateLen = srp.FormatImmediate, uint32(len(data))
	default:
		access := connection.RemoteWrite
		if c.Out {
			access = connection.RemoteRead
		}
		region, err := s.conn.Register(data, access)
		if err != nil {
			return fmt.Errorf("register a buffer: %w", err)
		}
		c.buffer[0] = ib.RETH(region)
		c.Format, c.Buffers = srp.FormatDirect, c.buffer[:]
	}
	return nil
}

// releaseLocked frees a slot and revokes its command's key. It returns the bytes really moved.
func (s *Session) releaseLocked(slot int) (moved int, err error) {
	c := s.slots[slot]
	s.slots[slot] = nil
	s.free = append(s.free, slot)
	if c.Format != srp.FormatDirect {
		return c.length, nil
	}
	return s.conn.Invalidate(c.buffer[0].Key)
}

func (s *Session) outstandingLocked() int { return len(s.slots) - len(s.free) }

// hasRoomLocked reports whether a command may be sent now.
// It keeps the last credit for task management, unless there is no task to manage.
func (s *Session) hasRoomLocked() bool {
	return s.state == Running && s.holds == 0 && s.outstandingLocked() < s.depth &&
		(s.credits > 1 || s.credits == 1 && s.outstandingLocked() == 0)
}

// wakeLocked wakes one waiter if it can proceed. That one wakes the next.
func (s *Session) wakeLocked() {
	if s.waiting > 0 && s.hasRoomLocked() {
		s.room.Signal()
	}
}

func (s *Session) wakeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.room.Broadcast()
}
