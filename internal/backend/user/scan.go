package user

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

// Scan returns the wanted disks. It may return some, and an error about others.
func (s *Session) Scan(ctx context.Context) ([]*session.LUN, error) {
	disks, failures := s.scan(ctx)
	return disks, errors.Join(failures...)
}

// scan is Scan with a failure for each LUN that could not be opened beside a working one.
func (s *Session) scan(ctx context.Context) (disks []*session.LUN, failures []error) {
	n := s.Nexus()
	disks, failures = s.OpenLUNs(ctx, n.LUNs)
	if len(failures) > 0 {
		return disks, failures
	}
	p := n.Paths[n.Active]
	initiator, _, _ := p.PortIDs() // they have logged in
	err := backend.CheckLUNs(n.LUNs, disks, func(l *session.LUN) uint64 { return l.Info().Number }, initiator.String())
	if err != nil {
		return disks, []error{acl.ExplainNoDisk(err, initiator, Origin(p))}
	}
	return disks, nil
}

// OpenLUNs returns the disks that have these numbers, or all disks if there are no numbers.
// It returns a failure for each LUN that could not be opened beside a working one.
func (s *Session) OpenLUNs(ctx context.Context, numbers []uint64) (disks []*session.LUN, failures []error) {
	disks, err := s.LUNs(ctx, numbers...)
	if err == nil {
		if len(numbers) == 0 || slices.Equal(numbers, s.Nexus().LUNs) {
			s.incomplete.Store(false)
		}
		return disks, nil
	}
	if len(disks) == 0 {
		return nil, []error{errcode.SuspectMTU(fmt.Errorf("scan for disks: %w", err))}
	}
	s.incomplete.Store(true)
	for _, lunErr := range errcode.Split(err) {
		failures = append(failures, explainLUN(fmt.Errorf("scan for disks: %w", lunErr)))
	}
	return disks, failures
}

// Incomplete reports whether a wanted LUN may have been left out. Only a scan that opens them all ends that.
func (s *Session) Incomplete() bool { return s.incomplete.Load() }

// explainLUN gives a hint to the failure of one LUN of a session that works.
func explainLUN(err error) error {
	if errors.Is(err, session.ErrStandby) {
		return errcode.Wrap(errcode.Failed, err,
			"Log in to a target port where it is active, or run `srpinit rescan` once it is active on this one.")
	}
	command, ok := errors.AsType[*session.CommandError](err)
	if ok && command.SenseKey == uint8(scsi.NotReady) {
		return errcode.Wrap(errcode.Failed, err, "Run `srpinit rescan` once the target has made it ready.")
	}
	return errcode.SuspectMTU(err)
}
