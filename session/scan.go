package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices.
const (
	usualLUNs     = 255
	maxLUNs       = 16384
	parallelScans = 8
)

// LUNs returns the session's disks in order of number: all, or those of the given numbers that
// exist. It skips units that are not disks. One that cannot be read hides no other: the rest are
// returned together with an error that names it.
func (s *Session) LUNs(ctx context.Context, numbers ...uint64) ([]*LUN, error) {
	addrs, err := s.reportLUNs(ctx, usualLUNs)
	if err != nil {
		return nil, err
	}
	if len(numbers) > 0 {
		addrs = slices.DeleteFunc(addrs, func(a scsi.LUN) bool { return !slices.Contains(numbers, a.Number()) })
	}
	luns, err := fanout.Collect(parallelScans, addrs, func(addr scsi.LUN) (*LUN, error) {
		l, err := unit{s, addr}.open(ctx)
		if err != nil && !errors.Is(err, errNotADisk) {
			return nil, fmt.Errorf("LUN %d: %w", addr.Number(), err)
		}
		return l, nil
	})
	if err := cmp.Or(s.Err(), context.Cause(ctx)); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(luns, func(l *LUN) bool { return l == nil }), err
}

func (s *Session) reportLUNs(ctx context.Context, room int) ([]scsi.LUN, error) {
	var list scsi.LUNList
	for ; ; room = maxLUNs {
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
