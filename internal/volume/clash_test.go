package volume

import (
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

func TestOneWWIDDoesNotProveOneDisk(t *testing.T) {
	tree := fakesys.Tree(t.TempDir())
	path := func(name, target string, lun uint64, size int64) Disk {
		d := disk(t, tree, name, "naa.6001")
		d.Targets = []string{target}
		d.Controller = target
		d.LUN = lun
		d.Size = size
		return d
	}
	two := path("sda", "t", 2, 64<<20)
	two.Mounted = true
	for _, tc := range []struct {
		name           string
		other          Disk
		clash, vouched bool
		want           string
	}{
		{"another size", path("sdb", "t", 3, 128<<20), true, true, "/dev/sdb"},
		{"another LUN of the controller", path("sdb", "t", 3, 64<<20), true, true, "/dev/sdb"},
		{"a clone on another target", path("sdb", "u", 2, 64<<20), false, false, "/dev/sdb"},
		{"a second path", path("sdb", "t", 2, 64<<20), false, true, "/dev/sda"},
		{"a path without a size", path("sdb", "t", 2, 0), false, true, "/dev/sda"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			disks := []Disk{two, tc.other}
			v, err := Find(config.Source{Value: tc.other.Targets[0], LUN: tc.other.LUN}, disks)
			check.That(t, err == nil && v.Path == tc.want, "got %s, %v", v.Path, err)
			check.Equal(t, Clash(two, disks) != nil, tc.clash)
			check.Equal(t, Vouched(disks), tc.vouched)
			_, err = Find(config.Source{Kind: "WWID", Value: "naa.6001"}, disks)
			if tc.clash {
				check.ErrorIs(t, err, ErrClash)
				check.ErrorHas(t, err, "LUN 2 (64 MiB, /dev/sda) and LUN 3")
			}
		})
	}
}

func TestStandbyPathIsNotChosen(t *testing.T) {
	tree := fakesys.Tree(t.TempDir())
	standby := disk(t, tree, "sda", "naa.6001")
	active := disk(t, tree, "sdb", "naa.6001")
	standby.Standby = true
	wantVolume(t, config.Source{Kind: "WWID", Value: "naa.6001"}, []Disk{standby, active}, "/dev/sdb", true)
}
