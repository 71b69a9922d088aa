package session

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

// CommandError is a SCSI command that the target failed. It matches [fs.ErrPermission] if the LUN is
// write-protected, [syscall.ENOSPC] if a thin LUN is full, and [ErrStandby] if the port does not serve the LUN.
type CommandError struct {
	Opcode, Status uint8
	// SenseKey, ASC and ASCQ explain a CHECK CONDITION.
	SenseKey, ASC, ASCQ uint8
}

func newCommandError(op scsi.Opcode, o *outcome) *CommandError {
	return &CommandError{
		Opcode: uint8(op), Status: uint8(o.status),
		SenseKey: uint8(o.sense.Key), ASC: uint8(o.sense.Code >> 8), ASCQ: uint8(o.sense.Code),
	}
}

func (e *CommandError) key() scsi.SenseKey { return scsi.SenseKey(e.SenseKey) }
func (e *CommandError) code() scsi.SenseCode {
	return scsi.SenseCode(e.ASC)<<8 | scsi.SenseCode(e.ASCQ)
}

func (e *CommandError) Error() string {
	if scsi.Status(e.Status) != scsi.CheckCondition {
		return fmt.Sprintf("%v failed: %v", scsi.Opcode(e.Opcode), scsi.Status(e.Status))
	}
	return fmt.Sprintf("%v failed: %v, %v", scsi.Opcode(e.Opcode), e.key(), e.code())
}

// Is reports whether e matches one of the errors that [CommandError] lists.
func (e *CommandError) Is(target error) bool {
	if target == ErrStandby {
		return onStandby(e.key(), e.code())
	}
	full := e.code() == scsi.OutOfSpace
	return e.key() == scsi.DataProtect && (full && target == syscall.ENOSPC || !full && target == fs.ErrPermission)
}

// unsupported reports whether the unit does not know a command or its page.
func unsupported(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && e.key() == scsi.IllegalRequest && (e.code() == scsi.InvalidOpcode || e.code() == scsi.InvalidField)
}

// reserved reports whether a command failed because another initiator has reserved the unit.
func reserved(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && scsi.Status(e.Status) == scsi.ReservationConflict
}

// Our choices.
const (
	// maxReissues covers the unit attentions that can be queued, and aborts.
	maxReissues = 16
	firstPause  = time.Millisecond
	maxPause    = 500 * time.Millisecond
)

// execute issues r until it has run or cannot.
func (s *Session) execute(ctx context.Context, r *request) (outcome, error) {
	tries := retries{pause: firstPause}
	for {
		o := s.issue(ctx, r)
		if r.noWait && o.notReady() {
			return outcome{}, newCommandError(r.cdb.Opcode(), &o)
		}
		s.leaveIfStandby(r, &o)
		if o.ran() {
			return o, nil
		}
		if err := s.prepareRetry(ctx, r, &o, &tries); err != nil {
			return outcome{}, err
		}
		s.retried.Add(1)
	}
}

// retries is what a request has used of each of its limits.
type retries struct {
	firstLost time.Time
	reissues  int
	// paused is the sum of the waits for a busy unit, and pause is the next one.
	paused, pause time.Duration
}

// prepareRetry does what must precede another issue of r. It returns r's error if there is to be none.
func (s *Session) prepareRetry(ctx context.Context, r *request, o *outcome, tries *retries) error {
	key := o.sense.Key
	switch {
	case errors.Is(o.err, errLost):
		if tries.firstLost.IsZero() {
			tries.firstLost = time.Now()
		} else if s.pastLimit(tries.firstLost) {
			return s.errAlwaysLost(r.cdb.Opcode())
		}
		return nil
	case errors.Is(o.err, errUnconfirmed):
		return r.disk.confirm()
	case errors.Is(o.err, errFencePostponed):
		return r.disk.retryFence()
	case o.err != nil:
		return o.err
	case o.sense.Deferred: // an earlier write was lost, which a retry would hide
	case (key == scsi.UnitAttention || key == scsi.AbortedCommand) && tries.reissues < maxReissues:
		tries.reissues++
		return nil
	case o.busy() && tries.paused < s.cfg.CommandTimeout:
		select {
		case <-time.After(tries.pause):
		case <-s.Done():
		case <-ctx.Done():
		}
		tries.paused += tries.pause
		tries.pause = min(2*tries.pause, maxPause)
		return nil
	}
	return newCommandError(r.cdb.Opcode(), o)
}

// pastLimit reports whether [Recovery.Limit] has passed since a command was first lost.
// That ends a command which is lost on every channel, however well the logins go.
func (s *Session) pastLimit(firstLost time.Time) bool {
	return s.recovery.Limit > 0 && time.Since(firstLost) >= s.recovery.Limit
}

func (s *Session) errAlwaysLost(request fmt.Stringer) error {
	return fmt.Errorf("%w to %v on any channel within %v", ErrTimeout, request, s.recovery.Limit)
}

// ErrStandby says that a target port does not serve a LUN now. It is why a recovering
// session leaves that port, and [Recovery.Redial] should then prefer another.
var ErrStandby = errors.New("the target port is on standby")

// standbyPause is our choice: a LUN that no port serves must not keep the others reconnecting.
const standbyPause = 10 * time.Second

// leaveIfStandby gives up the channel if o says that its port does not serve the unit. The command then counts
// as lost. If the session has left a port too recently, the command counts as busy instead.
func (s *Session) leaveIfStandby(r *request, o *outcome) {
	if s.recovery == nil || !onStandby(o.sense.Key, o.sense.Code) {
		return
	}
	left := s.leaveStandbyPort(o.conn, newCommandError(r.cdb.Opcode(), o))
	if left {
		o.err = errLost
	} else {
		o.standby = true
	}
}

// leaveStandbyPort gives up conn, unless the session has left a port within standbyPause. It reports whether it did.
func (s *Session) leaveStandbyPort(conn *login.Conn, answer error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.leftStandby) < standbyPause {
		return false
	}
	s.loseLocked(conn, fmt.Errorf("%w: %w", ErrStandby, answer))
	s.leftStandby = time.Now()
	return true
}

// onStandby reports whether sense data says to use another port.
func onStandby(key scsi.SenseKey, code scsi.SenseCode) bool {
	return key == scsi.NotReady && (code == scsi.ALUAStandby || code == scsi.ALUAUnavailable || code == scsi.ALUAOffline)
}

// becomingReady reports whether sense data says to wait for the unit.
func becomingReady(key scsi.SenseKey, code scsi.SenseCode) bool {
	return key == scsi.NotReady && (code == scsi.BecomingReady || code == scsi.ALUATransition)
}

// ran reports whether the command has succeeded.
func (o *outcome) ran() bool {
	return o.err == nil && (o.status == scsi.Good || o.sense.Key == scsi.RecoveredError && !o.sense.Deferred)
}

// notReady reports whether the unit is on standby or becoming ready.
func (o *outcome) notReady() bool {
	return onStandby(o.sense.Key, o.sense.Code) || becomingReady(o.sense.Key, o.sense.Code)
}

// busy reports whether the command did not run, and may if we wait.
func (o *outcome) busy() bool {
	return o.standby || o.status == scsi.Busy || o.status == scsi.TaskSetFull || o.status == scsi.TaskAborted ||
		becomingReady(o.sense.Key, o.sense.Code)
}
