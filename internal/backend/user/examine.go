package user

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// answer is what one path says of the target's LUNs, and of the disks that have answered there.
type answer struct {
	path   *path
	listed []uint64
	disks  map[*Disk]lunstat.Condition
}

// Examine asks every path that runs which LUNs it has, and what has become of these disks.
// It changes nothing on the target. It fails only if no path answers.
func (s *Session) Examine(ctx context.Context, disks []*Disk) (found lunstat.Findings, err error) {
	running := s.runningPaths()
	if len(running) == 0 {
		return found, backend.ErrNoPath
	}
	answers, err := fanout.Collect(len(running), running, func(p *path) (answer, error) { return p.examine(ctx, disks) })
	if len(answers) == 0 {
		return found, err
	}
	for _, a := range answers {
		found.Listed = append(found.Listed, a.listed...)
	}
	found.Listed = slices.Compact(slices.Sorted(slices.Values(found.Listed)))
	for _, d := range disks {
		found.Disks = append(found.Disks, d.sumUp(answers))
	}
	return found, nil
}

func (p *path) examine(ctx context.Context, disks []*Disk) (answer, error) {
	ctx, stop := p.whileUp(ctx)
	defer stop()
	numbers, err := disk.List(ctx, p.nexus.Load(), len(disks))
	if err != nil {
		return answer{}, err
	}
	a, plan := answer{path: p, disks: make(map[*Disk]lunstat.Condition)}, p.s.Nexus()
	for _, number := range numbers {
		if lun, ok := plan.NumberFrom(p.key, number); ok {
			a.listed = append(a.listed, lun)
		}
	}
	conditions := fanout.Map(parallelDisks, disks, func(d *Disk) *lunstat.Condition {
		return d.examine(ctx, p, numbers)
	})
	for i, c := range conditions {
		if c != nil {
			a.disks[disks[i]] = *c
		}
	}
	return a, nil
}

// examine returns nil if the path tells nothing of the disk. listed is the LUNs that the path has.
func (d *Disk) examine(ctx context.Context, p *path, listed []uint64) *lunstat.Condition {
	on := d.on(p)
	if on == nil {
		return nil
	}
	c, err := on.examine(ctx, listed)
	if err != nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	on.examined = c.After(on.examined)
	return &c
}

// examine sends no command to a LUN that is not listed, since Linux's target logs each.
func (on *diskPath) examine(ctx context.Context, listed []uint64) (lunstat.Condition, error) {
	if slices.Contains(listed, on.LUN()) {
		return on.Examine(ctx)
	}
	found, err := disk.Examine(ctx, on.Nexus(), []*disk.Path{on.Path})
	if err != nil {
		return lunstat.Condition{}, err
	}
	return found.Disks[0], nil
}

// sumUp returns the disk's condition on its best path. The disk is gone only if every service says so.
func (d *Disk) sumUp(answers []answer) lunstat.Condition {
	var conditions []lunstat.Condition
	heard := make(map[string]bool)
	for _, a := range answers {
		if c, ok := a.disks[d]; ok {
			conditions, heard[a.path.key] = append(conditions, c), true
		}
	}
	if len(conditions) == 0 {
		return lunstat.Condition{}
	}
	best := slices.MinFunc(conditions, func(a, b lunstat.Condition) int { return cmp.Compare(rank(a), rank(b)) })
	for _, c := range conditions {
		best.Outdated, best.WriteLost = best.Outdated || c.Outdated, cmp.Or(best.WriteLost, c.WriteLost)
	}
	unheard := slices.ContainsFunc(d.s.listPaths(), func(p *path) bool { return d.on(p) != nil && !heard[p.key] })
	best.Gone = best.Gone && !unheard
	return best
}

// rank orders conditions from the best to the worst.
func rank(c lunstat.Condition) int {
	switch {
	case c.Gone:
		return 6
	case c.Refusal != nil:
		return 5
	case !accessOf(c.Access).Active():
		return 4
	case !c.Described:
		return 3
	}
	return int(c.Barred)
}

// accessStates is from the best to the worst.
var accessStates = []struct {
	state scsi.AccessState
	name  backend.Access
}{
	{scsi.AccessOptimized, backend.AccessOptimized},
	{scsi.AccessNonOptimized, backend.AccessNonOptimized},
	{scsi.AccessTransitioning, backend.AccessTransitioning},
	{scsi.AccessStandby, backend.AccessStandby},
	{scsi.AccessUnavailable, backend.AccessUnavailable},
	{scsi.AccessOffline, backend.AccessOffline},
}

func accessOf(state *scsi.AccessState) backend.Access {
	for _, known := range accessStates {
		if state != nil && *state == known.state {
			return known.name
		}
	}
	return ""
}

// Conditions returns the disk's condition on each of the session's paths, and its best ALUA state.
// Nothing is known of a path that is down.
func (d *Disk) Conditions() (paths []backend.DiskPath, best backend.Access) {
	for _, p := range d.s.listPaths() {
		paths = append(paths, d.describe(p))
	}
	for _, known := range accessStates {
		if slices.ContainsFunc(paths, func(p backend.DiskPath) bool { return p.Access == known.name && p.Fault == "" }) {
			return paths, known.name
		}
	}
	return paths, ""
}

func (d *Disk) describe(p *path) backend.DiskPath {
	on := d.on(p)
	switch {
	case !p.runs():
		return backend.DiskPath{}
	case on == nil:
		return backend.DiskPath{Fault: backend.FaultGone, Problem: "nothing shows that the disk is behind this path"}
	}
	described := describeStatus(on.Status())
	d.mu.Lock()
	defer d.mu.Unlock()
	switch c := on.examined; {
	case c.Gone:
		described.Fault, described.Problem = backend.FaultGone, "the target does not have it there"
	case described.Fault != "":
	case c.Refusal != nil:
		described.Fault, described.Problem = backend.FaultRefusing, c.Refusal.Error()
	case c.Barred == lunstat.BarredAll:
		described.Fault, described.Problem = backend.FaultReserved, "a reservation refuses this path"
	}
	return described
}

func describeStatus(status disk.PathStatus) backend.DiskPath {
	described := backend.DiskPath{Access: accessOf(status.Access)}
	switch {
	case status.Problem == nil, errors.Is(status.Problem, disk.ErrStandby):
	case errors.Is(status.Problem, disk.ErrChanged):
		described.Fault, described.Problem = backend.FaultChanged, status.Problem.Error()
	default:
		described.Fault, described.Problem = backend.FaultRefusing, status.Problem.Error()
	}
	return described
}
