package lvm

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Online is the files in which LVM's udev rule has noted some physical volumes and their groups.
// Nothing removes them when a disk goes. The rule then takes the same disk under another number for a duplicate,
// and never activates its group again.
type Online []string

// OnlineOn returns the notes of the physical volumes among some devices.
func OnlineOn(devices []blockdev.Device) (files Online) {
	if len(devices) == 0 {
		return nil
	}
	var numbers []string
	for _, d := range devices {
		numbers = append(numbers, d.Sysfs().Text("dev"))
	}
	dir := sysfs.At(devices[0].Root, "run/lvm")
	for _, id := range dir.List("pvs_online", "*") {
		lines := strings.Fields(dir.Text("pvs_online/" + id)) // the device's number, and then KEY:VALUE
		if len(lines) == 0 || !slices.Contains(numbers, lines[0]) {
			continue
		}
		files = append(files, filepath.Join(dir.Path, "pvs_online", id))
		for _, line := range lines {
			if group, ok := strings.CutPrefix(line, "vg:"); ok && name.MatchString(group) && group != "." && group != ".." {
				files = append(files, filepath.Join(dir.Path, "vgs_online", group))
			}
		}
	}
	return files
}

// Forget has udev activate the groups again when their physical volumes next appear.
func (files Online) Forget() {
	for _, file := range files {
		_ = os.Remove(file) // lvm may have removed a group's already
	}
}
