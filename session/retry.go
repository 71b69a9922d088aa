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
	return &CommandError{uint8(op), uint8(o.status), uint8(o.sense.Key), uint8(o.sense.Code >> 8), uint8(o.sense.Code)}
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

// Is serves [errors.Is].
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
	var paused time.Duration
	var firstLost time.Time
	for reissues, pause := 0, firstPause; ; s.retried.Add(1) {
		o := s.issue(ctx, r)
		if r.noWait && o.notReady() {
			return outcome{}, newCommandError(r.cdb.Opcode(), &o)
		}
		s.leaveIfStandby(r, &o)
		switch key := o.sense.Key; {
		case errors.Is(o.err, errLost):
			if s.lostTooLong(&firstLost) {
				return outcome{}, s.errAlwaysLost(r.cdb.Opcode())
			}
			continue
		case errors.Is(o.err, errUnconfirmed):
			if err := r.disk.confirm(); err != nil {
				return outcome{}, err
			}
			continue
		case errors.Is(o.err, errFencePostponed):
			if err := r.disk.retryFence(); err != nil {
				return outcome{}, err
			}
			continue
		case o.err != nil:
			return outcome{}, o.err
		case o.status == scsi.Good || key == scsi.RecoveredError && !o.sense.Deferred:
			return o, nil
		case o.sense.Deferred: // an earlier write was lost, which a retry would hide
		case (key == scsi.UnitAttention || key == scsi.AbortedCommand) && reissues < maxReissues:
			reissues++
			continue
		case o.busy() && paused < s.cfg.CommandTimeout:
			select {
			case <-time.After(pause):
			case <-s.Done():
			case <-ctx.Done():
			}
			paused, pause = paused+pause, min(2*pause, maxPause)
			continue
		}
		return outcome{}, newCommandError(r.cdb.Opcode(), &o)
	}
}

// lostTooLong applies the limit to a command that is lost on every channel, however well the logins go.
func (s *Session) lostTooLong(firstLost *time.Time) bool {
	if firstLost.IsZero() {
		*firstLost = time.Now()
		return false
	}
	return s.recovery.Limit > 0 && time.Since(*firstLost) >= s.recovery.Limit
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

// notReady reports whether the unit is on standby or becoming ready.
func (o *outcome) notReady() bool {
	return onStandby(o.sense.Key, o.sense.Code) || becomingReady(o.sense.Key, o.sense.Code)
}

// busy reports whether the command did not run, and may if we wait.
func (o *outcome) busy() bool {
	return o.standby || o.status == scsi.Busy || o.status == scsi.TaskSetFull || o.status == scsi.TaskAborted ||
		becomingReady(o.sense.Key, o.sense.Code)
}
