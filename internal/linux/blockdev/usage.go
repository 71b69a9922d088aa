package blockdev

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// Mappers returns the device-mapper devices on d whose UUIDs have a prefix.
func (d Device) Mappers(prefix string) (found []Device) {
	for _, name := range d.Sysfs().List("holders", "dm-*") {
		holder := Device{Root: d.Root, Path: "/dev/" + name}
		if strings.HasPrefix(holder.Sysfs().Text("dm/uuid"), prefix) {
			found = append(found, holder)
		}
	}
	return found
}

// Written returns how many sectors have been written or discarded. counted is false if the kernel does not say.
func (d Device) Written() (sectors uint64, counted bool) {
	const writtenField, discardedField = 6, 13
	dir := d.Sysfs()
	counts := strings.Fields(dir.Text("stat"))
	if dir.Text("queue/iostats") != "1" || len(counts) <= discardedField {
		return 0, false
	}
	written, err := strconv.ParseUint(counts[writtenField], 10, 64)
	discarded, failure := strconv.ParseUint(counts[discardedField], 10, 64)
	return written + discarded, err == nil && failure == nil
}

// Unwritten reports whether it is known that d has seen no write and no discard.
func (d Device) Unwritten() bool {
	sectors, counted := d.Written()
	return counted && sectors == 0
}

// Used reports whether d is claimed, or may have been written to.
func (d Device) Used() bool { return !d.Unwritten() || d.Claimed() }

// Claimed reports whether d or a partition is held, or mounted in this namespace.
// It does not open d, as even a short claim of our own could make a mount fail.
func (d Device) Claimed() bool {
	dir := d.Sysfs()
	mounts, _ := mountinfo.GetMounts(nil) // without them, the holders decide
	for _, part := range append(dir.List("", filepath.Base(d.Path)+"*"), ".") {
		var major, minor int
		_, err := fmt.Sscanf(dir.Text(part+"/dev"), "%d:%d", &major, &minor)
		mounted := err == nil && slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool {
			// Btrfs shows no device number.
			return m.Major == major && m.Minor == minor || m.Major == 0 && d.Underlies(Device{d.Root, m.Source})
		})
		if mounted || len(dir.List(part+"/holders", "*")) > 0 {
			return true
		}
	}
	return false
}
