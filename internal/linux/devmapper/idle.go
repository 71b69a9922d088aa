package devmapper

import (
	"slices"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// InUse reports whether anything but idle layers uses a device or its partitions. It overlooks the mounts of the
// unmounted devices. It opens no disk, and does not notice a process that has only the disk itself open.
func InUse(d blockdev.Device, unmounted ...string) bool {
	return Claimed(d, unmounted...) || slices.ContainsFunc(On(d), func(l Layer) bool {
		return !slices.Contains(unmounted, l.Device.Path) && l.Opened()
	})
}

// Claimed is the part of [InUse] that a short wait does not end: mounts, swap, and holders that are not layers.
func Claimed(d blockdev.Device, unmounted ...string) bool {
	foreign := func(l Layer) bool { return len(Holding(l.Device)) < len(l.holders()) }
	return slices.ContainsFunc(On(d), foreign) || slices.ContainsFunc(d.Uses(), func(use blockdev.Use) bool {
		if use.Holder.Path == "" {
			return !slices.Contains(unmounted, use.Device.Path)
		}
		_, isLayer := At(use.Holder)
		return !isLayer
	})
}
