//go:build lab

package lab

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// udevadm takes the client's root for a chroot, in which it would do nothing.
const udevadm = "SYSTEMD_IGNORE_CHROOT=1 udevadm "

// startUdev starts udev in the client with srpinit's rules, and a multipathd that takes every disk that it may.
func startUdev(t *testing.T) {
	t.Helper()
	run(t, "sh", "-c", `cp "$0"/*.rules .`, packagingDir(t)+"/udev")
	run(t, "srplab", "multipathd", "on")
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(on(t, "client", "tail -n 30 /run/udevd.log"))
		}
		run(t, "srplab", "multipathd", "off")
		on(t, "client", "rmmod scsi_dh_alua")
	})
	on(t, "client", "mkdir -p /run/udev/rules.d; cp "+shared+"/*.rules /run/udev/rules.d; "+udevadm+"control --reload")
}

func packagingDir(t *testing.T) string {
	t.Helper()
	dir, err := filepath.Abs("../../packaging")
	check.NoError(t, err)
	return dir
}

// serialHead is the part of a serial number that tells the LUNs of addLUN apart.
func serialHead(disk int) string { return fmt.Sprintf("0de00%03d", disk) }

// naaOf returns the designator that Linux's target derives from a serial number.
func naaOf(disk int) string { return "6001405" + serialHead(disk) + strings.Repeat("0", 17) }

// addLUN maps 32 MiB for the rest of the test. LUNs with the same disk number have the same WWID.
func addLUN(t *testing.T, lun, disk int) {
	t.Helper()
	on(t, "target", lunTools+fmt.Sprintf("mk udev%d 32 %s; truncate -s 32M /run/guest/udev%[1]d.img; map %[1]d udev%[1]d",
		lun, serialHead(disk)))
	t.Cleanup(func() {
		on(t, "target", lunTools+fmt.Sprintf("unmap %d; rmdir $core/udev%[1]d; rm /run/guest/udev%[1]d.img", lun))
	})
}

// partitionAndFormat gives a device a file system in partition 1, and an empty partition 2. All names have the id.
// It states where they start, since sfdisk would align them to the optimal transfer of a ublk device.
func partitionAndFormat(device string, id int) string {
	return fmt.Sprintf(`printf '%%s\n' 'label: gpt' \
			start=1M,size=8M,name=part%[2]d,uuid=%[3]s start=9M,size=16M,uuid=%[4]s |
			flock %[1]s sfdisk -q %[1]s; `+udevadm+`settle
		mkfs.ext4 -qF -L 'fs %[2]d' -U %[5]s %[1]sp1
		`, device, id, uuidOf(1, id), uuidOf(2, id), uuidOf(0xf, id))
}

func uuidOf(kind, id int) string { return fmt.Sprintf("%08x-0000-4000-8000-%012d", kind, id) }

// linksTo returns the links in /dev/disk to a device and its partitions, once udev is idle. Each is followed by
// the suffix of its partition.
func linksTo(t *testing.T, device string) []string {
	t.Helper()
	out := on(t, "client", fmt.Sprintf(udevadm+`settle; [ -d /dev/disk ] || exit 0
		find /dev/disk ! -path '*/by-diskseq/*' ! -path '*/by-path/*' \( -lname '*/%[1]s' -o -lname '*/%[1]sp*' \) \
			-printf '%%P>%%l\n' | sed 's|>../../%[1]s|>|'`, filepath.Base(device)))
	return slices.Sorted(strings.FieldsSeq(out))
}

// awaitNoLinks waits until no device has a name or properties.
func awaitNoLinks(t *testing.T) {
	t.Helper()
	on(t, "client", `left() { find /dev/disk /run/srpinit/udev ! -type d ! -path '*/by-diskseq/*' 2>/dev/null || true; }
		while [ "$(left)" ]; do [ $SECONDS -lt 30 ] || { left; exit 1; }; sleep 0.1; done`)
}

// named is the number in the names of the disk whose links the tests compare.
const named = 2

// contentLinks are those that come from the work of partitionAndFormat.
func contentLinks() []string {
	return []string{
		fmt.Sprintf(`by-label/fs\x20%d>p1`, named), fmt.Sprintf("by-partlabel/part%d>p1", named),
		"by-partuuid/" + uuidOf(1, named) + ">p1", "by-partuuid/" + uuidOf(2, named) + ">p2",
		"by-uuid/" + uuidOf(0xf, named) + ">p1",
	}
}

// allLinks adds those that come from the WWID.
func allLinks() []string {
	links := contentLinks()
	for _, prefix := range []string{"scsi-3", "srp-naa.", "wwn-0x"} {
		name := "by-id/" + prefix + naaOf(named)
		links = append(links, name+">", name+"-part1>p1", name+"-part2>p2")
	}
	slices.Sort(links)
	return links
}

func TestUdevNamesTheDisks(t *testing.T) {
	startUdev(t)
	on(t, "client", `printf 'defaults {\nfind_multipaths greedy\n}\n' >/etc/multipath.conf; multipathd reconfigure`)
	onEachDriver(t, func(t *testing.T, driver driver) {
		addLUN(t, 2, named)
		login := func() string { return driver.login(t, openTarget+" --lun 2").LUNs[0].Device }
		device := login()
		on(t, "client", partitionAndFormat(device, named))
		check.DeepEqual(t, linksTo(t, device), allLinks())
		wantText(t, on(t, "client", "lsblk -nro WWN,MODEL,SERIAL,LABEL "+device),
			fmt.Sprintf("0x%s FILEIO %[1]s \n", naaOf(named)), `fs\x202`)
		paths := on(t, "client", "multipathd show paths raw format %d")
		check.That(t, !strings.Contains(paths, string(driver)), "multipathd has the paths %s", paths)

		t.Log("the names by WWID need no answer from the daemon, though a probe would")
		on(t, "client", fmt.Sprintf(`pid=%s; kill -STOP $pid; trap 'kill -CONT $pid' EXIT
			echo 'ENV{UDEV_DISABLE_PERSISTENT_STORAGE_BLKID_FLAG}="1"' >/run/udev/rules.d/00-no-probe.rules
			`+udevadm+`control --reload; rm /dev/disk/by-id/wwn-0x%s; `+udevadm+`trigger --settle %s
			test -e /dev/disk/by-id/wwn-0x%[2]s; rm /run/udev/rules.d/00-no-probe.rules; `+udevadm+`control --reload`,
			daemonPID, naaOf(named), device))
		on(t, "client", udevadm+"trigger "+device)
		check.DeepEqual(t, linksTo(t, device), allLinks())

		t.Log("a takeover, growth and a coldplug")
		on(t, "client", "kill -KILL "+daemonPID+"; dd if="+device+" of=/dev/null count=1 iflag=direct")
		check.DeepEqual(t, linksTo(t, device), allLinks())
		if driver == "nbd" {
			on(t, "target", lunTools+"echo fd_dev_size=$((48 << 20)) >$core/udev2/control")
			inClient(t, 0, "rescan", "48 MiB")
			check.DeepEqual(t, linksTo(t, device), allLinks())
		}
		on(t, "client", "find /dev/disk -type l ! -name srp-naa."+naaOf(named)+" -delete; "+udevadm+"info --cleanup-db; "+
			udevadm+"trigger --action=add --parent-match="+sysBlock(device))
		check.DeepEqual(t, linksTo(t, device), allLinks())

		t.Log("logins and logouts that do not wait for udev")
		on(t, "client", fmt.Sprintf(`cp -a /run/srpinit/udev /tmp/earlier
			for _ in 1 2 3; do %[1]s logout --all; %[1]s login %s --lun 2 --frontend %s; test -e /dev/disk/by-id/srp-naa.%s
			done`, clientProgram, openTarget, driver, naaOf(named)))
		check.DeepEqual(t, linksTo(t, login()), allLinks())
		inClient(t, 0, "logout --all")
		awaitNoLinks(t)
		on(t, "client", "mount "+login()+"p1 /mnt; "+clientProgram+" logout --all --force; umount /mnt")
		awaitNoLinks(t)

		t.Log("another program's device has no file, but may find that of an earlier one")
		addLUN(t, 3, 3)
		other := driver.login(t, openTarget+" --lun 3").LUNs[0].Device
		out := on(t, "client", fmt.Sprintf(`dir=/run/srpinit/udev; rm $dir/*; earlier=$(ls /tmp/earlier)
			mv /tmp/earlier/$earlier $dir/%s.${earlier#*.}; rmdir /tmp/earlier
			`+udevadm+"trigger --settle %s; rm $dir/*; "+udevadm+"info %[2]s", filepath.Base(other), other))
		check.That(t, !strings.Contains(out, "by-id") && !strings.Contains(out, "ID_MODEL"), "it has\n%s", out)
	})
}

func TestUdevLinksStayWithTheFirstDevice(t *testing.T) {
	startUdev(t)
	addLUN(t, 2, named)
	// From October 2024 on, udev's own rules probe ublk devices too.
	on(t, "client", `sed 's/|nbd\*|/&ublkb*|/' /lib/udev/rules.d/60-persistent-storage.rules |
		tee /run/udev/rules.d/60-persistent-storage.rules | grep -c ublkb; `+udevadm+"control --reload")
	first := driver("ublk").login(t, openTarget+" --lun 2").LUNs[0].Device
	on(t, "client", partitionAndFormat(first, named))
	check.DeepEqual(t, linksTo(t, first), allLinks())

	second := driver("nbd").login(t, openTarget+" --lun 2 --initiator-ext 1").LUNs[0].Device
	on(t, "client", udevadm+"trigger --settle --parent-match="+sysBlock(second))
	check.DeepEqual(t, linksTo(t, first), allLinks())
	inClient(t, 0, "logout "+second)
	check.DeepEqual(t, linksTo(t, first), allLinks())

	addLUN(t, 3, named)
	on(t, "target", "cp /run/guest/udev2.img /run/guest/udev3.img")
	clone := driver("ublk").login(t, openTarget+" --lun 3 --initiator-ext 1").LUNs[0].Device
	for _, step := range []string{"true", "kill -KILL " + daemonPID} {
		on(t, "client", fmt.Sprintf("%s; dd if=%s of=/dev/null count=1 iflag=direct; "+
			udevadm+"trigger --settle --parent-match=%s", step, clone, sysBlock(clone)))
		check.DeepEqual(t, linksTo(t, first), contentLinks())
		check.Equal(t, len(linksTo(t, clone)), 0)
	}
}

func TestUdevGivesAKernelSessionsDiskTheSameNames(t *testing.T) {
	startUdev(t)
	addLUN(t, 2, named)
	identity := func(frontend string) (properties, links string) {
		device := loginDevices(t, openTarget+" --lun 2 --frontend "+frontend).LUNs[0].Device
		properties = on(t, "client", udevadm+"settle; "+udevadm+"info --query=property "+device+
			" | grep -E '^ID_(BUS|TYPE|VENDOR|MODEL|SERIAL|SERIAL_SHORT|WWN|WWN_WITH_EXTENSION)=' | sort")
		links = strings.Join(linksTo(t, device), " ")
		inClient(t, 0, "logout --all")
		return properties, links
	}
	ours, _ := identity("ublk")
	startKernelRDMA(t)
	kernels, links := identity("kernel")
	check.Equal(t, ours, kernels)
	wantText(t, links, "by-id/scsi-3"+naaOf(named)+">", "by-id/wwn-0x"+naaOf(named)+">")
}

// makeGroup makes an inactive volume group, with a file system in its volume data.
func makeGroup(name, device string) string {
	return fmt.Sprintf("vgcreate -q %s %s; lvcreate -q -y -l 2 -n data %[1]s; mkfs.ext4 -qF /dev/%[1]s/data; "+
		udevadm+"settle; vgchange -q -an %[1]s\n", name, device)
}

// storeVolumes fills three LUNs, from a number on: one with partitions, a whole physical volume, and a whole file
// system. It returns the lines of an fstab that mounts all, each by another kind of name, in /srv.
func storeVolumes(t *testing.T, driver driver, first int) (fstab string) {
	t.Helper()
	for lun := first; lun < first+3; lun++ {
		addLUN(t, lun, lun)
	}
	d := driver.login(t, fmt.Sprintf("%s --lun %d --lun %d --lun %d", openTarget, first, first+1, first+2))
	on(t, "client", partitionAndFormat(d.LUNs[0].Device, first)+makeGroup(string(driver)+"part", d.LUNs[0].Device+"p2")+
		makeGroup(string(driver)+"whole", d.LUNs[1].Device)+"mkfs.ext4 -qF "+d.LUNs[2].Device)
	inClient(t, 0, "logout --all")
	for i, source := range []string{
		"UUID=" + uuidOf(0xf, first), fmt.Sprintf(`LABEL=fs\040%d`, first), "PARTUUID=" + uuidOf(1, first),
		"/dev/disk/by-id/scsi-3" + naaOf(first) + "-part1", "/dev/disk/by-id/srp-naa." + naaOf(first) + "-part1",
		"/dev/disk/by-id/srp-naa." + naaOf(first+2), "/dev/disk/by-id/wwn-0x" + naaOf(first+2),
		fmt.Sprintf("/dev/%spart/data", driver), fmt.Sprintf("/dev/%swhole/data", driver),
	} {
		fstab += fmt.Sprintf("%s /srv/%s%d ext4 _netdev,x-systemd.device-timeout=100 0 0\n", source, driver, i)
	}
	return fstab
}

// fstabJob lists the mounts after the boot, and then checks that nothing makes systemd unmount one.
// It leaves the shutdown a session that is not in the config file, with two clones and an active volume group.
const fstabJob = `trap '[ $? = 0 ] || { journalctl -b | tail -n 60; lsblk -f; }' EXIT
	mounts() { udevadm settle; findmnt -rno TARGET,SOURCE | grep ^/srv | sort; }
	before=$(mounts); echo "$before"; test "$(echo "$before" | wc -l)" = 18
	systemctl daemon-reload; systemctl restart srpinit; udevadm trigger --subsystem-match=block
	srpinit login --initiator-ext c --lun 8 --lun 9 --lun 10 ` + openTarget + `
	test "$(mounts)" = "$before"; test -z "$(systemctl list-jobs --no-legend | grep srv)"
	test ! -e /dev/disk/by-id/wwn-0x$CLONED; udevadm wait --timeout=60 /dev/byhand/data
	for dir in /srv/*; do echo KEPT >$dir/token; done; echo JOB DONE`

func TestFstabAndLVMUnderSystemd(t *testing.T) {
	startUdev(t)
	fstab := storeVolumes(t, "ublk", 2) + storeVolumes(t, "nbd", 5)
	addLUN(t, 8, 4) // clones of the whole file systems
	addLUN(t, 9, 7)
	addLUN(t, 10, 10)
	on(t, "client", makeGroup("byhand", driver("ublk").login(t, openTarget+" --lun 10").LUNs[0].Device))
	inClient(t, 0, "logout --all")
	debianRootWith(t, "CLONED="+naaOf(4)+"\n"+fstabJob)
	writeShared(t, "root/etc/fstab", []byte(fstab))
	writeShared(t, "root/etc/srpinit/config.yaml", []byte(`targets:
- {name: u, address: '`+openTarget+`', frontend: ublk, luns: [2, 3, 4]}
- {name: n, frontend: nbd, luns: [5, 6, 7],
   address: 'id_ext=`+targetGUID+`,ioc_guid=`+targetGUID+`,dest=192.0.2.12:5555,initiator_ext=1'}`))
	// The root is Debian 12, as this machine is, which so can lend it LVM.
	run(t, "sh", "-ec", `cp srpinit root/usr/bin; cp "$0"/*.service root/etc/systemd/system
		cp "$0"/udev/*.rules root/etc/udev/rules.d
		{ dpkg -L lvm2 dmeventd | grep -E '/systemd/|/udev/|bin/lvm$'; ldd /sbin/lvm | grep -o '/lib/[^ ]*'; } |
			while read -r file; do [ -d $file ] || [ -e root$file ] || cp $file root$file; done
		systemctl --root=root enable srpinit srpinit-up lvm2-monitor blk-availability`, packagingDir(t))
	makeDisk(t, debianRoot)
	n := powerOn(t, localImage(t, "nbd", "dm_mod"), "systemd.show_status=error",
		"-drive", "file=root.img,format=raw,if=virtio")
	n.Expect(`/srv/nbd0 /dev/nbd\d+p1`, `/srv/nbd5 /dev/nbd\d+\s`, "/srv/nbd7 /dev/mapper/nbdpart-data",
		"/srv/nbd8 /dev/mapper/nbdwhole-data", `/srv/ublk0 /dev/ublkb\d+p1`, `/srv/ublk5 /dev/ublkb\d+\s`,
		"/srv/ublk7 /dev/mapper/ublkpart-data", "/srv/ublk8 /dev/mapper/ublkwhole-data")
	n.WantPowerOff()
	for _, image := range []string{"udev4.img", "udev7.img", "udev2.img?offset=1048576", "udev5.img?offset=1048576"} {
		out := on(t, "target", "f='/run/guest/"+image+`'; e2fsck -fn "$f"; dumpe2fs -h "$f"; debugfs -R 'cat token' "$f"`)
		check.That(t, strings.Contains(out, "KEPT") && !strings.Contains(out, "needs_recovery"), "%s:\n%s", image, out)
	}
}
