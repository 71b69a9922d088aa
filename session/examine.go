package session

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices. Linux's target fills every buffer, so small ones keep a look from needing large packets.
const (
	spareLUNs     = 16
	portGroupsLen = 512
)

// Examine asks the target which LUNs it has, and what has become of these disks. It changes nothing on the target, and
// neither waits for a unit nor leaves a port. It sets [LUN.Err] if it finds another disk behind a LUN.
// It is for srpinit's own daemon, and is not part of the library.
func (s *Session) Examine(ctx context.Context, luns []*LUN) (lunstat.Findings, error) {
	var found lunstat.Findings
	addrs, err := s.reportLUNs(ctx, min(len(luns)+spareLUNs, maxLUNs))
	if err != nil {
		return found, err
	}
	for _, addr := range addrs {
		found.Listed = append(found.Listed, addr.Number())
	}
	found.Disks = fanout.Map(parallelScans, luns, func(l *LUN) lunstat.Condition {
		c := lunstat.Condition{Gone: true}
		if _, listed := slices.BinarySearch(found.Listed, l.addr.Number()); listed {
			c = l.examine(ctx)
		}
		c.WriteLost = l.cache.err()
		if c.Gone {
			l.missing.Store(true)
			l.attentions.Add(1)
		}
		return c
	})
	return found, nil
}

// examine returns as much of the disk's condition as the target tells.
func (l *LUN) examine(ctx context.Context) (c lunstat.Condition) {
	u := unit{s: l.s, addr: l.addr, noWait: true}
	was := l.known.Load() // before the answers, as a Refresh may meanwhile find a larger size than theirs
	var inquiry scsi.InquiryData
	if err := u.report(ctx, scsi.Inquiry(scsi.InquiryLen), inquiry.Parse); err != nil {
		return lunstat.Condition{Gone: noSuchLUN(err), Refusal: lastingRefusal(err)}
	}
	if !inquiry.Peripheral.MayBeDisk() {
		return lunstat.Condition{Gone: true}
	}
	l.missing.Store(false)
	if inquiry.TPGS != 0 {
		c.Access = u.access(ctx)
	}
	now, err := u.identify(ctx)
	if err == nil {
		l.compare(was.id, now)
		c.Outdated = now.capacity.LastLBA > was.id.capacity.LastLBA
	} else if !reserved(err) {
		c.Gone, c.Refusal = noSuchLUN(err), lastingRefusal(err)
		return c
	}

	var mode scsi.Mode
	modeErr := u.report(ctx, scsi.ModeSenseCaching(192), mode.Parse)
	if modeErr == nil && mode.WriteProtected != was.info.ReadOnly {
		c.Outdated = true
	}
	c.Barred, err = l.barred(ctx, u, reserved(modeErr))
	c.Described = err == nil && (modeErr == nil || refused(modeErr))
	return c
}

// noSuchLUN reports whether a command failed because the target has no unit at its address.
func noSuchLUN(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && e.code() == scsi.LUNNotSupported
}

// lastingRefusal returns err if it says that the unit is there but does not work, and otherwise nil.
// A unit that is busy, reserved, starting or served by another port does work.
func lastingRefusal(err error) error {
	e, ok := errors.AsType[*CommandError](err)
	if !ok || scsi.Status(e.Status) != scsi.CheckCondition || noSuchLUN(err) {
		return nil
	}
	if e.key() == scsi.UnitAttention || onStandby(e.key(), e.code()) || becomingReady(e.key(), e.code()) {
		return nil
	}
	return err
}

// refused reports whether the target has answered a command with a failure.
func refused(err error) bool {
	_, ok := errors.AsType[*CommandError](err)
	return ok
}

// port returns the target port that the session uses. What the unit does not say of it is missing.
func (u unit) port(ctx context.Context) scsi.TargetPort {
	page, _ := u.vpd(ctx, scsi.PageIdentification) // an empty page names no port
	return scsi.ParseTargetPort(page)
}

// access returns the unit's ALUA state on the port in use, or nil.
func (u unit) access(ctx context.Context) *scsi.AccessState {
	port := u.port(ctx)
	if !port.Grouped {
		return nil
	}
	var groups scsi.PortGroups
	if err := u.reportWhole(ctx, scsi.ReportPortGroups, portGroupsLen, groups.Parse); err != nil {
		return nil
	}
	for _, g := range groups.Groups {
		if g.ID == port.Group {
			return &g.State
		}
	}
	return nil
}
