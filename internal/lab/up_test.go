//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	lun0WWID = "naa.60014055b1ab00000000000000000000"
	lun1WWID = "naa.60014055b1ab00100000000000000000"
	rootUUID = "0a1b2c3d-0000-4000-8000-00000000cafe"
)

// withEachDevice runs a test on the userspace path, and then on the kernel's.
func withEachDevice(t *testing.T, test func(t *testing.T, device string)) {
	t.Run("userspace", func(t *testing.T) { test(t, "/dev/ublkb") })
	t.Run("kernel", func(t *testing.T) {
		startKernelRDMA(t)
		test(t, "/dev/sd")
	})
}

// format gives LUN 0 a GPT with one file system, and LUN 1 a bare one.
func format(t *testing.T) {
	run(t, "sh", "-ec", `rm -f 0.img 1.img; truncate -s 24M 0.img 1.img
		printf 'label: gpt\nstart=2048,size=16M,name=data\n' | sfdisk -q 0.img
		mkfs.ext4 -qF -U `+rootUUID+` -L twin -E offset=1048576 0.img 16M; mkfs.ext4 -qF -b 4096 -L twin 1.img`)
	store(t, 0, "0.img")
	store(t, 1, "1.img")
}

// configure writes the client's config file, and returns the flag that names it.
func configure(t *testing.T, text string) string {
	writeShared(t, "config.yaml", []byte(text))
	on(t, "client", "mountpoint -q /mnt || mount -t tmpfs tmp /mnt")
	t.Cleanup(func() {
		on(t, "client", "umount -R /mnt/* 2>/dev/null || true; "+clientProgram+
			" logout --all --force; rm -rf /run/srpinit/up /run/srpinit/held")
	})
	return " --config " + shared + "/config.yaml"
}

const nested = `
targets: [{name: lab, address: "` + openTarget + `"}]
mounts:
  - {source: UUID=` + rootUUID + `, path: /mnt/é a/child, options: noatime}
  - {source: WWID=` + lun1WWID + `, path: /mnt/é a, type: ext4}
`

func mounted(t *testing.T) string {
	t.Helper()
	return on(t, "client", "grep ' /mnt/' /proc/self/mountinfo || true")
}

func wantNoDevice(t *testing.T) {
	t.Helper()
	check.Equal(t, mounted(t)+
		on(t, "client", "grep -E 'nbd|sd|ublk' /proc/partitions || true; ls /sys/class/scsi_host; "+
			"ls /dev/disk/by-id 2>/dev/null || true"), "")
}

func TestUpAndDown(t *testing.T) {
	withEachDevice(t, func(t *testing.T, device string) {
		format(t)
		config := configure(t, nested+"  - {source: LABEL=absent, path: /mnt/absent, optional: true}\n")
		inClient(t, 0, "up --dry-run"+config, "would log in", "would mount")
		wantNoDevice(t)
		logins := watchTarget(t, "SRP_LOGIN_REQ")
		inClient(t, 0, "up"+config, "logged in", "failed (optional)")
		first := mounted(t)
		lines := strings.Split(first, "\n")
		wantText(t, lines[0], `/mnt/é\040a rw,relatime`, device)
		wantText(t, lines[1], `/mnt/é\040a/child rw,noatime`, "1 rw")
		before := logins()
		check.That(t, before != "0", "the target has logged no login")

		check.Equal(t, strings.Count(inClient(t, 0, "up"+config), "already up"), 3)
		check.Equal(t, mounted(t), first)
		check.Equal(t, logins(), before)
		inClient(t, 0, "status --json", `"reconnects": 0`)

		on(t, "client", "echo $RANDOM | tee "+shared+"/image >'/mnt/é a/file'")
		inClient(t, 6, "down"+config+" 3<'/mnt/é a/file'", "it is in use")
		inClient(t, 0, "down"+config, "unmounted", "logged out")
		wantNoDevice(t)
		on(t, "target", "head -c 24M /run/guest/lun1.img >"+shared+"/stored")
		run(t, "sh", "-c", "e2fsck -fn stored && debugfs -R 'cat file' stored 2>/dev/null | cmp - image")
	})
}

func TestUpWaitsForALateTarget(t *testing.T) {
	withEachDevice(t, func(t *testing.T, _ string) {
		format(t)
		config := configure(t, nested)
		filter(t, "udp dport 4791 drop")
		outage := command(t, "sh", "-c", "sleep 10; nft delete table bridge fault") // the fault's length, not a wait
		check.NoError(t, outage.Start())
		defer outage.Wait() //nolint:errcheck // up fails if it does
		inClient(t, 0, "up"+config, "waiting: ", "no answer")
		check.Equal(t, strings.Count(mounted(t), "\n"), 2)
	})
}

func TestUpRefusesToGuess(t *testing.T) {
	format(t)
	config := configure(t, "targets: ['"+openTarget+
		"']\nmounts: [{source: LABEL=twin, path: /mnt/a}, {source: PARTLABEL=data, path: /mnt/b}]")
	inClient(t, 1, "up"+config, "several disks match LABEL=twin", lun0WWID, lun1WWID)
	check.Equal(t, strings.Count(mounted(t), "\n"), 1)
	configure(t, "targets: ['"+openTarget+"']\nmounts: [{source: WWID="+lun1WWID+
		", path: /mnt/b, options: nonsense}, {source: WWID="+lun0WWID+", path: /mnt/c}]")
	inClient(t, 1, "up"+config, "unmounted", "the kernel refuses", "never formats")
	on(t, "client", "mount -t tmpfs other /mnt/b")
	inClient(t, 6, "up"+config, "it would hide tmpfs on /mnt/b")
	inClient(t, 0, "down"+config)
	wantText(t, mounted(t), "tmpfs other")
}

// Every name that blkid prints leads to the same device, on a LUN with blocks of 4 KiB.
func TestSourcesAgreeWithBlkid(t *testing.T) {
	d := driver("nbd").login(t, "--lun 0,1 "+openTarget)
	run(t, "sh", "-ec",
		`rm -f 0.img; truncate -s 300M xfs; truncate -s 110M btrfs; mkfs.xfs -qf -L 'x fs' xfs; mkfs.btrfs -qf -L bé btrfs
		rm -f 16 32; mkfs.vfat -C -n SIXTEEN 16 8192; mkfs.vfat -C -F 32 -n THIRTY 32 36864; truncate -s 8M 0.img
		printf 'size=1M\nsize=1M\nsize=1M\nsize=1M\n' | sfdisk -q 0.img
		n=1; for f in xfs btrfs 16 32; do dd if=$f of=0.img bs=1M count=1 seek=$n conv=notrunc status=none; n=$((n+1)); done`)
	store(t, 0, "0.img")
	on(t, "client", fmt.Sprintf(
		`blockdev --rereadpt %s; wipefs -qaf %s
		printf 'label: gpt\nsize=1M,name=un\nsize=8M,name="deux é"\n' | sfdisk -q %[2]s
		mkfs.ext4 -qF -L e4 %[2]sp2`, d.LUNs[0].Device, d.LUNs[1].Device))
	file, want := "mounts:\n", map[string]string{}
	for line := range strings.Lines(on(t, "client",
		`for d in /dev/nbd*p*; do for k in UUID LABEL PART_ENTRY_UUID PART_ENTRY_NAME; do
		echo "$d ${k/_ENTRY_}=$(blkid -dp -s $k -o value $d 2>/dev/null)"; done; done |
		sed s/PARTNAME/PARTLABEL/ | grep -v =$`)) {
		device, source, _ := strings.Cut(strings.TrimSpace(line), " ")
		want[source] = device
		file += fmt.Sprintf("- {source: '%s', path: /mnt/%d}\n", source, len(want))
	}
	check.That(t, len(want) == 18, "blkid names %v", want)
	var plan struct {
		Steps []struct {
			Source  string
			Devices []string
		}
	}
	check.NoError(t, json.Unmarshal([]byte(inClient(t, 0, "up --dry-run --json"+configure(t, file))), &plan))
	for _, step := range plan.Steps {
		check.DeepEqual(t, append(step.Devices, step.Source), []string{want[step.Source], step.Source})
	}
}

func TestUpMountsTheMultipathDevice(t *testing.T) {
	startKernelRDMA(t)
	format(t)
	config := configure(t, "targets: [{name: lab, address: ['"+openTarget+"', 'id_ext="+targetGUID+",ioc_guid="+targetGUID+
		",dest=192.0.2.12:5555,initiator_ext=1']}]\nmounts: [{source: lab/1, path: /mnt/a}]")
	inClient(t, 0, "up"+config, "several paths but no dm-multipath device")
	on(t, "client", `umount /mnt/a; modprobe -a dm_multipath dm_service_time
		paths=$(for d in /sys/block/sd*; do if grep -q `+lun1WWID+
		` $d/device/wwid; then echo -n " $(cat $d/dev) 1 1"; fi; done)
		dmsetup create lab --noudevsync --uuid mpath-lab --table "0 524288 multipath 0 0 1 1 service-time 0 2 2 $paths"`)
	t.Cleanup(func() { on(t, "client", "umount /mnt/a || true; dmsetup remove_all --noudevsync") })
	inClient(t, 0, "up"+config, "/dev/dm-0")
	inClient(t, 0, "up"+config, "already up")
	wantText(t, mounted(t), "/dev/dm-0")

	on(t, "client",
		`umount /mnt/a; dmsetup create lab1 --noudevsync --uuid part1-mpath-lab --table "0 2048 linear /dev/dm-0 0"`)
	inClient(t, 6, "down"+config+" 3</dev/dm-1", "multipath -f lab")
	check.Equal(t, on(t, "client", "cat /sys/block/dm-*/dm/name"), "lab\nlab1\n")
	inClient(t, 0, "down"+config, "logged out")
	check.Equal(t, on(t, "client", "ls /sys/block | grep dm- || true"), "")
	wantNoDevice(t)
}

func TestUpNeverMountsThroughASecondPath(t *testing.T) {
	format(t)
	const target = "targets: ['" + openTarget + "']\n"
	inClient(t, 0, "up"+configure(t, target))
	other := clientLogin(t, secondKernelPath)
	config := configure(t, target+"mounts: [{source: WWID="+lun1WWID+", path: /mnt/a}, {source: WWID="+lun0WWID+
		"-part1, path: /mnt/b}]")
	on(t, "client",
		fmt.Sprintf("mkdir -p /mnt/x /mnt/y; mount %s /mnt/x; mount %sp1 /mnt/y", other.LUNs[1].Device, other.LUNs[0].Device))
	held := []string{
		"exit 6", other.LUNs[1].Device + " is mounted or held", other.LUNs[0].Device + "p1 is mounted or held",
	}
	wantText(t, on(t, "client", clientProgram+" up --via 192.0.2.3"+config+" 2>&1 || echo exit $?"), held...)
	wantText(t, on(t, "client",
		"exec 3</mnt/x 4</mnt/y; umount -l /mnt/x /mnt/y; "+clientProgram+" up"+config+" 2>&1 || echo exit $?"), held...)
	check.Equal(t, mounted(t), "")
	inClient(t, 0, "up"+config)
	check.Equal(t, strings.Count(mounted(t), "\n"), 2)
}

func TestUpReplacesADeadMount(t *testing.T) {
	withEachDevice(t, func(t *testing.T, _ string) {
		format(t)
		config := configure(t, nested)
		inClient(t, 0, "up"+config)
		on(t, "client", "echo kept >'/mnt/é a/child/file'; sync")
		out := on(t, "client", fmt.Sprintf(
			"exec 3<'/mnt/é a/child/file'; %s logout --all --force 3<&-; %[1]s up%s 2>&1 3<&- || echo exit $?", clientProgram,
			config))
		wantText(t, out, "exit 6", "has lost its disk, and is still in use")
		check.Equal(t, strings.Count(inClient(t, 0, "up --dry-run"+config), "would mount"), 2)
		inClient(t, 0, "up"+config, "it had lost its disk")
		check.Equal(t, strings.Count(mounted(t), "\n"), 2)
		check.Equal(t, on(t, "client", "cd '/mnt/é a/child'; echo more >>file; sync file; cat file"), "kept\nmore\n")
	})
}

func TestBusyParentKeepsItsChild(t *testing.T) {
	format(t)
	config := configure(t, nested)
	inClient(t, 0, "up"+config)
	configure(t, strings.Replace(nested, "type: ext4", "options: noatime", 1))
	inClient(t, 6, "up"+config+" 3<'/mnt/é a'", "still mounted with the config file's earlier settings")
	check.Equal(t, strings.Count(mounted(t), "\n"), 2)
	inClient(t, 0, "up"+config)
	check.Equal(t, strings.Count(mounted(t), "rw,noatime"), 2)
}

func TestDaemonKeepsTheMachineMatching(t *testing.T) {
	withEachDevice(t, func(t *testing.T, _ string) {
		format(t)
		config := configure(t, "recovery.packet_lifetime: 100ms"+nested)
		awaitLog := func(text string) {
			t.Helper()
			await(t, text, func() bool { return strings.Contains(on(t, "client", "cat /tmp/log"), text) })
		}
		filter(t, "udp dport 4791 drop")
		on(t, "client", clientProgram+" daemon"+config+" >/tmp/log 2>&1 & echo $! >/tmp/pid")
		t.Cleanup(func() {
			t.Log(on(t, "client", "p=$(cat /tmp/pid); kill $p; while kill -0 $p 2>/dev/null; do sleep 0.1; done; cat /tmp/log"))
		})
		awaitLog("WRN waiting")
		heal(t)
		await(t, "both mounts", func() bool { return strings.Count(mounted(t), "\n") == 2 })
		on(t, "client",
			"kill -9 $(cat /run/srpinit/daemon.lock); echo a >'/mnt/é a/file'; sync '/mnt/é a/file'; umount -R '/mnt/é a'")
		awaitLog("unmounted by hand")
		inClient(t, 0, "logout lab"+config)
		awaitLog("logged out by hand")
		wantNoDevice(t)
		inClient(t, 0, "login "+openTarget)
		await(t, "both mounts again", func() bool { return strings.Count(mounted(t), "\n") == 2 })

		writeShared(t, "config.yaml", []byte("targets: []"))
		on(t, "client", "kill -HUP $(cat /tmp/pid)")
		awaitLog("action=logout")
		wantNoDevice(t)
	})
}
