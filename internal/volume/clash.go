package volume

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/support/bytesize"
)

// ErrClash says that one WWID is on LUNs that are not one disk, as happens when a clone keeps its serial number.
var ErrClash = errors.New("different LUNs have the WWID")

// differs reports whether the sizes of two paths show that they lead to different disks. A size of zero is not known.
func (d Disk) differs(other Disk) bool {
	return d.Size > 0 && other.Size > 0 && (d.Size != other.Size || d.BlockSize != other.BlockSize)
}

// sameLUN reports whether two paths lead to one LUN of one controller.
func (d Disk) sameLUN(other Disk) bool { return d.Controller == other.Controller && d.LUN == other.LUN }

// clashes reports whether two devices have one WWID, but cannot be taken for paths to one disk.
func (d Disk) clashes(other Disk) bool {
	twice := d.Controller == other.Controller && d.LUN != other.LUN
	return d.WWID != "" && d.WWID == other.WWID && (twice || d.differs(other))
}

// mayBe reports whether two devices may be paths to one disk. Their sizes differ if only one has seen it grow.
func (d Disk) mayBe(other Disk) bool {
	return d.WWID != "" && d.WWID == other.WWID && (d.sameLUN(other) || !d.differs(other))
}

// WithWWID returns those of disks that have the WWID of d. Without one, that is d alone.
func WithWWID(d Disk, disks []Disk) []Disk {
	return slices.DeleteFunc(slices.Clone(disks), func(other Disk) bool {
		return other.Device != d.Device && (d.WWID == "" || other.WWID != d.WWID)
	})
}

// Clash names the LUNs that have the WWID of d, if they are not one disk. It wraps [ErrClash].
func Clash(d Disk, disks []Disk) error {
	paths := WithWWID(d, disks)
	if !slices.ContainsFunc(paths, func(p Disk) bool { return slices.ContainsFunc(paths, p.clashes) }) {
		return nil
	}
	var names []string
	for _, lun := range groupBy(paths, Disk.alike) {
		var devices []string
		for _, path := range lun {
			devices = append(devices, path.Path)
		}
		names = append(names,
			fmt.Sprintf("LUN %d (%s, %s)", lun[0].LUN, bytesize.Format(lun[0].Size), strings.Join(devices, " ")))
	}
	return fmt.Errorf("%w %s: %s", ErrClash, d.WWID, strings.Join(names, " and "))
}

// alike reports whether two paths have the same controller, LUN and size. It decides where the WWID cannot.
func (d Disk) alike(other Disk) bool { return d.sameLUN(other) && !d.differs(other) }

// Vouched reports whether more than their WWID says that paths lead to one disk: they
// have one controller and LUN, or the config file has them all under one target.
func Vouched(paths []Disk) bool {
	all := func(holds func(Disk) bool) bool {
		return !slices.ContainsFunc(paths, func(d Disk) bool { return !holds(d) })
	}
	return all(paths[0].sameLUN) || slices.ContainsFunc(paths[0].Targets, func(name string) bool {
		return all(func(d Disk) bool { return slices.Contains(d.Targets, name) })
	})
}

// byDisk returns the paths to each disk.
func byDisk(disks []Disk) (groups [][]Disk) {
	for _, paths := range groupBy(disks, func(a, b Disk) bool { return a.WWID != "" && a.WWID == b.WWID }) {
		if Clash(paths[0], paths) != nil {
			groups = append(groups, groupBy(paths, Disk.alike)...)
		} else {
			groups = append(groups, paths)
		}
	}
	return groups
}

func groupBy(disks []Disk, together func(a, b Disk) bool) (groups [][]Disk) {
	for _, d := range disks {
		i := slices.IndexFunc(groups, func(group []Disk) bool {
			return !slices.ContainsFunc(group, func(member Disk) bool { return !together(member, d) })
		})
		if i < 0 {
			groups = append(groups, []Disk{d})
		} else {
			groups[i] = append(groups[i], d)
		}
	}
	return groups
}
