//go:build lab

package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// firstRelease is the commit of the oldest package that users may have installed.
const firstRelease = "555bf247e79e298c05f9f8979a41eee52beb1227"

// buildPackage returns the Debian package of a commit, or of the working tree if that is empty.
func buildPackage(t *testing.T, commit string) string {
	t.Helper()
	out := filepath.Join(shared, "dist"+commit)
	if _, err := os.Stat(out); err != nil {
		source, _ := filepath.Abs("../..")
		if commit != "" {
			clone := t.TempDir()
			run(t, "git", "clone", "--quiet", "--no-checkout", source, clone)
			run(t, "git", "-C", clone, "checkout", "--quiet", commit)
			source = clone
		}
		// A first build may outlast patience.
		log, err := exec.CommandContext(t.Context(), source+"/packaging/build-deb", "-o", out, "amd64").CombinedOutput()
		check.That(t, err == nil, "build a package: %v\n%s", err, log)
	}
	files, _ := filepath.Glob(out + "/*.deb")
	return files[0]
}

func TestBootAnImageOfTheInstalledPackage(t *testing.T) {
	token := storeRoot(t, "/bin/srpinit status --check")
	kernel := cache(t) + "/kernel"
	run(t, "dpkg-deb", "--extract", buildPackage(t, ""), "installed")
	writeShared(t, "image.yaml", []byte("targets: ['"+openTarget+"']\nmounts: [{source: PARTLABEL=root, path: /}]"))
	run(t, "env", "PATH=/usr/bin:/bin", "installed/usr/bin/srpinit-initramfs", "-d", kernel,
		"-k", strings.TrimSpace(run(t, "ls", kernel+"/lib/modules")), "-n", "-m", "virtio_net",
		"-c", "image.yaml", "stock.gz")
	n := powerOn(t, "stock.gz", nodeIP+"rw")
	n.Expect("REAL INIT", lun0WWID, `Health: \S*ok`)
	n.WantPowerOff()
	wantCleanLUN(t, smallRoot, token)
}

// localImage returns an initramfs that sets the node's address, and boots from the first partition of its own disk.
func localImage(t *testing.T, modules ...string) string {
	t.Helper()
	run(t, "sh", "-ec", `rm -rf local; mkdir -p local/bin local/dev local/root; cp /bin/busybox local/bin; cd local
		modprobe -d "$0" -S $(ls "$0"/lib/modules) --show-depends -a crc32c_generic ext4 virtio_blk virtio_net ublk_drv $1 |
			awk '$1 == "insmod" && !seen[$2]++ {printf "xz -dc %s >%03d.ko\n", $2, NR}' | sh -e
		cat >init <<-'END'
		#!/bin/busybox sh
		for module in /*.ko; do busybox insmod $module; done
		busybox ip link set eth0 mtu 9000 up; busybox ip address add 192.0.2.4/24 dev eth0
		busybox mount -t devtmpfs dev /dev; until [ -e /dev/vda1 ]; do busybox sleep 0.1; done
		busybox mount -t ext4 /dev/vda1 /root; exec busybox switch_root /root /sbin/init
		END
		chmod +x init; find . | cpio --quiet -o -H newc >../local.cpio`, cache(t)+"/kernel", strings.Join(modules, " "))
	return "local.cpio"
}

// underWrites is a job that installs /old.deb. It then writes and reads a mounted disk without a pause, from before
// some changes until after them. These may call `runs PROGRAM`, which waits for I/O and checks the service's binary.
func underWrites(changes string) string {
	return `dpkg -i /old.deb; systemctl enable --now srpinit srpinit-up
	before=$(grep ' /mnt ' /proc/self/mountinfo)
	head -c 256k /dev/urandom >/run/data
	(while [ ! -e /run/enough ]; do
		dd if=/run/data of=/mnt/data bs=64k oflag=direct conv=fsync status=none
		dd if=/mnt/data bs=64k iflag=direct status=none | cmp - /run/data; touch /run/round
	done) &
	round() { rm -f /run/round; until [ -e /run/round ]; do kill -0 $!; sleep 0.1; done; }
	runs() { round; round; test "$(readlink /proc/$(systemctl show -P MainPID srpinit)/exe)" = /usr/bin/$1; }
	round; ` + changes + `; touch /run/enough; wait $!
	test "$(grep ' /mnt ' /proc/self/mountinfo)" = "$before"
	systemctl is-active srpinit-up; srpinit status --check; echo KEPT >/mnt/token; echo JOB DONE`
}

func TestUpgradeFromTheFirstReleaseKeepsAMountedDisk(t *testing.T) {
	debianRootWith(t, underWrites("dpkg -i /new.deb; runs srpinit"))
	run(t, "cp", buildPackage(t, firstRelease), "root/old.deb")
	run(t, "cp", buildPackage(t, ""), "root/new.deb")
	wantTheDiskKept(t, `Unpacking srpinit \(.*\) over`)
}

func TestTheVerbsPackageKeepsAMountedDisk(t *testing.T) {
	const install = "dpkg --force-depends -i /verbs.deb; "
	debianRootWith(t, underWrites(install+"runs srpinit; systemctl restart srpinit; runs srpinit-verbs; "+
		install+"runs srpinit-verbs; dpkg -r srpinit-verbs; runs srpinit"))
	builder, _ := filepath.Abs("../../packaging/build-deb")
	log, err := exec.CommandContext(t.Context(), builder, "-V", "-o", shared+"/both", "amd64").CombinedOutput()
	check.That(t, err == nil, "build the packages: %v\n%s", err, log)
	run(t, "bash", "-ec", `cp both/srpinit_*.deb root/old.deb; cp both/srpinit-verbs_*.deb root/verbs.deb
		cp -a /usr/lib/x86_64-linux-gnu/lib{ibverbs,rdmacm,nl-3,nl-route-3}.so.* root/usr/lib/x86_64-linux-gnu`)
	wantTheDiskKept(t, "keeps running without verbs", `Unpacking srpinit-verbs \(.*\) over`, "Removing srpinit-verbs")
}

// wantTheDiskKept boots a root whose job is underWrites, and expects the output of its changes.
func wantTheDiskKept(t *testing.T, output ...string) {
	t.Helper()
	on(t, "target", "mkfs.ext4 -qF -b 4096 -E lazy_itable_init=0 /run/guest/lun1.img")
	writeShared(t, "root/etc/srpinit/config.yaml",
		[]byte("targets: [{name: t, address: '"+openTarget+"', luns: 1}]\nmounts: [{source: t/1, path: /mnt}]"))
	makeDisk(t, debianRoot)
	n := powerOn(t, localImage(t), "systemd.show_status=error", "-drive", "file=root.img,format=raw,if=virtio")
	n.Expect(output...)
	n.Expect(`\bactive\s`, lun1WWID+` +/dev/ublkb0 +on /mnt`, `Health: \S*ok`)
	n.WantPowerOff()
	wantText(t, on(t, "target", "e2fsck -fn /run/guest/lun1.img && debugfs -R 'cat token' /run/guest/lun1.img"), "KEPT")
}
