package kernel

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// Retired returns the LUNs that [Backend.Retire] keeps from a.
func (b *Backend) Retired(a backend.Attachment) []uint64 {
	if a.Frontend != backend.Kernel {
		return nil
	}
	return b.driver.Retired(SessionOf(a))
}

// Disown ends the care for those of sessions that a login with Adopt has reused.
func (b *Backend) Disown(sessions ...backend.Attachment) {
	for _, a := range sessions {
		if a.Frontend != backend.Kernel {
			continue
		}
		if err := b.driver.Disown(SessionOf(a)); err != nil {
			b.log.Warn().Err(err).Str("path", a.Name).Msg("the daemon goes on looking after the session's LUNs")
		}
	}
}

// Retire removes luns, with their maps, from sessions and from the other paths of ours to the same disks.
// They stay away until a login names them. Unless forced, a LUN that is in use or cannot be flushed stays.
func (b *Backend) Retire(
	ctx context.Context, sessions []backend.Attachment, luns []uint64, force bool,
) (after []backend.Attachment, failures []error) {
	sessions = b.withOtherPaths(ctx, sessions, luns)
	looks := b.lookAt(ctx, sessions, false)
	for _, lun := range slices.Compact(slices.Sorted(slices.Values(luns))) {
		if err := b.retire(ctx, looks, lun, force); err != nil {
			failures = append(failures, fmt.Errorf("retire LUN %d: %w", lun, errcode.NeedsRoot(err)))
		}
	}
	return b.describeAgain(sessions), failures
}

func (b *Backend) retire(ctx context.Context, looks []*look, lun uint64, force bool) error {
	paths, err := b.leaving(looks, force, func(n uint64) bool { return n == lun })
	if err != nil {
		return err
	}
	if len(paths) == 0 {
		b.log.Warn().Uint64("lun", lun).Msg("there is no disk at that LUN now; it is retired all the same")
	}
	return b.remove(ctx, paths, force, func() (err error) {
		for _, l := range looks { // also those that have lost the LUN already
			err = errors.Join(err, b.driver.SetRetired(ctx, l.Session, []uint64{lun}, true))
		}
		return err
	})
}

// Limit removes all but luns, with their maps, from those of sessions that are ours. None means all.
// A LUN that is in use or cannot be flushed stays.
func (b *Backend) Limit(
	ctx context.Context, sessions []backend.Attachment, luns []uint64,
) (after []backend.Attachment, failures []error) {
	unwanted := func(n uint64) bool { return len(luns) > 0 && !slices.Contains(luns, n) }
	var ours []backend.Attachment
	excess := false
	for _, a := range sessions {
		if !a.Ours {
			continue
		}
		if err := b.driver.WantOnly(ctx, SessionOf(a), luns); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", a.Name, errcode.NeedsRoot(err)))
		}
		disks, _ := b.driver.Disks(SessionOf(a))
		excess = excess || slices.ContainsFunc(disks, func(d ibsrp.Disk) bool { return unwanted(d.Number) })
		ours = append(ours, a)
	}
	if !excess {
		return sessions, failures
	}
	paths, err := b.leaving(b.lookAt(ctx, ours, false), false, unwanted)
	if err != nil {
		return sessions, append(failures, fmt.Errorf("the LUNs that are no longer wanted stay: %w", err))
	}
	var changes changeLog
	for _, paths := range b.byDisk(paths) {
		if err := b.remove(ctx, paths, false, func() error { return nil }); err != nil {
			err = fmt.Errorf("LUN %d is no longer wanted, but stays: %w", paths[0].Disk.Number, err)
			failures = append(failures, explainHeld(err, "Unmount or release it, and run `srpinit up` again."))
			continue
		}
		for _, p := range paths {
			changes.add(p.Session, p.Disk, "removed a disk that is no longer wanted")
		}
	}
	changes.write(b.log)
	return b.describeAgain(sessions), failures
}

// withOtherPaths adds the tended sessions that have the same service as one of named, or share the map of one of luns.
func (b *Backend) withOtherPaths(ctx context.Context, named []backend.Attachment, luns []uint64) []backend.Attachment {
	var maps []multipath.Map
	for _, a := range named {
		maps = append(maps, b.mapsOf(a, luns...)...)
	}
	sessions := slices.Clone(named)
	all, _ := b.List(ctx) // a map keeps a path that cannot be read, and so stays
	for _, a := range all {
		s := SessionOf(a)
		isNamed := slices.ContainsFunc(named, func(n backend.Attachment) bool { return s.Is(SessionOf(n)) })
		related := slices.ContainsFunc(named, func(n backend.Attachment) bool { return s.SameService(SessionOf(n)) }) ||
			slices.ContainsFunc(b.mapsOf(a, luns...), func(m multipath.Map) bool { return slices.Contains(maps, m) })
		if s.Tended() && related && !isNamed {
			sessions = append(sessions, a)
		}
	}
	return sessions
}

// leaving returns the paths of the chosen LUNs. The removal of a device waits for its path, unless the kernel has
// stopped waiting for that. With force, such a device is left for the daemon or a rescan.
func (b *Backend) leaving(looks []*look, force bool, chosen func(uint64) bool) (paths []ibsrp.Leaving, err error) {
	for _, l := range looks {
		for _, d := range l.disks {
			if !chosen(d.Number) {
				continue
			}
			waits := !l.running && l.State != ibsrp.FailFast || errors.Is(l.err, errNoAnswer)
			if waits && !force {
				return nil, fmt.Errorf("%s: %w", l.Name, blockdev.ErrBlocked)
			} else if waits {
				b.log.Warn().Str("path", l.Name).Str("device", d.Device).
					Msg("the path is down, so its device stays until the daemon or a rescan finds it running")
				continue
			}
			fault, _ := b.faultOf(l.Session, d, findingOf(l.survey, d.Number))
			paths = append(paths, ibsrp.Leaving{Session: l.Session, Disk: d, Flush: l.running && mayHaveCache(fault)})
		}
	}
	return paths, nil
}

// mayHaveCache reports whether a disk may still have writes to flush, even if it refuses to for now.
func mayHaveCache(fault backend.Fault) bool { return fault == "" || fault.Barred() }

// byDisk puts together the paths that have the same LUN of one service, or the same map.
func (b *Backend) byDisk(paths []ibsrp.Leaving) (groups [][]ibsrp.Leaving) {
	for _, p := range paths {
		m, mapped := multipath.MapOn(b.driver.Block(p.Disk.Device))
		i := slices.IndexFunc(groups, func(group []ibsrp.Leaving) bool {
			first := group[0]
			return first.Session.SameService(p.Session) && first.Disk.Number == p.Disk.Number ||
				mapped && slices.Contains(m.Paths(), first.Disk.Device)
		})
		if i < 0 {
			i = len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], p)
	}
	return groups
}

// remove is [ibsrp.Driver.Remove], while no other process takes anything from the sessions.
func (b *Backend) remove(ctx context.Context, paths []ibsrp.Leaving, force bool, commit func() error) error {
	var names []string
	for _, p := range paths {
		names = append(names, p.Session.Name)
	}
	unlock, err := b.driver.LockLogouts(ctx, names)
	if err != nil {
		return err
	}
	defer unlock()
	paths = slices.DeleteFunc(slices.Clone(paths), func(p ibsrp.Leaving) bool { // another may have been quicker
		disks, _ := b.driver.Disks(p.Session)
		return !slices.ContainsFunc(disks, func(d ibsrp.Disk) bool {
			return d.Number == p.Disk.Number && d.Device == p.Disk.Device && d.WWID == p.Disk.WWID
		})
	})
	return b.driver.Remove(ctx, paths, force, commit)
}

// explainHeld gives advice that fits a command without --force.
func explainHeld(err error, next string) error {
	if errors.Is(err, blockdev.ErrHeld) {
		return errcode.Wrap(errcode.InUse, err, next)
	}
	return errcode.NeedsRoot(err)
}

// describeAgain returns sessions with the disks that they have now.
func (b *Backend) describeAgain(sessions []backend.Attachment) []backend.Attachment {
	sessions = slices.Clone(sessions)
	for i, a := range sessions {
		sessions[i].Disks = b.Describe(SessionOf(a)).Disks
	}
	return sessions
}
