package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"reflect"
	"syscall"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

var (
	// ErrChanged says that a LUN is not the disk that was opened.
	ErrChanged = errors.New("the disk behind the LUN has changed")
	// ErrStandby says that a target port does not serve a LUN now.
	ErrStandby = errors.New("the target port is on standby")
	// ErrUnfenced says that a write was lost in flight, and that the target cannot show that it has ended.
	// Its text must not change, since the command line finds it in what a daemon of another release reports.
	ErrUnfenced = errors.New("an earlier write may still reach the disk")
	// ErrUnknownOutcome says that a command was sent and got no response. It may or may not have run.
	ErrUnknownOutcome = errors.New("the command got no response, so its outcome is unknown")
	// ErrPathDown says that a command was not sent, because its path is not logged in.
	ErrPathDown = errors.New("the path is down")

	errNoPath   = errors.New("the disk has no path")
	errDrained  = errors.New("its path is drained")
	errNotADisk = errors.New("not a disk")
	// errUnconfirmed says that a command was held back, because its path has to be checked first.
	errUnconfirmed = errors.New("the target keeps reporting changes, so the disk's identity cannot be confirmed")
)

// CommandError is a SCSI command that the target failed. It matches [fs.ErrPermission] if the LUN is
// write-protected, [syscall.ENOSPC] if a thin LUN is full, and [ErrStandby] if the port does not serve the LUN.
type CommandError struct {
	Opcode, Status uint8
	// SenseKey, ASC and ASCQ explain a CHECK CONDITION.
	SenseKey, ASC, ASCQ uint8
}

func newCommandError(op scsi.Opcode, o *channel.Outcome) *CommandError {
	return &CommandError{
		Opcode: uint8(op), Status: uint8(o.Status),
		SenseKey: uint8(o.Sense.Key), ASC: uint8(o.Sense.Code >> 8), ASCQ: uint8(o.Sense.Code),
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
		state, inactive := e.access()
		return inactive && state != scsi.AccessTransitioning
	}
	full := e.code() == scsi.OutOfSpace
	return e.key() == scsi.DataProtect && (full && target == syscall.ENOSPC || !full && target == fs.ErrPermission)
}

// As converts e to a type with the same fields. The library has one, which this package cannot import.
func (e *CommandError) As(target any) bool {
	from, to := reflect.ValueOf(e), reflect.ValueOf(target).Elem()
	if !from.CanConvert(to.Type()) {
		return false
	}
	to.Set(from.Convert(to.Type()))
	return true
}

var accessBySense = map[scsi.SenseCode]scsi.AccessState{
	scsi.ALUAStandby: scsi.AccessStandby, scsi.ALUAUnavailable: scsi.AccessUnavailable,
	scsi.ALUAOffline: scsi.AccessOffline, scsi.ALUATransition: scsi.AccessTransitioning,
}

// access returns the state that has made the port refuse the command, if that is the reason.
func (e *CommandError) access() (scsi.AccessState, bool) {
	state, known := accessBySense[e.code()]
	return state, known && e.key() == scsi.NotReady
}

// refused reports whether the target has answered a command with a failure.
func refused(err error) bool {
	_, ok := errors.AsType[*CommandError](err)
	return ok
}

// unsupported reports whether the unit does not know a command or its page.
func unsupported(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && e.key() == scsi.IllegalRequest && (e.code() == scsi.InvalidOpcode || e.code() == scsi.InvalidField)
}

// reserved reports whether a command failed because another nexus has reserved the unit.
func reserved(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && scsi.Status(e.Status) == scsi.ReservationConflict
}

// noSuchLUN reports whether a command failed because the target has no unit at its address.
func noSuchLUN(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && e.code() == scsi.LUNNotSupported
}

// barredHere reports whether a command has not run for a reason that need not hold on another path.
func barredHere(err error) bool {
	return reserved(err) || noSuchLUN(err) || refused(err) && errors.Is(err, fs.ErrPermission)
}

// portFailed reports whether a command has failed in a way that may be the fault of one controller.
func portFailed(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && (e.key() == scsi.NotReady || e.key() == scsi.HardwareError || e.key() == scsi.AbortedCommand ||
		scsi.Status(e.Status) == scsi.Busy)
}

// becomingReady reports whether the unit has said to wait for it.
func becomingReady(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && e.key() == scsi.NotReady && (e.code() == scsi.BecomingReady || e.code() == scsi.ALUATransition)
}

// notReady reports whether the unit is on standby or becoming ready.
func notReady(err error) bool { return errors.Is(err, ErrStandby) || becomingReady(err) }

// failedAtMedium reports whether the unit has tried a command, and failed. Linux's target calls that NOT READY.
func failedAtMedium(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && (e.key() == scsi.MediumError || e.key() == scsi.HardwareError ||
		e.key() == scsi.NotReady && !notReady(err))
}

// lost reports whether a command has no response, because it was aborted or its link has ended.
func lost(err error) bool { return errors.Is(err, channel.ErrLost) || errors.Is(err, channel.ErrEnded) }
