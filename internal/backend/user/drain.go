package user

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/session"
)

// errDrained is why a path is not used.
var errDrained = errors.New("its port is drained")

// quietTime is our choice: how long a drain waits for the commands in flight on a path.
const quietTime = 5 * time.Second

// drainOf returns the drain that keeps p out of use.
func drainOf(drains resolve.DrainTable, p backend.Path) (resolve.Drain, bool) {
	return drains.Covers(p.LocalPort(), p.Address)
}

// CanDrain fails unless the session could do without the selected paths. It changes nothing.
// disks is those that must keep a path if they have one.
func (s *Session) CanDrain(ctx context.Context, selects func(backend.Path) bool, disks []*Disk) error {
	paths := s.listPaths()
	others := slices.DeleteFunc(slices.Clone(paths), func(p *path) bool { return selects(p.Path) })
	if len(others) == len(paths) {
		return nil
	}
	if state, why := s.State(); state != session.Running {
		return errNoOtherPath(fmt.Errorf("the session is %v: %w", state, why))
	}
	if len(others) == 0 {
		return errNoOtherPath(errors.New("the session has none to spare"))
	}
	if !slices.ContainsFunc(s.runningPaths(), func(p *path) bool { return selects(p.Path) }) {
		disks = nil // they lose nothing
	}
	failures := fanout.Map(len(others), others, func(p *path) error { return p.prove(ctx, disks) })
	if !slices.Contains(failures, nil) {
		return errNoOtherPath(describeFailures(others, failures))
	}
	for _, d := range disks {
		if err := d.keepsAPath(others, slices.Clone(failures)); err != nil {
			return errNoOtherPath(fmt.Errorf("LUN %d: %w", d.Info().Number, err))
		}
	}
	return nil
}

// prove fails unless the path answers now, and carries full-size packets. It brings the disks' status there up to date.
func (p *path) prove(ctx context.Context, disks []*Disk) error {
	if p.drained() {
		return errDrained
	}
	p.check(ctx)
	if !p.runs() {
		if described := p.describe(false); described.Reason != "" {
			return errors.New(described.Reason)
		}
		return errors.New("the target takes no further channel")
	}
	if lossy := p.condition().lossy; lossy != nil {
		return lossy
	}
	up, stop := p.whileUp(ctx)
	defer stop()
	fanout.Map(parallelDisks, disks, func(d *Disk) error { return d.Confirm(up) }) // the path's status has the result
	_, err := p.examine(ctx, disks)
	return err
}

// keepsAPath fails if the disk has a path that is ready, but not among others. failures has one for each of those.
func (d *Disk) keepsAPath(others []*path, failures []error) error {
	if !slices.ContainsFunc(d.s.listPaths(), func(p *path) bool { return d.status(p).Ready }) {
		return nil
	}
	for i, p := range others {
		switch there := d.describe(p); {
		case failures[i] != nil:
		case there.Problem != "":
			failures[i] = errors.New(there.Problem)
		case !there.Access.Active():
			failures[i] = fmt.Errorf("its ALUA state is %s", there.Access)
		case !d.status(p).Ready:
			failures[i] = errors.New("it is not ready")
		default:
			return nil
		}
	}
	return describeFailures(others, failures)
}

// ApplyDrains takes the drained paths out of use, and has those log in whose drain has ended.
// If one of the disks would have no other path, it fails and changes nothing. With force it goes on, and I/O waits.
func (s *Session) ApplyDrains(ctx context.Context, disks []*Disk, force bool) error {
	leaving := slices.DeleteFunc(s.runningPaths(), func(p *path) bool { return !p.drained() })
	if len(leaving) == 0 {
		s.CheckPaths(ctx)
		return nil
	}
	if !force {
		selects := func(route backend.Path) bool {
			return slices.ContainsFunc(leaving, func(p *path) bool { return p.Path == route })
		}
		if err := s.CanDrain(ctx, selects, disks); err != nil {
			return err
		}
	}
	return s.leave(ctx, leaving, force)
}

// leave waits for the I/O on some paths, flushes through them, and disconnects them.
// If that would leave a write in doubt, it fails and changes nothing, unless it is forced.
func (s *Session) leave(ctx context.Context, paths []*path, force bool) error {
	ctx, cancel := errcode.WithTimeout(ctx, quietTime)
	defer cancel()
	var used []*diskPath
	for _, d := range s.listDisks() {
		for _, p := range paths {
			if on := d.on(p); on != nil {
				used = append(used, on)
				defer on.Undrain() // then dial keeps I/O off the path
			}
		}
	}
	failures := fanout.Map(max(len(used), 1), used, func(on *diskPath) error { return on.Drain(ctx) })
	if i := slices.IndexFunc(failures, func(err error) bool { return err != nil }); i >= 0 && !force {
		err := fmt.Errorf("move from %s: %w", s.pathOf(used[i].Path).Address, failures[i])
		return errcode.Wrap(errcode.InUse, err, "Try again once `srpinit status` shows that the session works.")
	}
	for _, p := range paths {
		p.nexus.Load().Disconnect(errDrained)
	}
	return nil
}

// describeFailures joins the failures of paths in one line.
func describeFailures(paths []*path, failures []error) error {
	var parts []string
	for i, err := range failures {
		parts = append(parts, fmt.Sprintf("%s: %v", paths[i].Address, err))
	}
	return errors.New(strings.Join(parts, "; "))
}

func errNoOtherPath(cause error) error {
	return errcode.Wrap(errcode.InUse, fmt.Errorf("no other path works: %w", cause),
		"Repair another path, or log in to another address of the target first.")
}
