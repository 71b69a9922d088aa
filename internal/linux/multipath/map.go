// Package multipath reads and removes dm-multipath devices, and asks multipathd for them.
package multipath

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
)

// Map is a dm-multipath device.
type Map struct{ blockdev.Device }

// MapOn returns the map that has d as a path, if there is one.
func MapOn(d blockdev.Device) (Map, bool) {
	if found := d.Mappers("mpath-"); len(found) > 0 {
		return Map{found[0]}, true
	}
	return Map{}, false
}

// MapUnder returns the map that d is, or is a partition of.
func MapUnder(d blockdev.Device) (Map, bool) {
	dir := d.Sysfs()
	uuid := dir.Text("dm/uuid")
	if slaves := dir.List("slaves", "*"); strings.HasPrefix(uuid, "part") && len(slaves) == 1 {
		return MapUnder(blockdev.Device{Root: d.Root, Path: "/dev/" + slaves[0]})
	}
	return Map{d}, strings.HasPrefix(uuid, "mpath-")
}

// Name returns the name that multipath uses for the map.
func (m Map) Name() string { return m.Sysfs().Text("dm/name") }

// Paths returns the devices beneath it.
func (m Map) Paths() (paths []string) {
	for _, name := range m.Sysfs().List("slaves", "*") {
		paths = append(paths, "/dev/"+name)
	}
	return paths
}

// Ready reports whether it takes I/O. A map holds its paths a moment before it does.
// One with another disk as a path is not ready: multipathd takes that path away when udev has caught up.
func (m Map) Ready() bool {
	dir := m.Sysfs()
	wwid := strings.TrimPrefix(dir.Text("dm/uuid"), "mpath-")
	mistaken := slices.ContainsFunc(m.Paths(), func(path string) bool {
		return isAnothers(wwid, blockdev.Device{Root: m.Root, Path: path})
	})
	return dir.Number("size") > 0 && dir.Text("dm/suspended") == "0" && !mistaken
}

// Within reports whether all of its paths are among some devices.
func (m Map) Within(devices []string) bool {
	return !slices.ContainsFunc(m.Paths(), func(path string) bool { return !slices.Contains(devices, path) })
}

// Idle reports whether only its partitions have the map open, and nothing has the partitions open.
func (m Map) Idle() bool {
	parts := m.Mappers("part")
	isOpen := func(d blockdev.Device, expected int) bool {
		status, err := mapperCall(d, unix.DM_DEV_STATUS)
		return err != nil || int(status.Open_count) > expected
	}
	return !isOpen(m.Device, len(parts)) &&
		!slices.ContainsFunc(parts, func(d blockdev.Device) bool { return isOpen(d, 0) })
}

// Remove removes the map and its partitions, as `multipath -f` does.
// The kernel refuses to remove a device that is open.
func (m Map) Remove() error {
	for _, d := range append(m.Mappers("part"), m.Device) {
		if _, err := mapperCall(d, unix.DM_DEV_REMOVE); err != nil {
			return fmt.Errorf("remove %s: %w", d.Path, err)
		}
	}
	return nil
}

func mapperCall(d blockdev.Device, request uintptr) (unix.DmIoctl, error) {
	dir := d.Sysfs()
	call, err := devmapper.Call(d.Root, dir.Text("dm/uuid"), request, 0)
	if err != nil {
		return call, cmp.Or(dir.Err, err)
	}
	return call, nil
}
