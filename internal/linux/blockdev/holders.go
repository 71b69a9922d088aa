package blockdev

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/wire"
)

// Use is one way in which a device is in use.
type Use struct {
	// Device is the disk, one of its partitions, or a device on top of those.
	Device Device
	// How follows the device's name, as in "is mounted on /data".
	How string
	// Holder is the device that is built on it, if that is the use.
	Holder Device
}

func (use Use) isByHolder() bool { return use.Holder.Path != "" }

// Uses is what keeps a disk in use.
type Uses []Use

// mostUses is our choice: how many uses a message names.
const mostUses = 4

// Describe names the uses of d in one line that is safe to print.
func (uses Uses) Describe(d Device) string {
	if len(uses) > mostUses { // what keeps the holders busy says more than they do
		uses = slices.Concat(uses[:1], slices.DeleteFunc(slices.Clone(uses[1:]), Use.isByHolder),
			slices.DeleteFunc(slices.Clone(uses[1:]), func(use Use) bool { return !use.isByHolder() }))
	}
	var clauses []string
	for _, use := range uses[:min(len(uses), mostUses)] {
		subject := use.Device.Name()
		if use.Device == d {
			subject = "it"
		}
		clauses = append(clauses, subject+" "+use.How)
	}
	if len(uses) > mostUses {
		clauses = append(clauses, fmt.Sprintf("and %d more", len(uses)-mostUses))
	}
	return wire.Printable(strings.Join(clauses, "; "))
}

// Held returns [ErrHeld] for d, with the partitions and the holders by the names that an administrator knows.
func (d Device) Held() error {
	uses := d.Uses()
	for _, more := range []func() Uses{d.openersOfStack, d.mountsElsewhere} {
		if !slices.ContainsFunc(uses, func(use Use) bool { return !use.isByHolder() }) {
			uses = append(uses, more()...)
		}
	}
	if len(uses) == 0 {
		return fmt.Errorf("%s %w, perhaps after a lazy unmount, or by a driver of the kernel", d.Name(), ErrHeld)
	}
	return fmt.Errorf("%s %w: %s", d.Name(), ErrHeld, uses.Describe(d))
}

// Name returns the device's path. That of a device-mapper device is the one in /dev/mapper.
func (d Device) Name() string {
	if name := d.Sysfs().Text("dm/name"); name != "" {
		return "/dev/mapper/" + wire.Printable(name)
	}
	return d.Path
}

// Uses returns the holders, mounts and swap areas on d, on its partitions, and on all that is built on them.
// It opens no device, and sees only this namespace's mounts.
func (d Device) Uses() (uses Uses) {
	mounts := readMounts(d.Root, "self")
	swaps := readSwaps(d.Root)
	for _, device := range d.Stack() {
		for _, holder := range device.holders() {
			how := holder.role()
			said := slices.ContainsFunc(uses, func(use Use) bool { return use.Device == device && use.How == how })
			if how != "" && !said && how != device.role() { // a logical volume may have parts
				uses = append(uses, Use{device, how, holder})
			}
		}
		if m := device.mountIn(mounts); m != nil {
			uses = append(uses, Use{Device: device, How: "is mounted on " + m.Mountpoint})
		}
		if slices.ContainsFunc(swaps, device.is) {
			uses = append(uses, Use{Device: device, How: "is in use as swap"})
		}
	}
	return uses
}

// withPartitions returns d, and then its partitions.
func (d Device) withPartitions() []Device {
	devices := []Device{d}
	for _, name := range d.Sysfs().List("", filepath.Base(d.Path)+"*") {
		devices = append(devices, Device{d.Root, "/dev/" + name})
	}
	return devices
}

func (d Device) holders() (holders []Device) {
	for _, name := range d.Sysfs().List("holders", "*") {
		holders = append(holders, Device{d.Root, "/dev/" + name})
	}
	return holders
}

// Stack returns d, its partitions and all that is built on them, each once and the lowest first.
func (d Device) Stack() []Device {
	devices := d.withPartitions()
	for i := 0; i < len(devices); i++ {
		for _, holder := range devices[i].holders() {
			if !slices.Contains(devices, holder) {
				devices = append(devices, holder.withPartitions()...)
			}
		}
	}
	return devices
}

// Foundation returns d and the devices that it lies on: the disk of a partition, and those beneath a mapper or a RAID.
func (d Device) Foundation() []Device {
	dir := d.Sysfs()
	below := dir.List("slaves", "*")
	if dir.Has("partition") {
		own, _ := filepath.EvalSymlinks(dir.Path) // if it has just gone, there is no disk to find
		below = append(below, filepath.Base(filepath.Dir(own)))
	}
	devices := []Device{d}
	for _, name := range below {
		devices = append(devices, Device{d.Root, "/dev/" + name}.Foundation()...)
	}
	return devices
}

// role says what a device beneath d is to it. It is empty if d is only a partition of that device.
func (d Device) role() string {
	dir := d.Sysfs()
	name, uuid := dir.Text("dm/name"), dir.Text("dm/uuid")
	switch {
	case strings.HasPrefix(uuid, "mpath-"):
		return "is a path of the multipath map " + name
	case strings.HasPrefix(uuid, "part"):
		return ""
	case strings.HasPrefix(uuid, "LVM-"):
		return "is in the volume group " + volumeGroup(name)
	case strings.HasPrefix(uuid, "CRYPT-"):
		return "is beneath the encrypted volume " + name
	case name != "":
		return "is beneath the device-mapper device " + name
	case dir.Has("md"):
		return "is in the RAID array " + d.Path
	}
	return "is beneath " + d.Path
}

// volumeGroup reads the mapper name of a logical volume, GROUP-VOLUME, in which LVM doubles every other hyphen.
func volumeGroup(name string) string {
	group, _, _ := strings.Cut(strings.ReplaceAll(name, "--", "/"), "-")
	return strings.ReplaceAll(group, "/", "-")
}

// is reports whether a path in /dev leads to d.
func (d Device) is(path string) bool {
	if !strings.HasPrefix(path, "/dev/") { // any other may be on a file system that hangs
		return false
	}
	resolved, err := filepath.EvalSymlinks(filepath.Join(d.Root, path))
	return path == d.Path || path == d.Name() || err == nil && resolved == filepath.Join(d.Root, d.Path)
}

// mountIn returns the first mount of d, or nil.
func (d Device) mountIn(mounts []*mountinfo.Info) *mountinfo.Info {
	number := d.Sysfs().Text("dev")
	for _, m := range mounts {
		if fmt.Sprintf("%d:%d", m.Major, m.Minor) == number || m.Major == 0 && d.is(m.Source) { // Btrfs shows no number
			return m
		}
	}
	return nil
}

// readMounts returns the mounts that a process sees, or none if they cannot be read.
func readMounts(root, pid string) []*mountinfo.Info {
	f, err := os.Open(filepath.Join(root, "/proc", pid, "mountinfo"))
	if err != nil {
		return nil
	}
	defer f.Close()
	mounts, _ := mountinfo.GetMountsFromReader(f, nil)
	return mounts
}

func readSwaps(root string) (paths []string) {
	for line := range strings.Lines(sysfs.At(root, "/proc").Text("swaps")) {
		path, _, _ := strings.Cut(line, " ")
		paths = append(paths, path)
	}
	return paths
}
