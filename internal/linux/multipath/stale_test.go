package multipath

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func put(t *testing.T, root string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(root, name)
		check.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		check.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	}
}

// The WWIDs of the disk that is sda, and of the one that was.
const newWWID, oldWWID = "36001", "36002"

var newDisk = map[string]string{
	"sys/class/block/sda/dev":             "8:0",
	"sys/class/block/sda/device/vpd_pg83": "\x00\x83\x00\x06\x01\x03\x00\x02\x60\x01",
}

func TestSeenWaitsWhileANameIsAnEarlierDisks(t *testing.T) {
	for name, tc := range map[string]struct {
		multipathd, udev string
		waits            bool
	}{
		"multipathd knows the disk":    {multipathd: newWWID},
		"multipathd has the old one":   {multipathd: oldWWID, waits: true},
		"multipathd has no designator": {multipathd: "SVendor_disk"},
		"udev knows the disk":          {udev: newWWID},
		"udev has the old one":         {udev: oldWWID, waits: true},
	} {
		t.Run(name, func(t *testing.T) {
			d := serve(t, map[string]string{
				"show paths raw format %d|%w": "sda|" + tc.multipathd + "\n", "add path sda": "blacklisted\n",
			})
			put(t, d.Root, newDisk)
			put(t, d.Root, map[string]string{"run/udev/data/b8:0": "I:1\nE:ID_SERIAL=" + tc.udev + "\n"})
			_, err := d.Seen(t.Context(), []blockdev.Device{{Root: d.Root, Path: "/dev/sda"}})
			check.Equal(t, err != nil && !Final(err), tc.waits)
		})
	}
}

// multipathd would add such a path and then drop it, or take it for a blacklisted one.
func TestSeenNamesNoPathWhileItsEarlierRemovalIsUnderWay(t *testing.T) {
	const same, idle = "E:ID_SERIAL=" + newWWID + "\n", "paths: 1\nbusy: False\n"
	for name, tc := range map[string]struct {
		entry, status string
		queued, waits bool
	}{
		"udev has finished":         {entry: "S:disk/by-diskseq/7\n" + same, status: idle, queued: true},
		"the same disk came back":   {entry: "S:disk/by-diskseq/6\n" + same, status: idle, waits: true},
		"a probe of a removed disk": {entry: "S:disk/by-diskseq/6\n", status: idle, waits: true},
		"udev is at work":           {entry: "S:disk/by-diskseq/7\nE:ID_PROCESSING=1\n", status: idle, waits: true},
		"an older udev has a queue": {entry: same, status: idle, queued: true, waits: true},
		"multipathd has a queue":    {entry: "S:disk/by-diskseq/7\n" + same, status: "busy: True\n", waits: true},
	} {
		t.Run(name, func(t *testing.T) {
			d := serve(t, map[string]string{
				"show paths raw format %d|%w": "", "show status": tc.status, "add path sda": "blacklisted\n",
			})
			put(t, d.Root, newDisk)
			put(t, d.Root, map[string]string{"run/udev/data/b8:0": tc.entry, "sys/class/block/sda/diskseq": "7\n"})
			if tc.queued {
				put(t, d.Root, map[string]string{"run/udev/queue": ""})
			}
			_, err := d.Seen(t.Context(), []blockdev.Device{{Root: d.Root, Path: "/dev/sda"}})
			check.Equal(t, !Final(err), tc.waits)
		})
	}
}

func TestMapOnAnotherDiskIsNotReady(t *testing.T) {
	for wwid, want := range map[string]bool{newWWID: true, oldWWID: false} {
		m := Map{blockdev.Device{Root: t.TempDir(), Path: "/dev/dm-0"}}
		put(t, m.Root, newDisk)
		put(t, m.Sysfs().Path, map[string]string{
			"size": "8", "dm/suspended": "0", "dm/uuid": "mpath-" + wwid, "slaves/sda": "",
		})
		check.Equal(t, m.Ready(), want)
	}
}
