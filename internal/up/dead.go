package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/volume"
)

// mountState is the state of a mount that the record has.
type mountState int

const (
	// absent is not mounted, or what is mounted there is another disk.
	absent mountState = iota
	// alive has its disk, although the path may be down for now.
	alive
	// failing is on a disk that is attached, and fails its writes or all I/O.
	failing
	// pathless is on a dm-multipath device that has lost all its paths. An unmount could wait for ever.
	pathless
	// dead has outlived its disk, as after a forced logout.
	dead
)

func (s *survey) stateOf(path string) mountState {
	made, ours := s.record.Mounts[path]
	if !ours || s.table.At(path) != made.Device {
		return absent
	}
	if len(s.severed(made.Device)) > 0 {
		return dead
	}
	own, working, other := s.disksBeneath(made)
	switch {
	case working:
		return alive
	case own:
		return failing
	case other:
		return absent
	case s.partial != nil: // its session may be one of those that cannot be read
		return alive
	// Only an NBD device stays when its disk goes.
	case strings.HasPrefix(made.Device, "/dev/nbd") || !s.block(made.Device).Sysfs().Has(""):
		return dead
	case strings.HasPrefix(made.Device, "/dev/dm-"):
		return pathless
	}
	return absent
}

// disksBeneath reports whether a mount lies on its own disk, whether that works, and whether it lies on another.
func (s *survey) disksBeneath(made mountRecord) (own, working, other bool) {
	for _, a := range s.all {
		for _, d := range a.Disks {
			if d.Device != "" && s.block(d.Device).Underlies(s.block(made.Device)) {
				same := d.HasWWID(made.WWID)
				own, working, other = own || same, working || same && d.Problem == "", other || !same
			}
		}
	}
	if l, isLayer := devmapper.At(s.block(made.Device)); isLayer && own { // it may need several disks, or any one
		working = !l.Lacks(s.fails)
	}
	return own, working, other
}

// fails reports whether a device lies on attached disks, and all of them have a problem.
func (s *survey) fails(device blockdev.Device) bool {
	paths := slices.DeleteFunc(s.disks(s.all, nil), func(d volume.Disk) bool { return !d.Underlies(device) })
	return len(paths) > 0 && !slices.ContainsFunc(paths, func(d volume.Disk) bool { return !d.Lost })
}

// severed returns the layers that a device is or lies on, if it has outlived a disk beneath it.
func (s *survey) severed(device string) []devmapper.Layer {
	attached := func(path string) bool { return s.partial != nil || slices.Contains(devicesOf(s.all), path) }
	return volume.Severed(s.block(device), attached)
}

var (
	errFailing = errcode.Wrap(errcode.Failed, errors.New("its disk fails I/O"),
		"`srpinit status` says why, and `srpinit doctor` says what to do.")
	errPathless = errcode.Wrap(errcode.TimedOut, errors.New("its dm-multipath device has no path"),
		"multipathd adds them as they return; `multipath -ll` shows them.")
)

// deadIn returns the dead mounts on m's path and in it, children first.
func (s *survey) deadIn(m *mount) (paths []string) {
	dir := volume.Canonical(m.Name)
	for path := range s.record.Mounts {
		if at := volume.Canonical(path); (at == dir || volume.Below(at, dir)) && s.stateOf(path) == dead {
			paths = append(paths, path)
		}
	}
	slices.SortFunc(paths, childrenFirst)
	return paths
}

func childrenFirst(a, b string) int { return cmp.Compare(volume.Canonical(b), volume.Canonical(a)) }

// clearDead unmounts those that are in m's way.
func (s *survey) clearDead(ctx context.Context, m *mount) error {
	for _, path := range s.deadIn(m) {
		if err := s.unmountDead(ctx, path); err != nil {
			return err
		}
	}
	return nil
}

// clearSevered unmounts the dead mounts on layers, as those keep the names of their volume groups and containers.
func (s *survey) clearSevered(ctx context.Context) {
	for _, path := range slices.SortedFunc(maps.Keys(s.record.Mounts), childrenFirst) {
		if device := s.record.Mounts[path].Device; s.table.At(path) == device && len(s.severed(device)) > 0 {
			_ = s.unmountDead(ctx, path) // its own step meets the same failure
		}
	}
}

func (s *survey) unmountDead(ctx context.Context, path string) error {
	if !s.dry {
		layers := s.severed(s.record.Mounts[path].Device)
		if err := volume.Unmount(path, false); errors.Is(err, syscall.EBUSY) {
			return errcode.Wrap(errcode.InUse, fmt.Errorf("the mount on %s has lost its disk, and is still in use", path),
				"`fuser -vm` on that directory shows which processes use it.")
		} else if err != nil {
			return fmt.Errorf("unmount %s, which has lost its disk: %w", path, err)
		}
		s.log().Warn().Str("mount", path).Msg("unmounted it, as it had lost its disk")
		_ = volume.Discard(ctx, layers) // another mount may still be on them
	}
	s.forget(path)
	return nil
}

// forget notes an unmount.
func (s *survey) forget(path string) {
	s.unmounted = append(s.unmounted, s.record.Mounts[path].Device)
	delete(s.record.Mounts, path)
	delete(s.table, volume.Canonical(path))
}
