//go:build lab

package lab

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	volumeKey     = "correct-horse-battery"
	containerUUID = "0a1b2c3d-0000-4000-8000-0000000010c5"
)

// withLVM runs a script in the client, which has no udev and cannot write to /etc.
func withLVM(t *testing.T, script string) {
	t.Helper()
	on(t, "client", `export DM_DISABLE_UDEV=1 LVM_SYSTEM_DIR=/tmp/lvm LVM_SUPPRESS_FD_WARNINGS=1
		encrypt() {
			cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --luks2-keyslots-size 1M \
				--sector-size 4096 --key-file /tmp/key "$@"
		}
		`+script)
}

// beginVolumes gives the client its modules and the key, and leaves it without device-mapper devices.
func beginVolumes(t *testing.T) {
	const erase = "for f in /run/guest/lun[01].img; do fallocate -p -l $(stat -c %s $f) $f; done"
	on(t, "target", erase)
	withLVM(t, `modprobe -a dm_crypt xts; modprobe -d `+cache(t)+`/kernel -a loop dm_snapshot dm_thin_pool
		mkdir -p /tmp/lvm; echo `+volumeKey+` >/tmp/key`)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(on(t, "client", "dmsetup info -c; dmesg | tail -20"))
		}
		withLVM(t, "swapoff -a; dmsetup remove_all; losetup -D")
		on(t, "target", erase) // or a later test's udev would activate the group
	})
}

// wantNoLayer fails if the client has a device-mapper device, or the node of one.
func wantNoLayer(t *testing.T) {
	t.Helper()
	check.Equal(t, on(t, "client", "ls /dev/mapper; ls /sys/block /dev | grep -E '^dm-|^my-vg' || true"), "control\n")
}

// layered has LVM on LUKS on a partition, a group over two LUNs, and LUKS on LVM.
const layered = `
mounts:
  - {source: /dev/my-vg/data, path: /mnt/a, luks: &lower {source: t/0-part1, name: lower, key_file: /tmp/key}}
  - {source: LABEL=found, path: /mnt/b, key_file: /tmp/key, luks: UUID=` + containerUUID + `}
  - source: /dev/mapper/secret
    path: /mnt/c
    fsck: true
    luks: [*lower, {source: /dev/mapper/my--vg-locked, name: secret, key_file: /tmp/key}]
`

func targetWith(keys string) string {
	return "timeout: 60s\ntargets: [{name: t, address: '" + openTarget + "', " + keys + "}]"
}

func TestVolumesOnEachDriver(t *testing.T) {
	beginVolumes(t)
	configure(t, "")
	run(t, "sh", "-ec", `rm -f 0.img; truncate -s 80M 0.img; printf 'start=2048,size=64M\n' | sfdisk -q 0.img`)
	store(t, 0, "0.img")

	luns := clientLogin(t, "--frontend ublk "+openTarget).LUNs
	withLVM(t, `one=`+luns[0].Device+`p1 two=`+luns[1].Device+`
		encrypt --uuid `+containerUUID+` $one; cryptsetup open --key-file /tmp/key $one made
		vgcreate my-vg /dev/mapper/made $two
		lvcreate -n data -i 2 -L 16M my-vg; lvcreate -n other -L 8M my-vg /dev/mapper/made
		lvcreate -n locked -L 16M my-vg $two
		encrypt /dev/my-vg/locked; cryptsetup open --key-file /tmp/key /dev/my-vg/locked secret
		mkfs.ext4 -q /dev/my-vg/data; mkfs.ext4 -qL found /dev/my-vg/other; mkfs.ext4 -q /dev/mapper/secret
		lvcreate -s -n copy -L 4M my-vg/other; lvcreate -T my-vg/pool -L 8M -V 8M -n thin`)
	inClient(t, 0, "logout --all", "released the logical volume my-vg/thin", "released the container made")
	wantNoLayer(t)

	previous := ""
	for _, frontend := range []string{"ublk", "nbd", "kernel"} {
		t.Run(frontend, func(t *testing.T) {
			if frontend == "kernel" {
				startKernelRDMA(t)
			}
			config := configure(t, targetWith("frontend: "+frontend)+layered)
			out := inClient(t, 0, "up --log-level debug"+config)
			check.Equal(t, strings.Count(mounted(t), " /dev/dm-"), 3)
			check.Equal(t, strings.Count(inClient(t, 0, "up"+config), "already up"), 4)
			out += inClient(t, 0, "status --check"+config, "/mnt/a", "/mnt/c") + on(t, "client", "cat /run/srpinit/up/*.json")
			inClient(t, 0, "status /dev/my-vg/data"+config, lun0WWID, lun1WWID)
			check.That(t, !strings.Contains(out, volumeKey), "the key shows in:\n%s", out)
			check.Equal(t, on(t, "client", "cat /mnt/[abc]/token 2>/dev/null || true; echo "+frontend+
				" | tee /mnt/{a,b,c}/token >/dev/null"), strings.Repeat(previous, 3))
			previous = frontend + "\n"
			if frontend != "kernel" {
				recoverFromAForcedLogout(t, config)
			}
			inClient(t, 0, "down --dry-run"+config, "would log out")
			inClient(t, 0, "down"+config, "released the container lower", "logged out")
			wantNoLayer(t)
			wantNoDevice(t)
		})
	}

	t.Run("killed", func(t *testing.T) {
		config := configure(t, targetWith("")+layered)
		// Each new command line of a program kills the up that has called it.
		wantText(t, on(t, "client", `mkdir /tmp/killers; cd /tmp/killers; touch seen; PATH=$PWD:$PATH
			printf '#!/bin/sh\ngrep -qxFe "$*" seen || { echo "$*" >>seen; kill -KILL $PPID; }\nexec /sbin/${0##*/} "$@"' |
				tee lvm cryptsetup fsck.ext4 >/dev/null; chmod +x *
			until `+clientProgram+` up`+config+`; do [ $? = 137 ]; done; cut -c1-9 seen; cat /mnt/c/token`),
			"lvchange", "vgchange", "open", "-a /dev", previous)
		check.Equal(t, strings.Count(mounted(t), " /dev/dm-"), 3)
		inClient(t, 0, "down"+config)
		wantNoLayer(t)
	})
	t.Run("read-only", func(t *testing.T) {
		config := configure(t, targetWith("read_only: true")+strings.Replace(layered, "LABEL=found", "/dev/my-vg/other", 1))
		inClient(t, 0, "up"+config)
		check.Equal(t, strings.Count(mounted(t), " ro,relatime"), 3)
		inClient(t, 0, "down"+config)
		wantNoLayer(t)
	})
}

func recoverFromAForcedLogout(t *testing.T, config string) {
	t.Helper()
	on(t, "client", "sync")
	inClient(t, 6, "logout --all", "is mounted on /mnt/")
	inClient(t, 0, "logout --all --force")
	inClient(t, 1, "status --check"+config, "/mnt/c is dead: its disk has gone")
	inClient(t, 0, "up"+config, "had lost its disk")
	on(t, "client", "cat /mnt/{a,b,c}/token; touch /mnt/{a,b,c}/more; sync /mnt/{a,b,c}/more")
}

func TestVolumesThatAreRefusedOrInUse(t *testing.T) {
	beginVolumes(t)
	mount := func(keys string) string {
		writeShared(t, "config.yaml", []byte(targetWith("")+"\nmounts: [{path: /mnt/a, "+keys+"}]"))
		return " --config " + shared + "/config.yaml"
	}
	configure(t, "")
	run(t, "sh", "-ec", `rm -f 0.img; truncate -s 120M 0.img; printf ',32M\n,32M\n,16M\n,32M\n' | sfdisk -q 0.img`)
	store(t, 0, "0.img")
	disk := clientLogin(t, "--frontend ublk "+openTarget).LUNs[0].Device
	withLVM(t, `disk=`+disk+`; vgcreate vg ${disk}p1; lvcreate -n data -L 8M vg; lvcreate -n spare -L 8M vg
		mkfs.ext4 -qL remote /dev/vg/data; mkswap /dev/vg/spare; vgchange -an vg
		encrypt --label box ${disk}p3; cryptsetup open --key-file /tmp/key ${disk}p3 x
		mkfs.ext4 -q /dev/mapper/x; cryptsetup close x
		truncate -s 32M /tmp/local.img; losetup /dev/loop0 /tmp/local.img`)
	refused := func(code int, keys string, parts ...string) {
		t.Helper()
		inClient(t, code, "up --dry-run"+mount(keys), append(parts, "would fail")...)
		inClient(t, code, "up"+mount(keys), parts...)
		check.Equal(t, mounted(t), "")
	}
	const data = "source: /dev/vg/data"

	t.Log("keys and programs")
	refused(2, "source: LABEL=box", "is a LUKS container that is not open", "key_file")
	inClient(t, 2, "up"+mount("source: t/0-part1"), "is a physical volume of LVM")
	refused(2, "source: t/0-part3, key_file: /tmp/absent", "/tmp/absent: no such file")
	refused(1, "source: t/0-part3, key_file: /etc/passwd", "does not take the key in /etc/passwd")
	refused(3, "source: /dev/vg/absent", "the volume group vg has no logical volume absent")
	wantText(t, on(t, "client", "unshare -m sh -c 'mount -t tmpfs none /usr/sbin; "+clientProgram+" up"+mount(data)+
		"; echo exit $?'"), "the program lvm is not installed", "exit 1")

	t.Log("a container closes with its mount")
	inClient(t, 0, "up"+mount("source: t/0-part3, key_file: /tmp/key"))
	inClient(t, 0, "up"+mount("source: LABEL=remote"), "released the container luks-")

	t.Log("what is in use stays")
	config := mount("source: LABEL=remote")
	on(t, "client", "swapon /dev/vg/spare")
	inClient(t, 6, "down --dry-run"+config, "/dev/mapper/vg-spare is in use as swap")
	inClient(t, 6, "down"+config, "/dev/mapper/vg-spare is in use as swap")
	on(t, "client", "swapoff /dev/vg/spare")
	wantText(t, on(t, "client", "sleep 100 </dev/vg/spare >/dev/null 2>&1 &\n"+clientProgram+" down"+config+
		" || echo exit $?; kill $!; wait; ls /dev/vg"), "vg-spare is open in process", "(sleep)", "exit 6", "data\nspare")
	withLVM(t, "vgchange -an vg")

	t.Log("a local clone, and a local group of the same name")
	withLVM(t, `dd if=`+disk+`p1 of=/dev/loop0 bs=1M conv=fsync; lvchange --devices /dev/loop0 -ay vg/spare`)
	refused(6, data, "/dev/mapper/vg-spare already exists, on /dev/loop0")
	withLVM(t, `local="--devices /dev/loop0"; vgchange $local -an vg; wipefs -a /dev/loop0
		vgcreate $local vg /dev/loop0; lvcreate $local -y -n data -L 8M vg; mkfs.ext4 -qF /dev/vg/data`)
	refused(6, data, "/dev/mapper/vg-data already exists, on /dev/loop0")
	withLVM(t, "lvrename --devices /dev/loop0 vg data mine")
	inClient(t, 0, "up"+mount(data))
	check.Equal(t, on(t, "client", "e2label $(findmnt -no SOURCE /mnt/a)"), "remote\n")
	inClient(t, 0, "down"+mount(data))
	check.Equal(t, on(t, "client", "ls /dev/mapper"), "control\nvg-mine\n")

	t.Log("a clone on an SRP disk, and a group that is partly local")
	disk = clientLogin(t, "--frontend ublk "+openTarget).LUNs[0].Device
	withLVM(t, "dmsetup remove vg-mine; wipefs -a /dev/loop0; dd if="+disk+"p1 of="+disk+"p2 bs=1M conv=fsync")
	refused(1, data, "have the same UUID", "vgimportclone")
	withLVM(t, "wipefs -a "+disk+"p2; vgextend vg /dev/loop0")
	inClient(t, 3, "up --timeout 5s"+mount(data), "has a physical volume that is on no SRP disk")
	check.Equal(t, on(t, "client", "ls /dev/mapper"), "control\n")

	t.Log("that group with its second disk on a second target")
	on(t, "client", "cp /tmp/local.img "+shared+"/second.img")
	start(t, new(struct{}), "target", "--listen", "192.0.2.1:5555", "second.img")
	config = configure(t, "targets: ['"+openTarget+"', '192.0.2.1:5555']\nmounts: [{path: /mnt/a, "+data+"}]")
	inClient(t, 0, "up"+config)
	inClient(t, 0, "down"+config, "released the logical volume vg/data")
	wantNoDevice(t)
}

func TestLogoutReleasesAGroupThatLVMCannotRead(t *testing.T) {
	beginVolumes(t)
	configure(t, "")
	withLVM(t, "disk="+clientLogin(t, "--lun 0 "+openTarget).LUNs[0].Device+`
		vgcreate my-vg $disk; lvcreate -n data -L 4M my-vg; lvcreate -s -n copy -L 4M my-vg/data
		dd if=/dev/zero of=$disk bs=1M count=1 oflag=direct`)
	inClient(t, 0, "logout --all", "released the logical volume my-vg/data", "released the logical volume my-vg/copy")
	wantNoLayer(t)
	wantNoDevice(t)
}

func TestFsckBeforeAMount(t *testing.T) {
	const file = " /run/guest/lun1.img"
	damage := func(request string) {
		on(t, "target", "mkfs.ext4 -qF -b 4096"+file+" 8M; printf '"+request+`\nssv state 0\n' | debugfs -w`+file)
	}
	mount := func(keys string) string {
		return configure(t, targetWith("luns: 1")+"\nmounts: [{source: t/1, path: /mnt/a, fsck: true, "+keys+"},"+
			"{source: t/1, path: /mnt/b, fsck: true, "+keys+"}]")
	}
	stored := func() string { return on(t, "target", "head -c 8M"+file+" | sha256sum") }

	damage("sif lost+found links_count 9")
	before := stored()
	inClient(t, 1, "up"+mount("options: ro"), "the file system has errors", "fsck.ext4 has exited with code 4")
	inClient(t, 0, "up --dry-run"+mount(""))
	check.Equal(t, stored(), before)
	check.Equal(t, strings.Count(inClient(t, 0, "up"+mount("")), "fsck has repaired"), 1)
	inClient(t, 0, "down"+mount(""))
	on(t, "target", "e2fsck -fn"+file)

	damage("clri <2>")
	inClient(t, 1, "up"+mount(""), "RUN fsck MANUALLY", "Run `fsck.ext4 /dev/")
	check.Equal(t, mounted(t), "")
	inClient(t, 0, "down"+mount(""))

	t.Log("a check that takes its time outlasts the timeout, and the end of up")
	damage("")
	config := mount("")
	out := on(t, "client", `mkdir -p /tmp/slow; PATH=/tmp/slow:$PATH; rm -f /tmp/slow/*; mkfifo /tmp/slow/go
		printf '#!/bin/sh\n[ -e /tmp/slow/done ] && exit\nread x </tmp/slow/go; echo fine; touch /tmp/slow/done' \
			>/tmp/slow/fsck.ext4; chmod +x /tmp/slow/fsck.ext4
		await() { until grep -q "$1" /tmp/out; do kill -0 $!; sleep 0.2; done; }
		for signal in TERM KILL; do
			: >/tmp/out; `+clientProgram+` up`+config+` >/tmp/out 2>&1 & await 'is still running'
			kill -$signal $!; wait $! || cat /tmp/out
			echo >/tmp/slow/go; until rm /tmp/slow/done 2>/dev/null; do sleep 0.1; done
		done
		: >/tmp/out; `+clientProgram+` up --timeout 4s`+config+` >/tmp/out 2>&1 & await 'is still running'
		echo >/tmp/slow/go; wait $!`)
	wantText(t, out, "interrupted, and fsck.ext4 is still running, as process")
	check.Equal(t, strings.Count(mounted(t), "\n"), 2)
}
