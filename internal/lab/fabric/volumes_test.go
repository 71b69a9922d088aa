//go:build lab

package fabric

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// wantOnMap checks that all that lies beneath a mount passes through one map with four paths.
func wantOnMap(t *testing.T, dir, layers string) {
	t.Helper()
	types := on(t, "client", "lsblk --inverse --list --noheadings -o TYPE "+mountedOn(t, dir))
	check.Equal(t, strings.Join(strings.Fields(types), " "), layers+" mpath disk disk disk disk")
}

// At the first login, multipathd does not know the disks, so udev activates the group on the path that comes first.
func TestVolumesLieOnTheMap(t *testing.T) {
	const erase = "for f in /run/guest/lun[01].img; do fallocate -p -l $(stat -c %s $f) $f; done"
	on(t, "target", erase)
	t.Cleanup(func() { on(t, "target", erase) })
	begin(t)
	luns := sessions(t, "login "+onePath)[0].LUNs
	on(t, "client", `export DM_DISABLE_UDEV=1 LVM_SYSTEM_DIR=/tmp/lvm; mkdir -p /tmp/lvm; echo key >/tmp/key
		modprobe -a dm_crypt xts; zero=`+luns[0].Device+`; echo ,32M | sfdisk -q $zero
		cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --key-file /tmp/key ${zero}1
		cryptsetup open --key-file /tmp/key ${zero}1 made; vgcreate inner /dev/mapper/made; vgcreate vg `+luns[1].Device+`
		lvcreate -n data -L 8M vg; lvcreate -n idle -L 8M vg; lvcreate -n data -L 8M inner
		mkfs.ext4 -q /dev/vg/data; mkfs.ext4 -qL inner /dev/inner/data`)
	srpinit(t, 0, "logout --all")
	startMultipathd(t, queueForever)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(on(t, "client", "lsblk; dmsetup info -c; tail -n 30 /run/multipathd.log /run/udevd.log"))
		}
		on(t, "client", "umount -R /mnt/* 2>/dev/null || true; dmsetup remove_all; rm -rf /run/lvm")
	})
	const targets = "timeout: 120s\ntargets: [{name: t, address: " + targetGUID + "}]\n"
	awaitIdleVolume := func() { on(t, "client", udevadm+"settle; test -e /dev/vg/idle") }
	srpinit(t, 0, "up"+configure(t, targets))
	awaitIdleVolume()
	wantText(t, on(t, "client", "ls /sys/block/$(basename $(realpath /dev/vg/idle))/slaves"), "sd")

	config := configure(t, targets+`mounts:
  - {source: /dev/vg/data, path: /mnt/a}
  - {source: LABEL=inner, path: /mnt/b, luks: t/0-part1, key_file: /tmp/key}`)
	srpinit(t, 0, "up"+config, "deactivated a volume group on a single path")
	wantOnMap(t, "/mnt/a", "lvm")
	wantOnMap(t, "/mnt/b", "lvm crypt part")
	srpinit(t, 0, "status --check"+config)
	awaitIdleVolume()
	srpinit(t, 0, "down --dry-run"+config)

	on(t, "client", "umount /mnt/a")
	srpinit(t, 6, "logout --all", "is in the volume group inner", "is mounted on /mnt/b")
	srpinit(t, 0, "logout "+sessions(t, "status")[0].Path+" --lun 1", "released the logical volume vg/idle")
	srpinit(t, 0, "down"+config, "released the logical volume inner/data", "released the container luks-")
	wantNothingLeft(t)
}
