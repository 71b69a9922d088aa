package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices.
const (
	usualLUNs     = 255
	maxLUNs       = 16384
	parallelScans = 8
)

// LUNError says why [Session.LUNs] could not open one logical unit.
type LUNError struct {
	// LUN is the number that [Info.Number] would have.
	LUN uint64
	Err error
}

func (e *LUNError) Error() string { return fmt.Sprintf("LUN %d: %v", e.LUN, e.Err) }

// Unwrap returns Err.
func (e *LUNError) Unwrap() error { return e.Err }

// LUNs returns the session's disks in order of number: all, or those of the given numbers that exist.
// It skips units that are not disks. If some cannot be opened, it returns the rest together with
// an error that joins one [LUNError] for each.
//
// LUNs waits up to [Config.CommandTimeout] for a unit that is becoming ready. If the session has another disk,
// it waits for at most half of the time that ctx has left. A unit on standby fails with [ErrStandby]. Only if
// that leaves a recovering session with no disk at all does the session log in again to find another port.
func (s *Session) LUNs(ctx context.Context, numbers ...uint64) ([]*LUN, error) {
	addrs, err := s.reportLUNs(ctx, usualLUNs)
	if err != nil {
		return nil, err
	}
	var units []*scannedUnit
	for _, addr := range addrs {
		if len(numbers) == 0 || slices.Contains(numbers, addr.Number()) {
			units = append(units, &scannedUnit{addr: addr})
		}
	}
	s.scan(ctx, units)

	var luns []*LUN
	var failures []error
	for _, u := range units {
		switch {
		case u.lun != nil:
			luns = append(luns, u.lun)
		case u.err != nil && !errors.Is(u.err, errNotADisk):
			failures = append(failures, &LUNError{LUN: u.addr.Number(), Err: u.err})
		}
	}
	if err := s.Err(); err != nil {
		return nil, err
	}
	failure := errors.Join(failures...)
	switch {
	case ctx.Err() == nil:
		return luns, failure
	case failure != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, fmt.Errorf("%w, after: %w", context.Cause(ctx), failure)
	}
	return nil, context.Cause(ctx)
}

// scannedUnit is the result of the last finished attempt to open a unit.
type scannedUnit struct {
	addr scsi.LUN
	lun  *LUN
	err  error
}

func (u *scannedUnit) onStandby() bool { return errors.Is(u.err, ErrStandby) }

func (u *scannedUnit) becomingReady() bool {
	e, ok := errors.AsType[*CommandError](u.err)
	return ok && becomingReady(e.key(), e.code())
}

// scan opens units, and retries those that are not ready. It waits between rounds rather than
// in each command, so that units which are not ready cannot use up the time of the others.
func (s *Session) scan(ctx context.Context, units []*scannedUnit) {
	start := time.Now()
	sharedLimit := s.cfg.CommandTimeout
	if deadline, ok := ctx.Deadline(); ok {
		sharedLimit = min(sharedLimit, time.Until(deadline)/2)
	}
	pending := slices.Clone(units)
	for pause := firstPause; ; pause = min(2*pause, maxPause) {
		s.openEach(ctx, pending)
		hasDisk := s.hasDisk.Load()
		mayLeave := !hasDisk && s.recovery != nil
		pending = slices.DeleteFunc(pending, func(u *scannedUnit) bool {
			retry := u.becomingReady() || mayLeave && u.onStandby()
			return !retry
		})
		left := s.cfg.CommandTimeout - time.Since(start)
		if hasDisk {
			left = sharedLimit - time.Since(start)
		}
		if len(pending) == 0 || left <= 0 || ctx.Err() != nil {
			return
		}
		if !slices.ContainsFunc(pending, (*scannedUnit).becomingReady) {
			s.leaveStandbyPort(s.lastConn(), pending[0].err)
		}
		ctxtime.Sleep(ctx, min(pause, left))
	}
}

// openEach makes one attempt to open each unit. An attempt that ctx cuts short leaves the earlier result.
func (s *Session) openEach(ctx context.Context, units []*scannedUnit) {
	fanout.Map(parallelScans, units, func(u *scannedUnit) struct{} {
		lun, err := unit{s: s, addr: u.addr, noWait: true}.open(ctx)
		if ctx.Err() == nil {
			u.lun, u.err = lun, err
		}
		return struct{}{}
	})
}

// reportLUNs returns the units in order of number. Its first command has room for that many.
func (s *Session) reportLUNs(ctx context.Context, room int) ([]scsi.LUN, error) {
	var list scsi.LUNList
	for ; ; room = list.Total {
		n := scsi.LUNListLen(room)
		err := unit{s: s}.report(ctx, scsi.ReportLUNs(uint32(n)), list.Parse)
		switch {
		case err != nil:
			return nil, err
		case list.Total > maxLUNs:
			return nil, fmt.Errorf("the target has %d LUNs, and the limit is %d", list.Total, maxLUNs)
		case list.Total > room:
			continue
		case len(list.LUNs) < list.Total:
			return nil, fmt.Errorf("the target lists %d of its %d LUNs", len(list.LUNs), list.Total)
		}
		slices.SortFunc(list.LUNs, func(a, b scsi.LUN) int { return cmp.Compare(a.Number(), b.Number()) })
		return slices.Compact(list.LUNs), nil
	}
}
