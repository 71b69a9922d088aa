// Package devmapper reads and removes the layers that LVM and cryptsetup put on block devices.
package devmapper

import (
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/internal/wire"
)

// Layer is a device-mapper device that is an open container, a logical volume, or a part of one of those.
type Layer struct {
	Device     blockdev.Device
	Name, UUID string
}

// A logical volume's UUID is the prefix, its group's ID, its own ID, and for some parts a suffix.
const (
	logicalPrefix   = "LVM-"
	containerPrefix = "CRYPT-"
	idLen           = 32
)

// At returns the layer that d is, if it is one.
func At(d blockdev.Device) (Layer, bool) {
	dir := d.Sysfs()
	l := Layer{Device: d, Name: dir.Text("dm/name"), UUID: dir.Text("dm/uuid")}
	return l, l.IsLogical() || l.IsContainer()
}

func among(devices []blockdev.Device) (layers []Layer) {
	for _, d := range devices {
		if l, ok := At(d); ok && !slices.Contains(layers, l) {
			layers = append(layers, l)
		}
	}
	return layers
}

// All returns the layers of the machine at root.
func All(root string) []Layer {
	return among(devices(root, sysfs.At(root, "sys/class/block").List("", "dm-*")))
}

// On returns the layers anywhere above some disks and their partitions.
func On(disks ...blockdev.Device) []Layer {
	var stack []blockdev.Device
	for _, d := range disks {
		stack = append(stack, d.Stack()...)
	}
	return among(stack)
}

// Holding returns the layers that lie directly on d.
func Holding(d blockdev.Device) []Layer { return among(d.Mappers("")) }

// Above returns the layers on d itself, and those on them.
func Above(d blockdev.Device) []Layer {
	var stack []blockdev.Device
	for _, l := range Holding(d) {
		stack = append(stack, l.Device.Stack()...)
	}
	return among(stack)
}

// Beneath returns the layers that d is and lies on, d first.
func Beneath(d blockdev.Device) []Layer { return among(d.Foundation()) }

func devices(root string, names []string) (found []blockdev.Device) {
	for _, name := range names {
		found = append(found, blockdev.Device{Root: root, Path: "/dev/" + name})
	}
	return found
}

func (l Layer) holders() []string { return l.Device.Sysfs().List("holders", "*") }

// Lower returns the devices directly beneath l.
func (l Layer) Lower() []blockdev.Device {
	return devices(l.Device.Root, l.Device.Sysfs().List("slaves", "*"))
}

func (l Layer) String() string {
	if group, volume, ok := SplitName(l.Name); ok && l.IsLogical() {
		return "the logical volume " + wire.Printable(group+"/"+volume)
	}
	return "the container " + wire.Printable(l.Name)
}

// Paths returns the names that l has in /dev.
func (l Layer) Paths() []string {
	paths := []string{l.Device.Path, "/dev/mapper/" + l.Name}
	if group, volume, ok := SplitName(l.Name); ok && l.IsLogical() {
		paths = append(paths, "/dev/"+group+"/"+volume)
	}
	return paths
}

// IsLogical reports whether LVM has made l.
func (l Layer) IsLogical() bool { return strings.HasPrefix(l.UUID, logicalPrefix) }

// IsContainer reports whether cryptsetup has made l.
func (l Layer) IsContainer() bool { return strings.HasPrefix(l.UUID, containerPrefix) }

// GroupID returns the UUID of l's volume group, without hyphens. It is empty for a container.
func (l Layer) GroupID() string {
	if id, logical := strings.CutPrefix(l.UUID, logicalPrefix); logical {
		return id[:min(len(id), idLen)]
	}
	return ""
}

// LVM reserves these names for the parts of a volume. An image is one of the legs of a RAID or a mirror.
var (
	partName  = lazyregexp.New(`_([rm]image_|rmeta_|mlog|[tc]meta|[tcv]data|w?corig|vorigin|imeta|iorig)`)
	imageName = lazyregexp.New(`_[rm]image_\d+$`)
)

// IsPart reports whether LVM hides l inside another volume.
func (l Layer) IsPart() bool {
	_, volume, _ := SplitName(l.Name)
	return l.IsLogical() && !l.IsPool() && (len(l.UUID) > len(logicalPrefix)+2*idLen || partName.MatchString(volume))
}

// IsPool reports whether l stands for a thin pool.
func (l Layer) IsPool() bool { return l.IsLogical() && strings.HasSuffix(l.UUID, "-pool") }

// IsSnapshot reports whether l is a snapshot that is active whenever its origin is.
func (l Layer) IsSnapshot() bool {
	return l.IsLogical() && slices.ContainsFunc(among(l.Lower()), func(lower Layer) bool {
		return strings.HasSuffix(lower.UUID, "-cow")
	})
}

// HasOrigin reports whether the volume that l is a snapshot of is active. Both lie on the part that has its data.
func (l Layer) HasOrigin() bool {
	return slices.ContainsFunc(among(l.Lower()), func(lower Layer) bool {
		return slices.ContainsFunc(Holding(lower.Device), func(upper Layer) bool { return !upper.IsSnapshot() })
	})
}

// IsTop reports whether no device lies on l.
func (l Layer) IsTop() bool { return len(l.holders()) == 0 }

// Exists reports whether l's device is still l.
func (l Layer) Exists() bool { return l.Device.Sysfs().Text("dm/uuid") == l.UUID }

// Started reports whether l has had a table. It has a device a moment before that.
func (l Layer) Started() bool { return l.Device.Sysfs().Number("size") > 0 }

// Suspended reports whether I/O to l would wait.
func (l Layer) Suspended() bool { return l.Device.Sysfs().Text("dm/suspended") == "1" }

// Lacks reports whether l cannot work without the disks, partitions and maps for which lost is true.
// It takes a RAID to work while it has one leg.
func (l Layer) Lacks(lost func(blockdev.Device) bool) bool {
	var images, lostImages int
	for _, d := range l.Lower() {
		lower, isLayer := At(d)
		switch {
		case !isLayer:
			if lost(d) {
				return true
			}
		case imageName.MatchString(lower.Name):
			images++
			if lower.Lacks(lost) {
				lostImages++
			}
		case !strings.Contains(lower.Name, "_rmeta_") && lower.Lacks(lost):
			return true
		}
	}
	return images > 0 && lostImages == images
}

// Gone reports whether a device has been removed. A layer on it stays, and never works again.
func Gone(d blockdev.Device) bool { return !d.Sysfs().Has("") }

// JoinName returns the device-mapper name of a logical volume. LVM doubles the hyphens in both names.
func JoinName(group, volume string) string {
	return strings.ReplaceAll(group, "-", "--") + "-" + strings.ReplaceAll(volume, "-", "--")
}

// SplitName undoes [JoinName]. It drops the suffix of a part, such as -real.
func SplitName(name string) (group, volume string, ok bool) {
	names := strings.Split(strings.ReplaceAll(name, "--", "/"), "-")
	if len(names) < 2 || names[0] == "" || names[1] == "" {
		return "", "", false
	}
	return strings.ReplaceAll(names[0], "/", "-"), strings.ReplaceAll(names[1], "/", "-"), true
}
