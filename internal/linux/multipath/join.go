package multipath

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// Why a disk gets no map, however long one waits.
var (
	ErrBlacklisted = errors.New("the disk is on multipathd's blacklist")
	ErrStranger    = errors.New("multipathd would join its paths with a device that may be another disk")
)

// Final reports whether waiting is no use after err.
func Final(err error) bool {
	return errors.Is(err, ErrNotRunning) || errors.Is(err, ErrBlacklisted) || errors.Is(err, ErrStranger)
}

// AwaitsUdev says that multipathd has not been told of a device yet.
type AwaitsUdev struct{ Device string }

func (e AwaitsUdev) Error() string { return "multipathd waits for udev to finish with " + e.Device }

// Seen fails until multipathd has looked at each of one disk's paths. By then it has made the map, if it does so
// by itself. The result has multipathd's WWID of each device that it knows.
func (d Daemon) Seen(ctx context.Context, paths []blockdev.Device) (wwids map[string]string, err error) {
	wwids, err = d.table(ctx, "paths", "%d", "%w")
	if err != nil {
		return nil, err
	}
	blacklisted := 0
	for _, path := range paths {
		name := filepath.Base(path.Path)
		if isAnothers(wwids[name], path) {
			return nil, AwaitsUdev{path.Path}
		}
		if wwids[name] != "" {
			continue
		}
		// Told of a path before udev has its WWID, multipathd puts it aside for 10 s.
		if !udevKnows(path) || d.isBusy(ctx) {
			return nil, AwaitsUdev{path.Path}
		}
		answer, err := d.ask(ctx, "add path "+name)
		if err != nil {
			return nil, err
		}
		if answer != "blacklisted" {
			return nil, AwaitsUdev{path.Path} // the next look finds it
		}
		blacklisted++
	}
	if blacklisted == len(paths) {
		return nil, ErrBlacklisted
	}
	return wwids, nil
}

// Join asks for the map of one disk, once multipathd has seen its running paths.
// all is those and the ones that are down.
// Under find_multipaths strict, multipathd then adds the disk to its wwids file.
func (d Daemon) Join(ctx context.Context, running, all []blockdev.Device) error {
	wwids, err := d.Seen(ctx, running)
	if err != nil {
		return err
	}
	var wwid string
	for _, path := range running {
		wwid = max(wwid, wwids[filepath.Base(path.Path)]) // a blacklisted one has none
	}
	for _, name := range slices.Sorted(maps.Keys(wwids)) {
		device := blockdev.Device{Root: d.Root, Path: "/dev/" + name}
		if wwids[name] == wwid && device.Sysfs().Has("") && !slices.Contains(all, device) {
			return fmt.Errorf("%w: %s", ErrStranger, device.Path)
		}
	}
	answer, err := d.ask(ctx, "add map "+wwid)
	if answer == "blacklisted" {
		return ErrBlacklisted
	}
	return err
}
