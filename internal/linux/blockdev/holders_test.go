package blockdev_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

func TestHeldNamesThePartitionAndTheHolder(t *testing.T) {
	const block = "sys/class/block/"
	disk := []string{block + "sdb/dev 8:16", block + "sdb/sdb2/partition 2", block + "sdb2/dev 8:18"}
	for want, machine := range map[string]struct {
		files []string
		links map[string]string
	}{
		": it is mounted on /my data�[2J": {files: []string{
			"proc/self/mountinfo 30 1 8:16 / /my\\040data\x1b[2J rw - ext4 /dev/sdb rw",
		}},
		": /dev/sdb2 is mounted on /b": {files: []string{
			"proc/self/mountinfo 30 1 8:32 / /c rw - ext4 /dev/sdc rw\n31 1 0:40 / /b rw - btrfs /dev/sdb2 rw",
		}},
		": /dev/sdb2 is in use as swap": {files: []string{"proc/swaps Filename Type\n/dev/sdb2   partition"}},
		": /dev/sdb2 is in the RAID array /dev/md0": {files: []string{
			block + "sdb2/holders/md0", block + "md0/md/level raid1",
		}},
		": /dev/sdb2 is in the volume group my-vg": {files: []string{
			block + "sdb2/holders/dm-1", block + "dm-1/dm/uuid LVM-a", block + "dm-1/dm/name my--vg-one--lv",
			block + "sdb2/holders/dm-2", block + "dm-2/dm/uuid LVM-b", block + "dm-2/dm/name my--vg-two",
		}},
		": it is a path of the multipath map mpathb; /dev/mapper/mpathb1 is mounted on /srv": {files: []string{
			block + "sdb/holders/dm-0", block + "dm-0/dm/uuid mpath-36", block + "dm-0/dm/name mpathb",
			block + "dm-0/holders/dm-1", block + "dm-1/dm/uuid part1-mpath-36", block + "dm-1/dm/name mpathb1",
			block + "dm-1/dev 254:1", "proc/self/mountinfo 30 1 254:1 / /srv rw - xfs /dev/mapper/mpathb1 rw",
		}},
		": /dev/sdb2 is open in process 4194399 (qemu)": {
			files: []string{
				"proc/4194399/comm qemu", "proc/4194398/comm multipathd", "proc/4194397/comm (udev-worker)",
				"proc/4194396/comm multipath", "proc/4194396/status Name:\tmultipath\nPPid:\t4194397\nTracerPid:\t0",
			},
			links: map[string]string{
				"proc/4194399/fd/3": "/dev/sdb2", "proc/4194398/fd/3": "/dev/sdb", "proc/4194397/fd/3": "/dev/sdb",
				"proc/4194396/fd/3": "/dev/sdb",
			},
		},
		": it is in the volume group vg; /dev/mapper/vg-lv is open in process 4194399 (qemu)": {
			files: []string{
				block + "sdb/holders/dm-1", block + "dm-1/dm/uuid LVM-a-real", block + "dm-1/dm/name vg-lv-real",
				block + "dm-1/holders/dm-2", block + "dm-2/dm/uuid LVM-a", block + "dm-2/dm/name vg-lv", "proc/4194399/comm qemu",
			},
			links: map[string]string{"proc/4194399/fd/3": "/dev/mapper/vg-lv"},
		},
		": it is beneath /dev/loop3": {files: []string{block + "loop3/loop/backing_file /dev/sdb"}},
		": it is mounted on /in in the namespace of process 4194399 (nginx)": {
			files: []string{"proc/4194399/comm nginx", "proc/4194399/mountinfo 30 1 8:16 / /in rw - ext4 /dev/sdb rw"},
			links: map[string]string{"proc/4194399/ns/mnt": "mnt:[7]"},
		},
		", perhaps after a lazy unmount, or by a driver of the kernel": {},
	} {
		root := t.TempDir()
		check.NoError(t, fakesys.Tree(root).Put("", disk...))
		check.NoError(t, fakesys.Tree(root).Put("", machine.files...))
		for name, target := range machine.links {
			check.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
			check.NoError(t, os.Symlink(target, filepath.Join(root, name)))
		}
		err := blockdev.Device{Root: root, Path: "/dev/sdb"}.Held()
		check.ErrorIs(t, err, blockdev.ErrHeld)
		check.Equal(t, err.Error(), "/dev/sdb is mounted or held"+want)
	}
}
