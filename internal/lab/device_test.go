//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const secondPort = "203.0.113.2:5555"

// devices is a session of the daemon in the client.
type devices struct {
	clientSession
	t *testing.T
}

// driver is a frontend of the daemon that makes block devices.
type driver string

var drivers = []driver{"ublk", "nbd"}

func onEachDriver(t *testing.T, test func(*testing.T, driver)) {
	for _, driver := range drivers {
		t.Run(string(driver), func(t *testing.T) { test(t, driver) })
	}
}

func (f driver) login(t *testing.T, args string) devices {
	t.Helper()
	f.need(t)
	d := loginDevices(t, args+" --frontend "+string(f))
	d.wantDriver(f)
	return d
}

func (d devices) wantDriver(f driver) {
	d.t.Helper()
	check.That(d.t, d.Frontend == string(f) && strings.HasPrefix(d.LUNs[0].Device, "/dev/"+string(f)),
		"got %+v, want %s", d.clientSession, f)
}

func loginDevices(t *testing.T, args string) devices {
	t.Helper()
	logoutAtTheEnd(t)
	return devices{clientLogin(t, args), t}
}

func logoutAtTheEnd(t *testing.T) {
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(on(t, "client", "tail -n 20 /run/srpinit/daemon.log; dmesg | tail"))
		}
		on(t, "client", "umount /mnt 2>/dev/null || true; "+clientProgram+" logout --all --force")
	})
}

func (d devices) status() clientSession {
	d.t.Helper()
	var result struct{ Sessions []clientSession }
	check.NoError(d.t, json.Unmarshal([]byte(inClient(d.t, 0, "status --json")), &result))
	i := slices.IndexFunc(result.Sessions, func(s clientSession) bool { return s.Path == d.Path })
	check.That(d.t, i >= 0, "%s is not among %+v", d.Path, result.Sessions)
	return result.Sessions[i]
}

// startFio starts fioJob on a LUN, and returns once it is writing. The result waits
// for its end, and checks that it had no error and that the backing file has its blocks.
func (d devices) startFio(lun, mebibytes int, extra string) (finish func()) {
	t, job := d.t, fioJob(fmt.Sprintf("%dm", mebibytes))
	t.Helper()
	stat := "/sys/block/" + filepath.Base(d.LUNs[lun].Device) + "/stat"
	on(t, "client", fmt.Sprintf(`fio=%s; rm -f $fio.*; writes() { awk '{print $5}' %s; }; before=$(writes)
		(set +e; fio %s %s --filename=%s --direct=1 --ioengine=libaio >$fio.out 2>&1
			echo exit $? >$fio.end) >/dev/null 2>&1 &
		until [ $(writes) -gt $((before + 8)) -o -e $fio.end ]; do sleep 0.05; done`, d.fioFiles(), stat,
		strings.Join(job, " "), extra, d.LUNs[lun].Device))
	return func() {
		t.Helper()
		wantText(t, d.awaitFio(), "err= 0", "READ:", "WRITE:", "exit 0")
		verifyStored(t, job, lun, mebibytes)
	}
}

func (d devices) fioFiles() string { return "/tmp/fio-" + d.Path }

// awaitFio returns fio's output and exit code.
func (d devices) awaitFio() string {
	d.t.Helper()
	return on(d.t, "client", fmt.Sprintf("until [ -s %s.end ]; do sleep 0.1; done; cat %[1]s.out %[1]s.end", d.fioFiles()))
}

func (d devices) wantBusy() {
	d.t.Helper()
	on(d.t, "client", "test ! -e "+d.fioFiles()+".end")
}

func TestSmokeFileSystem(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget)
		link := "/dev/disk/by-id/srp-" + d.LUNs[1].WWID
		check.Equal(t, on(t, "client",
			fmt.Sprintf("realpath %s; cd /sys/block/%s/queue; cat logical_block_size fua write_cache", link,
				filepath.Base(d.LUNs[1].Device))),
			d.LUNs[1].Device+"\n4096\n1\nwrite back\n")
		data := random(8 << 20)
		writeShared(t, "image", data)
		on(t, "client", fmt.Sprintf(`blkdiscard -f %s; mkfs.ext4 -qF %[1]s 48M; mount %[1]s /mnt; cp %s/image /mnt/file
		! head -c 48M /dev/zero >/mnt/filler`, link, shared))
		inClient(t, 6, "logout --all", "is mounted or held")
		inClient(t, 0, "list 192.0.2.2", targetGUID)
		on(t, "client", "umount /mnt")
		inClient(t, 0, "logout "+link, "Logged out")
		check.Equal(t, on(t, "client",
			"find /dev/disk/by-id /run/srpinit/sessions /run/srpinit/nbd /sys/block/nbd*/{backend,pid} /dev/ublk[bc]* "+
				"! -type d 2>/dev/null || true"),
			"")

		on(t, "target", "head -c 48M /run/guest/lun1.img >"+shared+"/stored")
		run(t, "e2fsck", "-fn", "stored")
		run(t, "sh", "-c", "debugfs -R 'cat file' stored 2>/dev/null | cmp - image")
	})
}

func TestPartitionsAndReadOnly(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget+" --lun 0")
		on(t, "client", fmt.Sprintf(
			`printf 'label: gpt\n,16M\n' | sfdisk -q --wipe always %s; mkfs.ext4 -qF %[1]sp1; mount %[1]sp1 /mnt`,
			d.LUNs[0].Device))
		inClient(t, 6, "logout "+d.LUNs[0].Device+"p1", "is mounted or held")
		on(t, "client", "umount /mnt")
		inClient(t, 0, "logout --all")

		d = driver.login(t, openTarget+" --lun 0 --read-only")
		on(t, "client", fmt.Sprintf(
			"mount -o ro %sp1 /mnt; umount /mnt; if dd if=/dev/zero of=%[1]s count=1 oflag=direct; then exit 1; fi",
			d.LUNs[0].Device))
		check.Equal(t, len(clientLogin(t, openTarget).LUNs), 2)
		inClient(t, 0, "logout --all")
		on(t, "target",
			"dd if=/dev/zero of=/run/guest/lun0.img bs=1M count=1 conv=notrunc; fallocate -p -o 1023M -l 1M /run/guest/lun0.img")

		on(t, "target", `cd `+portGroup+`/acls/192.0.2.12; echo 1 >lun_1/write_protect`)
		defer on(t, "target", `cd `+portGroup+`/acls/192.0.2.12; echo 0 >lun_1/write_protect`)
		d = driver.login(t, "192.0.2.12:5555")
		check.Equal(t, on(t, "client", fmt.Sprintf("blockdev --getro %s %s", d.LUNs[0].Device, d.LUNs[1].Device)), "0\n1\n")
	})
}

func TestFlushFUAAndDiscardReachTheTarget(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		device := driver.login(t, openTarget+" --lun 1").LUNs[0].Device
		data := random(3 << 20)
		writeShared(t, "image", data)
		dd := fmt.Sprintf("dd if=%s/image of=%s ", shared, device)
		for _, step := range []struct {
			script     string
			fua, flush bool
		}{
			{dd + "bs=3M oflag=direct", false, false},
			{dd + "bs=4k count=1 oflag=direct,dsync", true, true}, // Linux follows it with a flush
			{dd + "bs=4k count=1 oflag=direct conv=fsync", false, true},
		} {
			seen := filter(t, fuaWrite+"counter", syncCache+"counter")
			on(t, "client", step.script)
			n := seen()
			check.That(t, (n[2] > 0) == step.fua && (n[3] > 0) == step.flush, "%s: counted %v", step.script, n)
		}
		on(t, "client", "blkdiscard -f -o 1M -l 1M "+device)
		clear(data[1<<20 : 2<<20])
		wantStored(t, 1, 0, data)
	})
}

func TestAFailedTakeoverKeepsAMountedDisk(t *testing.T) {
	d := driver("ublk").login(t, openTarget+" --lun 1")
	device := d.LUNs[0].Device
	node := strings.Replace(device, "ublkb", "ublkc", 1)
	on(t, "client", fmt.Sprintf("mkfs.ext4 -qF %s 16M; mount %[1]s /mnt; sync -f /mnt; mv %s /dev/away; kill -9 %s",
		device, node, daemonPID))
	await(t, "the takeover to fail", func() bool {
		out, _ := try(t, "srplab", "on", "client", clientProgram+" status --json")
		return strings.Contains(out, "take "+device+" over") && strings.Contains(out, `"state": "running"`)
	})
	inClient(t, 6, "logout --all", "is mounted or held")
	inClient(t, 6, "rescan", "is mounted or held")
	on(t, "client", fmt.Sprintf("mv /dev/away %s; kill -9 %s; echo kept >/mnt/file; umount /mnt", node, daemonPID))
	check.Equal(t, on(t, "target", "debugfs -R 'cat file' /run/guest/lun1.img 2>/dev/null"), "kept\n")
}

// udev reads a new device at once. With a real-time priority, it does so before the daemon takes its next step.
func TestLoginWhileUdevReadsTheNewDevices(t *testing.T) {
	run(t, "srplab", "multipathd", "on")
	t.Cleanup(func() {
		run(t, "srplab", "multipathd", "off")
		on(t, "client", "rmmod scsi_dh_alua")
	})
	partition(t)
	on(t, "client", "chrt -f -p 1 $(pgrep -x systemd-udevd)")
	onEachDriver(t, func(t *testing.T, driver driver) {
		for range 3 {
			d := driver.login(t, openTarget)
			check.Equal(t, on(t, "client", "blockdev --getsize64 "+d.LUNs[0].Device+"p1 "+d.LUNs[1].Device),
				"16777216\n268435456\n")
			if driver == "nbd" {
				d.wantTunedNBD(1)
			}
			inClient(t, 0, "logout --all")
		}
	})
}

// wantTunedNBD checks the settings that a device gets before its size.
func (d devices) wantTunedNBD(lun int) {
	t := d.t
	t.Helper()
	var record api.Record
	check.NoError(t, json.Unmarshal([]byte(on(t, "client", "cat /run/srpinit/sessions/"+d.Path+".json")), &record))
	check.Equal(t, on(t, "client", "cat "+sysBlock(d.LUNs[lun].Device)+"/queue/{io_timeout,max_sectors_kb}"),
		fmt.Sprintf("5000\n%d\n", record.Disks[lun].MaxTransfer/1024))
}

func TestForcedLogoutOfAMountedDisk(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		device := driver.login(t, openTarget+" --lun 1").LUNs[0].Device
		on(t, "client", fmt.Sprintf("mkfs.ext4 -qF %s 16M; mount %[1]s /mnt; echo kept >/mnt/file; sync -f /mnt", device))
		inClient(t, 0, "logout --force "+filepath.Base(device), "Logged out")
		again := driver.login(t, openTarget+" --lun 1").LUNs[0].Device
		check.That(t, again != device, "%s was reused while it was mounted", device)
		check.Equal(t, on(t, "client", "umount /mnt; mount "+again+" /mnt; cat /mnt/file"), "kept\n")
	})
}

const (
	disableIOUring = "echo 2 >/proc/sys/kernel/io_uring_disabled"
	enableIOUring  = "echo 0 >/proc/sys/kernel/io_uring_disabled"
)

func TestAutoPrefersUblk(t *testing.T) {
	const helper = "/proc/sys/kernel/modprobe"
	const unload = "until rmmod ublk_drv; do sleep 0.1; done; " // the kernel lets go of the last device in its own time
	for name, tc := range map[string]struct {
		before, after string
		want          driver
		refusal       string
	}{
		"the module is not loaded": {unload, "test -e /dev/ublk-control", "ublk", ""},
		"there is no module": {
			unload + fmt.Sprintf("modprobe nbd; cat %s >/tmp/helper; echo /bin/false >%[1]s", helper),
			"cat /tmp/helper >" + helper + "; modprobe ublk_drv",
			"nbd", "load the module ublk_drv",
		},
		"io_uring is disabled": {disableIOUring, enableIOUring, "nbd", "ublk needs io_uring"},
	} {
		t.Run(name, func(t *testing.T) {
			on(t, "client", tc.before)
			after := sync.OnceFunc(func() { on(t, "client", tc.after) })
			defer after()
			if tc.refusal != "" {
				inClient(t, 1, "login --frontend ublk "+openTarget, tc.refusal, "--frontend nbd")
			}
			d := loginDevices(t, openTarget)
			d.wantDriver(tc.want)
			after()
			again := clientLogin(t, openTarget)
			check.That(t, again.Reused && again.Frontend == d.Frontend, "a second login gives %+v", again)
		})
	}
}

// The rings that a daemon already has still work then, but a new device needs a new one.
func TestAutoNoticesThatIOUringHasBeenDisabled(t *testing.T) {
	driver("ublk").login(t, openTarget+" --lun 0")
	on(t, "client", disableIOUring)
	defer on(t, "client", enableIOUring)
	const second = openTarget + " --lun 1 --initiator-ext 1"
	inClient(t, 1, "login --frontend ublk "+second, "ublk needs io_uring", "--frontend nbd")
	loginDevices(t, second).wantDriver("nbd")
}

var lunTools = labtest.LUNTools(portGroup)

func TestRescan(t *testing.T) {
	for _, frontend := range []string{"ublk", "nbd", "kernel"} {
		t.Run(frontend, func(t *testing.T) {
			driver(frontend).need(t)
			if frontend == "kernel" {
				startKernelRDMA(t)
			}
			d := loginDevices(t, openTarget+" --frontend "+frontend)
			on(t, "target", lunTools+"mk third 16 5b1ab002; map 2 third")
			inClient(t, 0, "rescan", "2    16 MiB")
			third := d.status().LUNs[2].Device
			on(t, "client", fmt.Sprintf("mkfs.ext4 -qF %s; mount %[1]s /mnt", third))

			on(t, "target", lunTools+"echo fd_dev_size=$((32 << 20)) >$core/third/control")
			if frontend == "ublk" && !hasNewUblk {
				inClient(t, 1, "rescan "+third, "LUN 2 has grown, but "+third+" keeps its size", "Log out and in again")
				inClient(t, 0, "login "+openTarget, "Already logged in", "keeps its size")
				on(t, "client", "touch /mnt/file; umount /mnt")
				inClient(t, 0, "logout --all")
				d = driver(frontend).login(t, openTarget)
				third = d.LUNs[2].Device
				on(t, "client", "mount "+third+" /mnt; test -e /mnt/file")
			}
			inClient(t, 0, "rescan "+third, "2    32 MiB")
			data := random(4096)
			writeShared(t, "image", data)
			on(t, "client", fmt.Sprintf("dd if=%s/image of=%s bs=4k seek=8191 oflag=direct; sync -f /mnt", shared, third))
			on(t, "target", "tail -c 4096 /run/guest/third.img | cmp - "+shared+"/image")

			on(t, "target", lunTools+"unmap 2; rmdir $core/third; rm /run/guest/third.img")
			inClient(t, 6, "rescan", "is mounted or held")
			on(t, "client", "umount /mnt")
			inClient(t, 0, "rescan")
			check.Equal(t, len(d.status().LUNs), 2)
		})
	}
}

func TestAnotherDiskIsRefused(t *testing.T) {
	for name, swap := range map[string]string{
		"after a reconnect":      "echo 0 >enable; unmap 0; map 0 other; echo 1 >enable",
		"after a unit attention": "unmap 0; map 0 other; map 5 third; unmap 5",
	} {
		t.Run(name, func(t *testing.T) {
			onEachDriver(t, func(t *testing.T, driver driver) {
				d := driver.login(t, openTarget+" --set recovery.keepalive=1h")
				on(t, "target", lunTools+"mk other 1024 5b1ab0ff; mk third 1 5b1ab002; "+swap)
				defer on(t, "target", lunTools+"unmap 0; map 0 disk0; rmdir $core/{other,third}; rm /run/guest/{other,third}.img")
				// Linux tells another LUN of the change, so that one is read first.
				on(t, "client", fmt.Sprintf(
					"dd if=%s of=/dev/null bs=4k count=1 iflag=direct; if dd if=/dev/urandom of=%s count=1 oflag=direct; "+
						"then exit 1; fi",
					d.LUNs[1].Device, d.LUNs[0].Device))
				check.Equal(t, on(t, "target", "stat -c %b /run/guest/other.img"), "0\n")
				inClient(t, 1, "status --check", "LUN 0 of", "has been replaced: the disk behind the LUN has changed")
				check.Equal(t, d.status().Reconnects > 0, name == "after a reconnect")
			})
		})
	}
}
