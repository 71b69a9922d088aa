package ibsrp

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// Leaving is a disk that is to be taken from a session.
type Leaving struct {
	Session Session
	Disk    Disk
	// Flush is false where the path or the LUN would refuse it.
	Flush bool
}

// Remove takes the paths of one LUN from their sessions, with their multipath map. Unless forced, it changes nothing
// if the LUN is in use or cannot be flushed. It calls commit just before it deletes the devices.
// The caller holds [Driver.LockLogouts].
func (d Driver) Remove(ctx context.Context, paths []Leaving, force bool, commit func() error) error {
	var devices, flushed []string
	for _, p := range paths {
		devices = append(devices, p.Disk.Device)
		if p.Flush {
			flushed = append(flushed, p.Disk.Device)
		}
	}
	if err := d.AwaitClosed(ctx, devices); err != nil && !force {
		return err
	}
	maps := d.MapsOn(devices)
	for _, m := range maps {
		if err := d.awaitIdle(ctx, m, devices, len(flushed) == 0); err != nil && !force {
			return err
		}
	}
	flush := d.diskFlusher(new(Flushes), func(device string) diskPath {
		p := paths[slices.Index(devices, device)]
		return diskPath{p.Session, p.Disk}
	})
	unmapped := slices.DeleteFunc(slices.Clone(devices), func(device string) bool {
		_, mapped := multipath.MapOn(d.Block(device))
		return mapped
	})
	release, err := d.quiesce(ctx, unmapped, flushed, force, flush)
	if err != nil {
		return err
	}
	defer release()
	var claims blockdev.Claims // or multipathd could make the map again
	defer claims.Release()
	for _, m := range maps {
		if !m.Within(devices) { // only if forced
			continue
		}
		if force && !m.Idle() {
			_ = d.multipathd().StopQueueing(ctx, m) // so that its I/O fails instead of waiting; force never fails
		} else if err := d.dissolve(ctx, m, &claims); err != nil && !force {
			return err
		}
	}
	if err := commit(); err != nil {
		return err
	}
	for _, p := range paths {
		err = errors.Join(err, d.deleteUnit(ctx, p.Session, p.Disk.Number))
	}
	for _, p := range paths {
		_ = d.noteRemoved(ctx, p.Session, p.Disk.Number) // without the note, a retirement finds no such LUN
	}
	return err
}

// MapsOn returns the multipath maps that have any of the devices as a path.
func (d Driver) MapsOn(devices []string) (maps []multipath.Map) {
	for _, device := range devices {
		if m, ok := multipath.MapOn(d.Block(device)); ok && !slices.Contains(maps, m) {
			maps = append(maps, m)
		}
	}
	return maps
}

// CheckClosed fails if a process has one of the devices open. A claim would not notice that.
func (d Driver) CheckClosed(devices []string) error {
	var disks []blockdev.Device
	for _, device := range devices {
		disks = append(disks, d.Block(device))
	}
	openers := blockdev.Openers(disks, HelperName)
	for _, disk := range disks {
		if uses := openers[disk]; len(uses) > 0 {
			return fmt.Errorf("%s %w: %s", disk.Path, blockdev.ErrHeld, uses.Describe(disk))
		}
	}
	return nil
}

// AwaitClosed is [Driver.CheckClosed], but waits for a program that only looks at a device.
func (d Driver) AwaitClosed(ctx context.Context, devices []string) (err error) {
	blockdev.StaysOpen(ctx, func() bool {
		err = d.CheckClosed(devices)
		return err != nil
	})
	return err
}

func (d Driver) multipathd() multipath.Daemon { return multipath.Daemon{Root: d.Root} }

// awaitIdle fails if a map is in use, or has a path beside devices.
func (d Driver) awaitIdle(ctx context.Context, m multipath.Map, devices []string, dead bool) error {
	if !m.Within(devices) {
		return fmt.Errorf("%s %w: it has paths that would stay", m.Name(), blockdev.ErrHeld)
	}
	return d.multipathd().AwaitIdle(ctx, m, dead)
}

// dissolve removes an idle map, and claims its paths.
func (d Driver) dissolve(ctx context.Context, m multipath.Map, claims *blockdev.Claims) error {
	paths := m.Paths()
	if err := m.RemoveIdle(ctx); err != nil {
		return err
	}
	for _, path := range paths {
		if err := claims.Add(d.Block(path)); err != nil {
			return err
		}
	}
	return nil
}

func (d Driver) deleteUnit(ctx context.Context, s Session, lun uint64) error {
	unit := d.unit(s, lun)
	if !d.exists(s) || !unit.Has("") {
		return nil
	}
	if err := d.Store(context.WithoutCancel(ctx), filepath.Join(unit.Path, "delete"), "1"); err != nil {
		return fmt.Errorf("remove LUN %d from %s: %w", lun, s.Name, err)
	}
	return nil
}
