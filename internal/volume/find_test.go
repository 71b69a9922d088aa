package volume

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

// The lab suite checks the superblocks and partition tables against blkid.
func disk(t *testing.T, tree fakesys.Tree, name, wwid string) Disk {
	image := make([]byte, 4096)
	copy(image, "XFSB")
	copy(image[108:], "data")
	check.NoError(t, tree.Put("dev", name+" "+string(image)))
	return Disk{
		Device: blockdev.Device{Root: string(tree), Path: "/dev/" + name}, WWID: wwid, LUN: 1, Targets: []string{name},
	}
}

func wantVolume(t *testing.T, source config.Source, disks []Disk, path string, unjoined bool) {
	t.Helper()
	v, err := Find(source, disks)
	check.That(t, err == nil && v.Path == path && v.Unjoined == unjoined, "%v: got %+v, %v; want %s", source, v, err, path)
}

func TestTwoDisksAreAnErrorAndTwoPathsAreNot(t *testing.T) {
	tree, label := fakesys.Tree(t.TempDir()), config.Source{Kind: "LABEL", Value: "data"}
	a := disk(t, tree, "sda", "naa.6001")
	b := disk(t, tree, "sdb", "naa.6001")
	for _, twins := range [][]Disk{
		{a, disk(t, tree, "sdc", "naa.6002")}, {disk(t, tree, "sdd", ""), disk(t, tree, "sde", "")},
	} {
		_, err := Find(label, twins)
		check.ErrorIs(t, err, ErrAmbiguous)
	}
	wantVolume(t, label, []Disk{a, b}, "/dev/sda", true)
	a.Down = true
	wantVolume(t, label, []Disk{a, b}, "/dev/sdb", true)
	_, err := Find(label, []Disk{a})
	check.ErrorHas(t, err, "/dev/sda cannot be read: its path is down")
	a.Mounted = true
	wantVolume(t, config.Source{Value: "sdb", LUN: 1}, []Disk{a, b}, "/dev/sda", true)

	check.NoError(t, tree.Put("sys/class/block", "sdb/holders/dm-1", "sdb/holders/dm-2", "dm-1/dm/uuid LVM-x",
		"dm-2/dm/uuid mpath-36001", "dm-2/size 8", "dm-2/dm/suspended 0"))
	disk(t, tree, "dm-2", "")
	wantVolume(t, label, []Disk{a, b}, "/dev/dm-2", false)
	check.NoError(t, tree.Put("sys/class/block", "dm-2/holders/dm-3", "dm-3/dm/uuid part12-mpath-36001"))
	wantVolume(t, config.Source{Kind: "WWID", Value: "36001", Partition: 12}, []Disk{a, b}, "/dev/dm-3", false)
}

func TestADeviceNameLeadsToTheMap(t *testing.T) {
	tree := fakesys.Tree(t.TempDir())
	disks := []Disk{disk(t, tree, "sda", "naa.6001"), disk(t, tree, "sdb", "naa.6001"), disk(t, tree, "sdc", "naa.6002")}
	disk(t, tree, "sdb2", "")
	disk(t, tree, "vda", "")
	check.NoError(t, tree.Put("sys/class/block", "sdb/holders/dm-2", "sdb/sdb2/partition 2", "dm-2/dm/uuid mpath-36001",
		"dm-2/dm/name mpatha", "dm-2/holders/dm-3", "dm-3/dm/uuid part2-mpath-36001", "dm-3/dm/name mpatha2"))
	check.NoError(t, os.Symlink("sdb2", filepath.Join(string(tree), "dev/link")))
	for name, want := range map[string]string{
		"/dev/mapper/mpatha": "/dev/dm-2", "/dev/dm-2": "/dev/dm-2", "/dev/sda": "/dev/dm-2", "/dev/sdc": "/dev/sdc",
		"/dev/mapper/mpatha2": "/dev/dm-3", "/dev/sdb2": "/dev/dm-3", "/dev/link": "/dev/dm-3",
	} {
		wantVolume(t, config.Source{Kind: "DEVICE", Value: name}, disks, want, false)
	}
	for _, name := range []string{"/dev/vda", "/dev/mapper/mpathb", "/dev/sdc1"} {
		_, err := Find(config.Source{Kind: "DEVICE", Value: name}, disks)
		check.ErrorIs(t, err, ErrMissing)
	}
	byID := filepath.Join(string(tree), "dev/disk/by-id")
	check.NoError(t, os.MkdirAll(byID, 0o755))
	check.NoError(t, os.Symlink("../../sdc", filepath.Join(byID, "scsi-1LIO-ORG_lun2")))
	wantVolume(t, config.Source{Kind: "WWID", Value: "1LIO-ORG_lun2"}, disks, "/dev/sdc", false)
	clone := disk(t, tree, "sdd", "naa.6002")
	clone.Controller = "another"
	wantVolume(t, config.Source{Kind: "DEVICE", Value: "/dev/sdd"}, append(disks, clone), "/dev/sdd", true)
}

func TestAnUnreadDiskMayBeATwin(t *testing.T) {
	tree, label := fakesys.Tree(t.TempDir()), config.Source{Kind: "LABEL", Value: "data"}
	a := disk(t, tree, "sda", "naa.6001")
	b := disk(t, tree, "sdb", "naa.6002")
	down, failing := b, b
	down.Down, failing.Path = true, "/dev"
	for _, unread := range []Disk{down, failing} {
		_, err := Find(label, []Disk{a, unread})
		check.ErrorIs(t, err, ErrUnread)
		wantVolume(t, config.Source{Kind: "WWID", Value: "naa.6001"}, []Disk{a, unread}, "/dev/sda", false)
	}
	down.Lost = true
	wantVolume(t, label, []Disk{a, down}, "/dev/sda", false)
}

func TestWWIDSpellings(t *testing.T) {
	for written, want := range map[string]bool{
		"naa.60ab": true, "NAA.60AB": true, "0x60ab": true, "360ab": true, "60:ab": true, "eui.60ab": false, "60a": false,
		"naa": false, ".": false,
	} {
		check.That(t, sameWWID(written, "naa.60ab") == want && !sameWWID(written, ""), "%s: want %v", written, want)
	}
}

func TestASourceMayHaveEitherWWID(t *testing.T) {
	d := Disk{WWID: "iqn.2001-04.example:disk", OtherWWID: "naa.60ab"}
	for written, want := range map[string]bool{d.WWID: true, "360ab": true, "naa.60ac": false} {
		check.Equal(t, d.NamedBy(config.Source{Kind: "WWID", Value: written}), want)
	}
}

func TestOptions(t *testing.T) {
	flags, data := parseOptions("defaults,ro,noatime,_netdev,x-systemd.a=b,nofail,discard,rw,errors=remount-ro")
	check.That(t, flags == unix.MS_NOATIME && data == "discard,errors=remount-ro", "got %#x, %q", flags, data)
	flags, data = parseOptions("noauto,user,exec,comment=a,X-b,user_xattr")
	check.That(t, flags == unix.MS_NOSUID|unix.MS_NODEV && data == "user_xattr", "got %#x, %q", flags, data)
}

func FuzzProbe(f *testing.F) {
	gpt := make([]byte, 1024)
	gpt[450] = 0xee
	copy(gpt[512:], "EFI PART")
	f.Add(gpt, 1)
	f.Fuzz(func(t *testing.T, image []byte, number int) {
		fs, err := probe(bytes.NewReader(image))
		uuid, label, _ := probePartition(bytes.NewReader(image), 512, number)
		check.That(t, err == nil && len(fs.label) <= 256 && len(fs.uuid) <= 36 && len(uuid) <= 32 && len(label) <= 108,
			"got %+v, %v, %q, %q", fs, err, uuid, label)
	})
}
