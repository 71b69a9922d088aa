package disk

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Examine asks the target which LUNs a nexus has, and what has become of these paths on it. It changes nothing on the
// target, and neither waits for a unit nor leaves a port. It waits for a link.
func Examine(ctx context.Context, n *nexus.Nexus, paths []*Path) (lunstat.Findings, error) {
	listed, err := List(ctx, n, len(paths))
	if err != nil {
		return lunstat.Findings{}, err
	}
	conditions := fanout.Map(parallelScans, paths, func(p *Path) (c lunstat.Condition) {
		if _, found := slices.BinarySearch(listed, p.LUN()); !found {
			return p.conclude(lunstat.Condition{Gone: true})
		}
		_ = onNexus(ctx, n, p.addr, "the check of the disk", func(u unit) (err error) { // c says what is missing
			c, err = p.examine(ctx, u)
			return err
		})
		return p.conclude(c)
	})
	return lunstat.Findings{Listed: listed, Disks: conditions}, nil
}

// Examine is like the function [Examine] for one path, and also makes the check that its I/O would wait for.
// It fails if the path is down.
func (p *Path) Examine(ctx context.Context) (lunstat.Condition, error) {
	link := p.n.Link()
	if link == nil {
		return lunstat.Condition{}, ErrPathDown
	}
	c, err := p.examine(ctx, p.unit(link))
	if err != nil {
		return lunstat.Condition{}, ErrPathDown
	}
	c = p.conclude(c)
	if !c.Gone && !p.drained.Load() {
		_ = p.confirm(ctx, link) // the path's status has the result
	}
	return c, context.Cause(ctx)
}

// conclude completes a condition, and acts on a unit that has gone.
func (p *Path) conclude(c lunstat.Condition) lunstat.Condition {
	c.WriteLost = p.d.cache.err()
	if c.Gone {
		p.noteMissing()
		p.setProblem(errGone)
	}
	return c
}

var errGone = errors.New("the target has no disk at the LUN")

// examine returns as much of the disk's condition as the target tells. It fails only if the link has ended.
func (p *Path) examine(ctx context.Context, u unit) (lunstat.Condition, error) {
	c := p.ask(ctx, u)
	if u.link.Context().Err() != nil {
		return c, channel.ErrEnded
	}
	return c, nil
}

func (p *Path) ask(ctx context.Context, u unit) (c lunstat.Condition) {
	was := p.d.known.Load()
	inquiry, err := u.inquire(ctx, true)
	if notReady(err) {
		p.noteNotReady(err)
	}
	if err != nil {
		return lunstat.Condition{Gone: noSuchLUN(err) || errors.Is(err, errNotADisk), Refusal: lastingRefusal(err)}
	}
	p.missing.Store(false)
	if inquiry.TPGS != 0 {
		c.Access = p.askAccess(ctx, u, inquiry.TPGS)
	}
	_, capacity, err := p.recognise(ctx, u)
	switch {
	case errors.Is(err, ErrChanged): // the further answers would be another disk's
		c.Outdated = capacity.LastLBA > was.capacity.LastLBA
		return c
	case err == nil:
		c.Outdated = capacity.LastLBA > was.capacity.LastLBA
	case !reserved(err):
		c.Gone, c.Refusal = noSuchLUN(err), lastingRefusal(err)
		return c
	}

	var mode scsi.Mode
	modeErr := u.report(ctx, scsi.ModeSenseCaching(modeLen), mode.Parse)
	if modeErr == nil && mode.WriteProtected != p.protected() {
		c.Outdated = true
	}
	c.Barred, err = p.barred(ctx, u, reserved(modeErr))
	c.Described = err == nil && (modeErr == nil || refused(modeErr))
	return c
}

// askAccess returns the unit's ALUA state on the path, or nil. I/O follows it from then on.
func (p *Path) askAccess(ctx context.Context, u unit, tpgs scsi.TPGS) *scsi.AccessState {
	names, _ := u.names(ctx) // an empty page names no port
	a, err := u.access(ctx, tpgs, names)
	if err != nil || !a.known {
		return nil
	}
	p.changeAccess(func(now *access) uint32 {
		a.link = now.link // this is no check of the identity
		*now = a
		return a.rank()
	})
	if a.rank() != rankOptimized {
		p.due.Store(min(p.due.Load(), int64(p.d.age()+recheckPause)))
	}
	return &a.state
}

// protected returns the write protection that the path has last been described with.
func (p *Path) protected() bool {
	p.d.mu.Lock()
	defer p.d.mu.Unlock()
	if p.described == nil {
		return p.d.Info().ReadOnly
	}
	return p.described.info.ReadOnly
}

// lastingRefusal returns err if it says that the unit is there but does not work, and otherwise nil.
// A unit that is busy, reserved, starting or served by another port does work.
func lastingRefusal(err error) error {
	e, ok := errors.AsType[*CommandError](err)
	if !ok || scsi.Status(e.Status) != scsi.CheckCondition || noSuchLUN(err) {
		return nil
	}
	if e.key() == scsi.UnitAttention || notReady(err) {
		return nil
	}
	return err
}
