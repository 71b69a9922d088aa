package session

import (
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/lunstat"
)

// LUNError says why [Session.LUNs] could not open one logical unit.
type LUNError struct {
	// LUN is the number that its [Info] would have.
	LUN uint64
	Err error
}

func (e *LUNError) Error() string { return fmt.Sprintf("LUN %d: %v", e.LUN, e.Err) }

// Unwrap returns Err.
func (e *LUNError) Unwrap() error { return e.Err }

// LUNs returns the session's disks in order of number: all, or those of the given numbers that exist.
// It skips units that are not disks. If some cannot be opened, it returns the rest together with
// an error that joins one [LUNError] for each. A disk that is already open is returned again, with its present size.
//
// LUNs waits up to [Config.CommandTimeout] for a unit that is becoming ready. If the session has another disk,
// it waits for at most half of the time that ctx has left. A unit on standby fails with [ErrStandby]. Only if
// that leaves a recovering session with no disk at all does the session log in again to find another port.
func (s *Session) LUNs(ctx context.Context, numbers ...uint64) ([]*LUN, error) {
	found, err := s.opener.Open(ctx, s.nexus, s.diskCfg, numbers...)
	var luns []*LUN
	var failures []error
	for _, f := range found {
		if f.Err != nil {
			failures = append(failures, &LUNError{LUN: f.Info.Number, Err: exported(f.Err)})
		} else {
			luns = append(luns, s.lunOf(f.Disk))
		}
	}
	failure := errors.Join(failures...)
	switch {
	case err == nil:
		return luns, failure
	case failure != nil && s.Err() == nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, fmt.Errorf("%w, after: %w", err, failure)
	}
	return nil, err
}

// exported gives a bare failure of a command the type that callers can name.
func exported(err error) error {
	if e, ok := err.(*disk.CommandError); ok { //nolint:errorlint // errors.As converts a wrapped one
		return (*CommandError)(e)
	}
	return err
}

// Survey returns the numbers of the disks, and of the other logical units. Unlike [Session.LUNs] it sends
// only REPORT LUNS and INQUIRY. Those clear no unit attention, except the one that reports a changed list of LUNs.
// The first REPORT LUNS offers a buffer of size bytes, all of which Linux's target fills.
func (s *Session) Survey(ctx context.Context, size int) (disks, others []uint64, err error) {
	return disk.Survey(ctx, s.nexus, size)
}

// Examine asks the target which LUNs it has, and what has become of these disks. It changes nothing on the target, and
// neither waits for a unit nor leaves a port. It sets [LUN.Err] if it finds another disk behind a LUN.
// It is for srpinit's own daemon, and is not part of the library.
func (s *Session) Examine(ctx context.Context, luns []*LUN) (lunstat.Findings, error) {
	var paths []*disk.Path
	for _, l := range luns {
		paths = append(paths, l.path)
	}
	return disk.Examine(ctx, s.nexus, paths)
}
