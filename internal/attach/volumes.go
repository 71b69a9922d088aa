package attach

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// forcedRelease is our choice: the longest that a forced logout spends on a release.
const forcedRelease = 5 * time.Second

// ReleaseVolumes deactivates the logical volumes and closes the containers on the disks of sessions that are about to
// go. A session that is down, has a disk in use, or shares a map with one that stays, keeps all of them.
// It reports whether it has released any. The logout names what stays.
func (h *Host) ReleaseVolumes(ctx context.Context, sessions []backend.Attachment, force bool) (released bool) {
	stacks := h.stacksOf(sessions)
	if len(devmapper.On(topsOf(stacks)...)) == 0 {
		return false
	}
	if deadline, ok := ctx.Deadline(); ok && force { // lvm may wait for a silent target, and the logout must not
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, min(forcedRelease, time.Until(deadline)/4))
		defer cancel()
	}
	stacks = slices.DeleteFunc(stacks, func(s stack) bool { return h.Settle(ctx, s.session).State != backend.Running })
	busy := slices.DeleteFunc(topsOf(stacks), func(d blockdev.Device) bool {
		return volume.Idle(ctx, d) && !claimedElsewhere(d)
	})
	tops := topsOf(leaving(stacks, busy))
	layers := devmapper.On(tops...)
	if err := volume.Release(ctx, tops...); err != nil {
		h.log.Warn().Msg(wire.Line("cannot release the volumes on the disks: " + err.Error()))
	}
	for _, l := range slices.Backward(layers) {
		if l.Exists() {
			continue
		}
		released = true
		if !l.IsPart() {
			h.log.Info().Msg("released " + l.String())
		}
	}
	return released
}

// claimedElsewhere reports whether a process or another namespace has claimed a part of d on which nothing is built.
func claimedElsewhere(d blockdev.Device) bool {
	var claims blockdev.Claims
	return slices.ContainsFunc(d.Stack(), func(part blockdev.Device) bool {
		defer claims.Release()
		if len(devmapper.On(part))+len(part.Mappers("")) > 0 {
			return false
		}
		return errors.Is(claims.Add(part), blockdev.ErrHeld)
	})
}

func devicePaths(sessions []backend.Attachment) (paths []string) {
	for _, d := range backend.Volumes("", sessions...) {
		paths = append(paths, d.Path)
	}
	return paths
}

// stack is a session with what lies directly beneath its volumes.
type stack struct {
	session backend.Attachment
	// tops has the device of each disk, or else its map. maps has only the maps.
	tops []blockdev.Device
	maps []multipath.Map
}

func (h *Host) stacksOf(sessions []backend.Attachment) (stacks []stack) {
	for _, a := range sessions {
		s := stack{session: a}
		for _, d := range backend.Volumes(h.Driver.Root, a) {
			if m, mapped := multipath.MapOn(d.Device); mapped {
				d.Device, s.maps = m.Device, append(s.maps, m)
			}
			s.tops = append(s.tops, d.Device)
		}
		stacks = append(stacks, s)
	}
	return stacks
}

// topsOf returns those of all the stacks, each once.
func topsOf(stacks []stack) (tops []blockdev.Device) {
	for _, s := range stacks {
		for _, d := range s.tops {
			if !slices.Contains(tops, d) {
				tops = append(tops, d)
			}
		}
	}
	return tops
}

// leaving drops the stacks that have a busy device. A session that stays keeps its maps, and they keep their other
// paths.
func leaving(stacks []stack, busy []blockdev.Device) []stack {
	for before := 0; before != len(stacks); {
		before = len(stacks)
		var paths []string
		for _, s := range stacks {
			paths = append(paths, devicePaths([]backend.Attachment{s.session})...)
		}
		stacks = slices.DeleteFunc(stacks, func(s stack) bool {
			return slices.ContainsFunc(s.tops, func(d blockdev.Device) bool { return slices.Contains(busy, d) }) ||
				slices.ContainsFunc(s.maps, func(m multipath.Map) bool { return !m.Within(paths) })
		})
	}
	return stacks
}

func (h *Host) hasMap(a backend.Attachment) bool {
	return len(h.Driver.MapsOn(devicePaths([]backend.Attachment{a}))) > 0
}

// logOutReleasing first releases the idle volumes of the sessions that no map keeps from a logout.
func (h *Host) logOutReleasing(
	ctx context.Context, sessions []backend.Attachment, force bool,
) (removed []backend.Attachment, failures []error) {
	unmapped := slices.DeleteFunc(slices.Clone(sessions), h.hasMap)
	h.ReleaseVolumes(ctx, unmapped, force)
	held := h.layersByPath(unmapped)
	notes := h.lvmNotesOn(sessions)
	defer func() { notes.forget(devicePaths(removed)) }()
	removed, failures = h.logOutLocked(ctx, sessions, force)
	h.abandon(held, devicePaths(removed))

	isRemoved := func(a backend.Attachment) bool {
		return slices.ContainsFunc(removed, func(gone backend.Attachment) bool { return sameName(a, gone) })
	}
	// udev may have activated a volume group just now, as it does soon after a login.
	if errors.Is(errors.Join(failures...), blockdev.ErrHeld) &&
		h.ReleaseVolumes(ctx, slices.DeleteFunc(unmapped, isRemoved), force) {
		var more []backend.Attachment
		more, failures = h.logOutLocked(ctx, slices.DeleteFunc(slices.Clone(sessions), isRemoved), force)
		removed = append(removed, more...)
	}
	return removed, failures
}

// layersByPath returns the layers on each disk that has no map. A map outlives its paths, and may get new ones.
func (h *Host) layersByPath(sessions []backend.Attachment) map[string][]devmapper.Layer {
	layers := make(map[string][]devmapper.Layer)
	for _, d := range backend.Volumes(h.Driver.Root, sessions...) {
		if _, mapped := multipath.MapOn(d.Device); !mapped {
			layers[d.Path] = devmapper.On(d.Device)
		}
	}
	return layers
}

// abandon has the kernel remove the layers that force has taken a disk from, once they are closed.
func (h *Host) abandon(held map[string][]devmapper.Layer, removed []string) {
	gone := func(path string) bool { return slices.Contains(removed, path) }
	lost := func(d blockdev.Device) bool {
		return devmapper.Gone(d) || slices.ContainsFunc(d.Foundation(), func(d blockdev.Device) bool { return gone(d.Path) })
	}
	for path, layers := range held {
		for _, l := range slices.Backward(layers) {
			if !gone(path) || !l.Exists() || !l.Lacks(lost) {
				continue
			}
			if err := l.RemoveOnceClosed(); err != nil {
				h.log.Warn().Err(err).Msg("a volume stays without its disk")
			}
		}
	}
}

// withOtherPaths adds our other kernel sessions to the services of sessions, from which a retired LUN goes too.
func (h *Host) withOtherPaths(ctx context.Context, sessions []backend.Attachment) []backend.Attachment {
	byKernel, _ := byBackend(sessions)
	if len(byKernel) == 0 {
		return sessions
	}
	others, _ := h.Kernel.List(ctx) // a map with a path that cannot be read keeps its volumes
	return slices.Concat(sessions, slices.DeleteFunc(others, func(other backend.Attachment) bool {
		return !other.Ours || !slices.ContainsFunc(byKernel, func(a backend.Attachment) bool {
			return a.IOCGUID == other.IOCGUID && a.IDExt == other.IDExt
		})
	}))
}

// pathsTo returns each disk of sessions whose LUN goes, as a session that has only that disk.
func pathsTo(sessions []backend.Attachment, goes func(backend.Attachment, uint64) bool) (paths []backend.Attachment) {
	for _, a := range sessions {
		for _, d := range a.Disks {
			if goes(a, d.Number) {
				path := a
				path.Disks = []backend.Disk{d}
				paths = append(paths, path)
			}
		}
	}
	return paths
}

// releaseLUNs is [Host.ReleaseVolumes] for each LUN among the results of [pathsTo].
func (h *Host) releaseLUNs(ctx context.Context, paths []backend.Attachment, force bool) {
	byLUN := make(map[uint64][]backend.Attachment)
	for _, path := range paths {
		lun := path.Disks[0].Number
		byLUN[lun] = append(byLUN[lun], path)
	}
	for _, own := range byLUN {
		h.ReleaseVolumes(ctx, own, force)
	}
}

// lostDevices returns the devices of sessions that these no longer have in after.
func lostDevices(sessions, after []backend.Attachment) []string {
	changed := slices.DeleteFunc(slices.Clone(sessions), func(a backend.Attachment) bool {
		return !slices.ContainsFunc(after, func(b backend.Attachment) bool { return sameName(a, b) })
	})
	left := devicePaths(after)
	return slices.DeleteFunc(devicePaths(changed), func(path string) bool { return slices.Contains(left, path) })
}
