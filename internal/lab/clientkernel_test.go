//go:build lab

package lab

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// This file has what differs between the client's kernels. The suite in kernels runs it on each.

// hasNewUblk says that the client's ublk devices can grow, and that their partitions are read in the background.
var hasNewUblk = os.Getenv("SRPLAB_KERNEL") == "7.3"

// fallbackChecked says that a test has seen what users get without ublk.
var fallbackChecked bool

// need skips the test if the client's kernel was built without the driver. It first checks what users get there.
func (f driver) need(t *testing.T) {
	t.Helper()
	if f != "ublk" {
		return
	}
	modules := run(t, "sh", "-c", `cat "$0"/kernel/lib/modules/*/modules.order "$0"/kernel/lib/modules/*/modules.builtin`,
		cache(t))
	if strings.Contains(modules, "/ublk_drv.") {
		return
	}
	if !fallbackChecked {
		inClient(t, 1, "login --frontend ublk "+openTarget, "load the module ublk_drv", "not found", "Use --frontend nbd.")
		loginDevices(t, openTarget).wantDriver("nbd")
		fallbackChecked = !t.Failed()
	}
	t.Skip("the client's kernel has no ublk")
}

// endDaemon returns a script that sends the daemon a signal, and fails unless all its threads then end.
func endDaemon(signal string) string {
	return fmt.Sprintf(`pid=%s; kill -%s $pid
		timeout 20 sh -c "while [ -e /proc/$pid ]; do sleep 0.1; done" || { head /proc/$pid/task/*/stack; exit 1; }
		`, daemonPID, signal)
}

// partition gives LUN 0 one partition, for the length of the test.
func partition(t *testing.T) {
	t.Helper()
	on(t, "target", "echo 2048,16M | sfdisk -q --wipe always /run/guest/lun0.img")
	t.Cleanup(func() { on(t, "target", "dd if=/dev/zero of=/run/guest/lun0.img bs=1M count=1 conv=notrunc") })
}

func TestTheDaemonInheritsNoDescriptor(t *testing.T) {
	on(t, "client", "while pgrep -x srpinit; do sleep 0.1; done") // so that this login starts a daemon
	loginDevices(t, openTarget+" --lun 0 77>/tmp/extra")
	descriptors := on(t, "client", "for pid in $(pgrep -x srpinit); do ls -l /proc/$pid/fd; done")
	wantText(t, descriptors, "daemon.lock")
	check.That(t, !strings.Contains(descriptors, "/tmp/extra"), "the daemon has the shell's file:\n%s", descriptors)
}

// A daemon has the record of a device that has gone. Another device has that name now, and waits for its own server.
func TestATakeoverLeavesAnotherNBDDeviceAlone(t *testing.T) {
	nbd := driver("nbd")
	device := nbd.login(t, openTarget+" --lun 0").LUNs[0].Device
	on(t, "client", "rm -rf /tmp/old /tmp/new; mkdir /tmp/old /tmp/new; cd /run/srpinit; cp -a sessions /tmp/old; "+
		"if [ -d nbd ]; then cp -a nbd /tmp/old; fi")
	inClient(t, 0, "logout --all")
	on(t, "client", "while [ -e "+sysBlock(device)+"/pid ]; do sleep 0.1; done")

	d := nbd.login(t, openTarget+" --lun 1")
	check.Equal(t, d.LUNs[0].Device, device)
	on(t, "client", endDaemon("TERM")+"mv /run/srpinit/sessions /tmp/new; cp -a /tmp/old/* /run/srpinit")
	log := daemonLog(t)
	on(t, "client", clientProgram+" rescan || true") // it starts a daemon, which is left with no session
	wantText(t, log(), "dropping a disk")

	on(t, "client", "while pgrep -x srpinit; do sleep 0.1; done; cp -a /tmp/new/* /run/srpinit")
	wantText(t, inClient(t, 0, "status --json"), `"state": "stopped"`, device)
	inClient(t, 0, "rescan")
	data := random(4096)
	writeShared(t, "image", data)
	on(t, "client", fmt.Sprintf("dd if=%s/image of=%s bs=4k oflag=direct", shared, device))
	wantStored(t, 1, 0, data)
	inClient(t, 0, "logout --all")
	check.Equal(t, on(t, "client", "ls /run/srpinit/nbd 2>/dev/null || true"), "")
}

func TestAKillDuringThePartitionScanOfUblk(t *testing.T) {
	driver("ublk").need(t)
	if !hasNewUblk {
		t.Skip("on this kernel, the daemon could never exit")
	}
	partition(t)
	t.Cleanup(func() { on(t, "client", clientProgram+" logout --all --force") })
	const read10 = opcode + "4 @th,416,8 0x28 "
	reads := filter(t, read10+"counter drop")
	on(t, "client", clientProgram+" login --frontend ublk --lun 0 "+openTarget+" >/dev/null 2>&1 &")
	await(t, "the first read", func() bool { return reads()[1] > 0 })
	on(t, "client", endDaemon("KILL"))
	heal(t)

	d := driver("ublk").login(t, openTarget+" --lun 0")
	check.That(t, d.Reused, "the new daemon has not taken the session over")
	on(t, "client", "dd of=/dev/null count=1 iflag=direct if="+d.LUNs[0].Device+"p1")
}

// The queue's thread is frozen, so that the kernel has a request in flight for as long as the removal lasts.
func TestAKillDuringTheRemovalOfUblk(t *testing.T) {
	d := driver("ublk").login(t, openTarget+" --lun 1")
	device := d.LUNs[0].Device
	t.Cleanup(func() { on(t, "client", "rmdir /tmp/cgroup/{daemon/queue,daemon} || true; umount /tmp/cgroup") })
	on(t, "client", fmt.Sprintf(`mkfs.ext4 -qF %s 16M; mount %[1]s /mnt; echo kept >/mnt/kept; sync -f /mnt
		echo unwritten >/mnt/unwritten
		mkdir -p /tmp/cgroup; mount -t cgroup2 none /tmp/cgroup; cd /tmp/cgroup; mkdir -p daemon/queue
		echo threaded >daemon/queue/cgroup.type; pid=%s; echo $pid >daemon/cgroup.procs
		grep -lx %s /proc/$pid/task/*/comm | cut -d/ -f5 >daemon/queue/cgroup.threads
		echo 1 >daemon/queue/cgroup.freeze; until grep -q 'frozen 1' daemon/queue/cgroup.events; do sleep 0.05; done
		cd /; dd if=%[1]s of=/dev/null bs=4k count=1 iflag=direct >/dev/null 2>&1 &
		until [ $(awk '{print $1}' /sys/block/%[3]s/inflight) -gt 0 ]; do sleep 0.05; done
		%s logout --all --force >/dev/null 2>&1 &
		while [ -L /dev/disk/by-id/srp-%s ]; do sleep 0.1; done`,
		device, daemonPID, filepath.Base(device), clientProgram, d.LUNs[0].WWID))
	on(t, "client", endDaemon("KILL"))

	inClient(t, 0, "logout --all --force")
	on(t, "client", "umount /mnt; test ! -e "+device)
	again := driver("ublk").login(t, openTarget+" --lun 1").LUNs[0].Device
	check.Equal(t, on(t, "client", "mount "+again+" /mnt; cat /mnt/kept"), "kept\n")
}

// Once the queue's thread has ended, the daemon is in the kernel's stop or in its deletion, which the mount holds up.
func TestAKillWhileTheKernelRemovesUblk(t *testing.T) {
	device := driver("ublk").login(t, openTarget+" --lun 1").LUNs[0].Device
	on(t, "client", fmt.Sprintf(`mkfs.ext4 -qF %s 16M; mount %[1]s /mnt; head -c 4M /dev/urandom >/mnt/unwritten
		pid=%s; thread=$(grep -lx %s /proc/$pid/task/*/comm)
		%s logout --all --force >/dev/null 2>&1 &
		while [ -e $thread ]; do :; done; kill -KILL $pid
		timeout 20 sh -c "while [ -e /proc/$pid ]; do sleep 0.1; done"`,
		device, daemonPID, filepath.Base(device), clientProgram))

	inClient(t, 0, "logout --all --force")
	on(t, "client", "umount /mnt; test ! -e "+device)
	again := driver("ublk").login(t, openTarget+" --lun 1").LUNs[0].Device
	on(t, "client", "dd of=/dev/null bs=4k count=1 iflag=direct if="+again)
}

// holdNewNBD opens the next NBD device that the kernel reports, as udev does, and closes it once it has a size.
const holdNewNBD = `
import os, re, socket, time
events = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15)
events.bind((0, 1))
print("ready", flush=True)
while not (found := re.match(rb"change@.*/(nbd\d+)\0", events.recv(8192))): pass
name = found[1].decode()
device = os.open("/dev/" + name, os.O_RDONLY)
size = lambda: int(open(f"/sys/block/{name}/size").read())
print("opened at size", size(), flush=True)
while size() == 0: time.sleep(0.01)
`

// With a real-time priority, the holder runs before the daemon takes its next step.
func TestAnNBDDeviceThatIsOpenAsItGetsItsSizeHasPartitions(t *testing.T) {
	partition(t)
	writeShared(t, "hold.py", []byte(holdNewNBD))
	on(t, "client", "modprobe nbd; chrt -f 1 /usr/bin/python3 -S "+shared+`/hold.py >/tmp/holder 2>&1 &
		until grep -qs ready /tmp/holder; do kill -0 $!; sleep 0.1; done`)
	device := driver("nbd").login(t, openTarget+" --lun 0").LUNs[0].Device
	wantText(t, on(t, "client", "cat /tmp/holder; rm /tmp/holder"), "opened at size 0")
	check.Equal(t, on(t, "client", "blockdev --getsize64 "+device+"p1"), "16777216\n")
}

// A new driver gives each processor a queue, and so a channel. With one queue, the channels share its requests.
func TestChannelsOfAUblkDevice(t *testing.T) {
	d := driver("ublk").login(t, openTarget+" --lun 0 --set channels=2")
	device, queues := d.LUNs[0].Device, 1
	if hasNewUblk && on(t, "client", "nproc") != "1\n" {
		queues = 2
	}
	check.Equal(t, len(strings.Fields(on(t, "client", "ls "+sysBlock(device)+"/mq"))), queues)

	wantBothChannels := func() {
		t.Helper()
		// A request's tag picks its channel. The tags of only two requests may pick the same.
		take, data := labtest.KeepPackets(t, "192.0.2.2"), bytes.Repeat(random(4096), 2048)
		writeShared(t, "image", data)
		all := make(map[string]bool)
		for processor := range queues {
			on(t, "client", fmt.Sprintf("taskset -c %d dd if=%s/image of=%s bs=8M oflag=direct", processor, shared, device))
			used := queuePairsOf(take(data), data)
			check.Equal(t, len(used), 2/queues)
			maps.Copy(all, used)
		}
		check.Equal(t, len(all), 2)
	}
	wantBothChannels()
	finish := d.startFio(0, 8, "--rate=,2m")
	on(t, "client", endDaemon("KILL"))
	finish()
	wantBothChannels()
}

// queuePairsOf returns the destinations of those frames that have the start of a write.
func queuePairsOf(frames [][]byte, write []byte) map[string]bool {
	const start, end = 14 + 20 + 8 + 5, 14 + 20 + 8 + 8 // in the BTH, after Ethernet, IPv4 and UDP
	destinations := make(map[string]bool)
	for _, frame := range frames {
		if bytes.Contains(frame, write[:64]) {
			destinations[string(frame[start:end])] = true
		}
	}
	return destinations
}
