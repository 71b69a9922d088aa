package stats

import (
	"slices"

	"github.com/srpinit/srpinit/internal/health"
)

// Chosen is some disks on some of their paths. They stay chosen when a new login renames their devices.
// Its zero value is none.
type Chosen struct {
	paths map[chosenPath]bool
}

type chosenPath struct {
	disk DiskKey
	path PathKey
}

func keyOf(d health.Disk, p health.Path) chosenPath {
	return chosenPath{
		DiskKey{Target: d.Target, WWID: d.WWID, LUN: d.LUN}, PathKey{LocalPort: p.LocalPort, TargetPort: p.TargetPort},
	}
}

// Add chooses disks on the paths that they have.
func (c *Chosen) Add(disks []health.Disk) {
	if c.paths == nil {
		c.paths = make(map[chosenPath]bool)
	}
	for _, d := range disks {
		for _, p := range d.Paths {
			c.paths[keyOf(d, p)] = true
		}
	}
}

// Among returns what is chosen of disks.
func (c *Chosen) Among(disks []health.Disk) (chosen []health.Disk) {
	for _, d := range disks {
		d.Paths = slices.DeleteFunc(slices.Clone(d.Paths), func(p health.Path) bool { return !c.paths[keyOf(d, p)] })
		if len(d.Paths) > 0 {
			chosen = append(chosen, d)
		}
	}
	return chosen
}
