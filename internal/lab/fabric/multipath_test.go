//go:build lab

package fabric

import (
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	queueForever = "overrides {\n no_path_retry queue\n}"
	noMap        = "several paths but no dm-multipath device"
	earlyEnd     = "with every path lost"
)

func wantMap(t *testing.T, dir string, paths int) {
	t.Helper()
	device := mountedOn(t, dir)
	check.That(t, strings.HasPrefix(device, "/dev/dm-"), "%s is on %q", dir, device)
	check.Equal(t, len(strings.Fields(on(t, "client", "ls /sys/block/"+strings.TrimPrefix(device, "/dev/")+"/slaves"))),
		paths)
}

func wantRawPath(t *testing.T, dir string) {
	t.Helper()
	device := mountedOn(t, dir)
	check.That(t, strings.HasPrefix(device, "/dev/sd"), "%s is on %q", dir, device)
	check.Equal(t, timers(t), patient)
}

func TestWithoutMultipathd(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	srpinit(t, 1, "up"+configure(t, oneMount+"multipath: required"),
		"multipath is required, but multipathd is not running")
	check.Equal(t, mountedOn(t, "/mnt/a"), "")
	srpinit(t, 1, "doctor --config /tmp/config.yaml", "multipath is required")

	check.That(t, !strings.Contains(srpinit(t, 0, "up"+configure(t, oneMount+"multipath: off")), "WRN"), "off warns")
	on(t, "client", "umount /mnt/a")
	config := configure(t, oneMount)
	srpinit(t, 0, "up"+config, noMap, "multipathd is not running")
	wantRawPath(t, "/mnt/a")
	srpinit(t, 0, "doctor"+config, "multipath  warning", "is used through one")

	// The target closes the connections, so the timers run.
	low := disable(t, "0002")
	high := disable(t, "0102")
	on(t, "client", "(set +e; echo kept >/mnt/a/file; sync /mnt/a/file; echo exit $? >/tmp/wrote) >/dev/null 2>&1 &")
	outage(20 * time.Second)
	low()
	high()
	wantText(t, on(t, "client",
		"until [ -s /tmp/wrote ]; do sleep 0.1; done; cat /tmp/wrote; rm /tmp/wrote; touch /mnt/a/more"), "exit 0")
}

func TestUpWaitsForASlowUdev(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, "")
	config := configure(t, oneMount+"timeout: 170s")
	on(t, "client", udevadm+"control --stop-exec-queue")
	out := on(t, "client", program+" up"+config+` >/tmp/out 2>&1 &
		until grep -q 'waits for udev' /tmp/out; do kill -0 $!; sleep 0.2; done
		sleep 10 # the fault's length
		`+udevadm+"control --start-exec-queue; wait $!; cat /tmp/out")
	wantMap(t, "/mnt/a", 4)
	check.Equal(t, timers(t), failFast)
	wantText(t, out, earlyEnd, "after about 1m0s", "no_path_retry")
	srpinit(t, 0, "doctor"+config, "multipath  warning", earlyEnd)

	// LUN 0 has no map. Once it is used, its paths must wait again.
	format(t, 0, "zero")
	reconfigure(t, "blacklist {\n wwid 3"+lun0WWID[4:]+"\n}")
	config = configure(t, "targets: [{name: t, address: "+targetGUID+
		"}]\nmounts: [{source: t/1, path: /mnt/a}, {source: t/0, path: /mnt/b}]")
	srpinit(t, 1, "up --set multipath=required"+config, "blacklist")
	srpinit(t, 0, "up"+config, noMap, "blacklist")
	check.That(t, strings.HasPrefix(mountedOn(t, "/mnt/b"), "/dev/sd"), "the blacklisted disk has a map")
	check.Equal(t, timers(t), failFast+"\n"+patient)
	srpinit(t, 0, "down"+config)
	wantNothingLeft(t)

	// multipathd now knows the disk, and makes its map unasked.
	sessions(t, "login "+targetGUID)
	check.Equal(t, timers(t), failFast)
}

func TestClashingWWIDs(t *testing.T) {
	addLUN(t, 2, 64, "c10e0000")
	addLUN(t, 3, 128, "c10e0000")
	begin(t)
	format(t, 2, "two")
	format(t, 3, "three")
	startMultipathd(t, "")
	const (
		wwid   = "naa.6001405c10e000000000000000000000"
		target = "targets: [{name: t, address: " + targetGUID + ", luns: [2, 3]}]\n"
	)
	label := func(dir string) string { return on(t, "client", "e2label "+mountedOn(t, dir)) }
	config := configure(t, target+"mounts: [{source: t/3, path: /mnt/a}, {source: LABEL=two, path: /mnt/b}]")
	srpinit(t, 0, "up"+config, "different LUNs have the WWID "+wwid, "LUN 2 (64 MiB", "LUN 3 (128 MiB")
	check.Equal(t, label("/mnt/a")+label("/mnt/b"), "three\ntwo\n")
	check.Equal(t, on(t, "client", "ls /sys/block | grep dm- || true"), "")
	srpinit(t, 1, "doctor"+config, "different LUNs have the WWID")
	srpinit(t, 1, "up"+configure(t, target+"mounts: [{source: WWID="+wwid+", path: /mnt/c}]"),
		"different LUNs have the WWID")

	// multipathd makes this map if it sees LUN 2 first.
	on(t, "client", udevadm+`settle
		for disk in /sys/class/scsi_device/*:3/device/block/*; do multipathd del path ${disk##*/}; done
		multipathd add map 3`+wwid[4:])
	srpinit(t, 1, "up"+configure(t, target+"mounts: [{source: t/2, path: /mnt/c}]"), "may join different disks",
		"multipath -f")
	check.Equal(t, mountedOn(t, "/mnt/c"), "")
}
