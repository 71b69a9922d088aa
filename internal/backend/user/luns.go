package user

import (
	"context"
	"fmt"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/session"
)

// SetLUNs replaces the wanted LUNs. With none, all are wanted.
func (s *Session) SetLUNs(luns []uint64) {
	s.dialer.mu.Lock()
	defer s.dialer.mu.Unlock()
	s.dialer.nexus.LUNs = luns
}

// OpenMissing returns the disks that have these numbers, which are all the wanted ones that the session lacks.
// It returns a failure for each that could not be opened.
func (s *Session) OpenMissing(ctx context.Context, numbers []uint64) (disks []*session.LUN, failures []error) {
	if len(numbers) == 0 {
		return nil, nil
	}
	disks, err := s.LUNs(ctx, numbers...)
	s.incomplete.Store(err != nil)
	for _, lunErr := range errcode.Split(err) {
		failures = append(failures, explainLUN(fmt.Errorf("scan for disks: %w", lunErr)))
	}
	return disks, failures
}
