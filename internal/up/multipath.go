package up

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/lvm"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/volume"
)

// udevTime is our choice: how long udev may keep a device open to probe it.
const udevTime = time.Second

func (s *survey) mapsOn(sessions ...backend.Attachment) (maps []multipath.Map) {
	for _, device := range devicesOf(sessions) {
		if m, ok := multipath.MapOn(s.block(device)); ok && !slices.Contains(maps, m) {
			maps = append(maps, m)
		}
	}
	return maps
}

// removeMaps removes the idle dm-multipath devices that would lose all their paths with the sessions, and hold them
// until then.
// Unless forced, a session that has to stay keeps all its devices.
func (s *survey) removeMaps(ctx context.Context, sessions []backend.Attachment, force bool) {
	maps := s.mapsOn(sessions...)
	if len(maps) == 0 {
		return
	}
	s.host.ReleaseVolumes(ctx, sessions, force)
	s.awaitIdle(ctx, maps)
	if s.host.ReleaseVolumes(ctx, sessions, force) { // udev has activated a volume group meanwhile
		s.awaitIdle(ctx, maps)
	}
	all := devicesOf(sessions)
	leaving := devicesOf(slices.DeleteFunc(slices.Clone(sessions), func(a backend.Attachment) bool {
		return !force && !s.canLeave(a, all)
	}))
	for _, m := range maps {
		if m.Within(leaving) && m.Idle() {
			online := lvm.OnlineOn(m.Stack())
			if err := m.RemoveIdle(ctx); err != nil {
				s.log().Warn().Err(err).Msg("a dm-multipath device stays")
			} else {
				online.Forget()
			}
		}
	}
}

// leaveIdleMaps takes those of sessions that nothing uses out of the maps that keep other paths.
func (s *survey) leaveIdleMaps(ctx context.Context, sessions []backend.Attachment) {
	s.awaitIdle(ctx, s.mapsOn(sessions...))
	idle := slices.DeleteFunc(slices.Clone(sessions), func(a backend.Attachment) bool {
		layered := slices.ContainsFunc(backend.Volumes(s.Root, a), volume.Disk.HasLayers) // they outlast one path
		return layered || s.held(a.Disks) != nil || s.opened(a.Disks) != nil
	})
	devices := devicesOf(idle)
	leaving := slices.DeleteFunc(idle, func(a backend.Attachment) bool { return s.mapsWithin(a, devices) })
	s.unmapped = append(s.unmapped, leaving...)
	if s.dry || len(leaving) == 0 {
		return
	}
	if err := s.host.LeaveMaps(ctx, leaving); err != nil {
		s.log().Warn().Err(err).Msg("a path stays in its dm-multipath device")
	}
}

// mapsWithin reports whether a's maps have no paths but those devices.
func (s *survey) mapsWithin(a backend.Attachment, devices []string) bool {
	return !slices.ContainsFunc(s.mapsOn(a), func(m multipath.Map) bool { return !m.Within(devices) })
}

// awaitIdle gives udev a moment to close the maps.
func (s *survey) awaitIdle(ctx context.Context, maps []multipath.Map) {
	busy := func(m multipath.Map) bool { return !m.Idle() }
	began := time.Now()
	for slices.ContainsFunc(maps, busy) && time.Since(began) < udevTime && ctx.Err() == nil {
		time.Sleep(udevTime / 20)
	}
}

// canLeave reports whether only idle dm-multipath devices, on no paths but those, keep a from a logout.
func (s *survey) canLeave(a backend.Attachment, paths []string) bool {
	var claims blockdev.Claims
	defer claims.Release()
	return isRunning(a) && !slices.ContainsFunc(a.Disks, func(d backend.Disk) bool {
		if m, ok := multipath.MapOn(s.block(d.Device)); ok {
			return !m.Within(paths) || !m.Idle()
		}
		return d.Device != "" && claims.Add(s.block(d.Device)) != nil
	})
}

// explainMaps gives the next step for a logout that a dm-multipath device has kept from happening.
func (s *survey) explainMaps(a backend.Attachment, err error) error {
	maps := s.mapsOn(a)
	if len(maps) == 0 || !errors.Is(err, blockdev.ErrHeld) {
		return err
	}
	m := maps[max(0, slices.IndexFunc(maps, func(m multipath.Map) bool { return !m.Idle() }))]
	return errcode.Wrap(errcode.InUse, err,
		"One of its disks is in use, or has a path that this config file does not name. Release it, "+
			"or run `multipath -f "+m.Name()+"`.")
}
