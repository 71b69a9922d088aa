package kernel

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// look is a session, and what its target has just said of its disks.
type look struct {
	ibsrp.Session
	disks  []ibsrp.Disk
	survey ibsrp.Survey
	// err says why the survey is not complete, or what could not be done about it.
	err error
	// running says that the path has passed its check.
	running bool
}

// lookAt checks the paths of sessions, and examines the disks of those that pass.
// For a rescan, it first brings back their disks that are offline, and goes on where a check could not tell.
func (b *Backend) lookAt(ctx context.Context, sessions []backend.Attachment, rescan bool) []*look {
	return fanout.Map(resolve.ParallelHosts, b.CheckPaths(ctx, sessions), func(a backend.Attachment) *look {
		l := &look{Session: SessionOf(a), running: a.State == backend.Running}
		l.State, l.Reason = a.State, a.Reason
		if l.running && rescan {
			b.driver.Revive(l.Session)
		}
		l.disks, _ = b.driver.Disks(l.Session)
		if a.Unchecked != "" && !rescan {
			l.err = errors.New(a.Unchecked)
		} else if l.running {
			l.survey, l.err = b.examine(ctx, l.Session, l.disks)
		}
		return l
	})
}

// refresh brings the disks of some sessions in line with their targets.
type refresh struct {
	*Backend
	looks []*look
	// removable reports whether a disk with a fault is to go, if it is not in use.
	removable func(ibsrp.Session, ibsrp.Disk, backend.Fault) bool
	// thorough has the kernel read each disk and scan again, even if the target's answers give no cause.
	thorough bool

	changes changeLog
	// failures is those that concern a LUN on all its paths.
	failures []error
}

// Rescan implements [backend.Backend]. A map follows only if all its paths are given to [Backend.RescanAll].
func (b *Backend) Rescan(ctx context.Context, a backend.Attachment) (backend.Attachment, error) {
	after, failures := b.RescanAll(ctx, []backend.Attachment{a}, true)
	return after[0], errors.Join(failures...)
}

// RescanAll has sessions pick up added, removed and grown LUNs, and changes of write protection. With replace, an idle
// disk that has shrunk or been swapped gives way to a new one. Where a path is down, the kernel reconnects sooner.
func (b *Backend) RescanAll(
	ctx context.Context, sessions []backend.Attachment, replace bool,
) (after []backend.Attachment, failures []error) {
	r := refresh{Backend: b, looks: b.lookAt(ctx, sessions, true), thorough: true}
	r.removable = func(_ ibsrp.Session, _ ibsrp.Disk, fault backend.Fault) bool {
		return fault == backend.FaultGone || replace && (fault == backend.FaultShrunk || fault == backend.FaultChanged)
	}
	r.run(ctx)
	for i, l := range r.looks {
		a := sessions[i]
		a.State, a.Reason = l.State, l.Reason
		if !l.running {
			l.err = errors.Join(backend.ErrNoPath, b.driver.Hasten(ctx, l.Session))
		}
		if l.err != nil {
			failures = append(failures, fmt.Errorf("rescan %s: %w", a.Name, errcode.NeedsRoot(l.err)))
		}
		disks, _ := b.driver.Disks(l.Session)
		a.Disks = b.newAttachment(l.Session, disks).Disks
		after = append(after, b.withFindings(a, disks, l.survey))
	}
	return after, append(failures, r.failures...)
}

// answers reports whether more commands may be sent on the path. One disk's failure does not say that they may not.
func (l *look) answers() bool {
	return l.running && !errors.Is(l.err, errNoAnswer) && (l.err == nil || len(l.survey.Findings) > 0)
}

// run reports whether it has changed anything.
func (r *refresh) run(ctx context.Context) bool {
	looks := slices.DeleteFunc(slices.Clone(r.looks), func(l *look) bool { return !l.answers() })
	r.removeFaulty(ctx, looks)
	fanout.Map(resolve.ParallelHosts, looks, func(l *look) bool {
		rereadErr := r.reread(ctx, l)
		l.err = errors.Join(l.err, rereadErr, r.add(ctx, l))
		return true
	})
	r.followWithMaps(ctx, looks)
	return r.changes.write(r.log)
}

// removeFaulty removes the removable disks, and the retired ones that another program's scan has brought back.
func (r *refresh) removeFaulty(ctx context.Context, looks []*look) {
	var leaving []ibsrp.Leaving
	reasons := make(map[string]string)
	for _, l := range looks {
		retired := r.driver.Retired(l.Session)
		for _, d := range l.disks {
			fault, problem := r.faultOf(l.Session, d, findingOf(l.survey, d.Number))
			if slices.Contains(retired, d.Number) {
				problem = "the LUN has been retired"
			} else if !r.removable(l.Session, d, fault) {
				continue
			}
			leaving = append(leaving, ibsrp.Leaving{Session: l.Session, Disk: d, Flush: mayHaveCache(fault)})
			reasons[d.Device] = problem
		}
	}
	for _, paths := range r.byDisk(leaving) {
		first := paths[0].Disk
		if err := r.remove(ctx, paths, false, func() error { return nil }); err != nil {
			err = fmt.Errorf("LUN %d stays, although %s: %w", first.Number, reasons[first.Device], err)
			r.failures = append(r.failures, explainHeld(err, "Unmount or release it, and rescan again."))
			continue
		}
		for _, p := range paths {
			r.changes.add(p.Session, p.Disk, "removed a disk, as "+reasons[first.Device])
			l := looks[slices.IndexFunc(looks, func(l *look) bool { return l.Is(p.Session) })]
			delete(l.survey.Findings, p.Disk.Number)
			l.disks = slices.DeleteFunc(l.disks, func(d ibsrp.Disk) bool { return d.Number == p.Disk.Number })
		}
	}
}

// reread has the kernel take in a disk's growth or write protection. It must not take in a fault,
// because the device would then pass for sound.
func (r *refresh) reread(ctx context.Context, l *look) (err error) {
	for i, d := range l.disks {
		found := findingOf(l.survey, d.Number)
		if fault, _ := r.faultOf(l.Session, d, found); found == nil || found.Size == 0 || fault != "" {
			continue
		}
		protectionDiffers := found.Protected != nil && *found.Protected != d.ReadOnly && !l.ReadOnly()
		if found.Size == d.Size && !protectionDiffers && !r.thorough {
			continue
		}
		now, failure := r.driver.Reread(ctx, l.Session, d)
		err = errors.Join(err, failure)
		l.disks[i] = now
		if now.Size > d.Size {
			r.changes.add(l.Session, now, "a disk has grown")
		}
		if now.ReadOnly != d.ReadOnly {
			r.changes.addProtection(l.Session, now)
		}
	}
	return err
}

// add scans for the LUNs that a session lacks.
func (r *refresh) add(ctx context.Context, l *look) error {
	luns := l.LUNs()
	switch {
	case r.thorough:
	case l.survey.Listed:
		luns = r.driver.Lacks(l.Session, l.survey.LUNs)
		if len(luns) == 0 {
			return nil
		}
	case len(luns) == 0 && len(r.driver.Retired(l.Session)) > 0:
		return nil // each scan would add the retired ones for a moment
	}
	err := r.driver.Scan(ctx, l.Session, luns)
	disks, late := r.driver.AwaitDisks(ctx, l.Session)
	err = errors.Join(err, late, r.driver.Protect(l.Session, disks))
	for _, d := range disks {
		if !slices.ContainsFunc(l.disks, func(old ibsrp.Disk) bool { return old.Number == d.Number }) {
			r.changes.add(l.Session, d, "added a disk")
		}
	}
	return err
}
