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
	if len(h.layersOn(sessions)) == 0 {
		return false
	}
	if deadline, ok := ctx.Deadline(); ok && force { // lvm may wait for a silent target, and the logout must not
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, min(forcedRelease, time.Until(deadline)/4))
		defer cancel()
	}
	leaving := slices.DeleteFunc(slices.Clone(sessions), func(a backend.Attachment) bool {
		return h.Settle(ctx, a).State != backend.Running
	})
	var judged, busy []blockdev.Device
	for _, d := range h.topsOf(leaving) {
		if !slices.Contains(judged, d) && (!volume.Idle(ctx, d) || claimedElsewhere(d)) {
			busy = append(busy, d)
		}
		judged = append(judged, d)
	}
	for before := 0; before != len(leaving); { // a session that stays keeps its maps, and they keep their other paths
		before = len(leaving)
		paths := devicePaths(leaving)
		leaving = slices.DeleteFunc(leaving, func(a backend.Attachment) bool {
			return slices.ContainsFunc(h.topsOf([]backend.Attachment{a}), func(d blockdev.Device) bool {
				m, mapped := multipath.MapUnder(d)
				return slices.Contains(busy, d) || mapped && !m.Within(paths)
			})
		})
	}
	layers := h.layersOn(leaving)
	if err := volume.Release(ctx, h.topsOf(leaving)...); err != nil {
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

// topsOf returns the device of each disk of some sessions, or else its map.
func (h *Host) topsOf(sessions []backend.Attachment) (tops []blockdev.Device) {
	for _, d := range backend.Volumes(h.Driver.Root, sessions...) {
		if m, mapped := multipath.MapOn(d.Device); mapped {
			d.Device = m.Device
		}
		tops = append(tops, d.Device)
	}
	return tops
}

func (h *Host) layersOn(sessions []backend.Attachment) []devmapper.Layer {
	return devmapper.On(h.topsOf(sessions)...)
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
	removed, failures = h.logOutLocked(ctx, sessions, force)
	h.abandon(held, func(path string) bool { return slices.Contains(devicePaths(removed), path) })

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
func (h *Host) abandon(held map[string][]devmapper.Layer, gone func(path string) bool) {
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

// releaseRetired is [Host.ReleaseVolumes] for LUNs that go from sessions, and from our other paths to their services.
func (h *Host) releaseRetired(ctx context.Context, sessions []backend.Attachment, luns []uint64, force bool) {
	if len(h.layersOn(sessions)) == 0 {
		return
	}
	others, _ := h.Kernel.List(ctx) // a map with a path that cannot be read keeps its volumes
	others = slices.DeleteFunc(others, func(other backend.Attachment) bool {
		return !other.Ours || !slices.ContainsFunc(sessions, func(a backend.Attachment) bool {
			return a.Frontend == backend.Kernel && a.IOCGUID == other.IOCGUID && a.IDExt == other.IDExt
		})
	})
	h.releaseLUNs(ctx, slices.Concat(sessions, others), force, func(_ backend.Attachment, lun uint64) bool {
		return slices.Contains(luns, lun)
	})
}

// releaseLUNs is [Host.ReleaseVolumes] for each disk of sessions whose LUN goes.
func (h *Host) releaseLUNs(
	ctx context.Context, sessions []backend.Attachment, force bool, goes func(backend.Attachment, uint64) bool,
) {
	byLUN := make(map[uint64][]backend.Attachment)
	for _, a := range sessions {
		for _, d := range a.Disks {
			if goes(a, d.Number) {
				path := a
				path.Disks = []backend.Disk{d}
				byLUN[d.Number] = append(byLUN[d.Number], path)
			}
		}
	}
	for _, paths := range byLUN {
		h.ReleaseVolumes(ctx, paths, force)
	}
}
