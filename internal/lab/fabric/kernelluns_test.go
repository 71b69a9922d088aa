//go:build lab

package fabric

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// mapEveryDisk has multipathd make a map of each disk, and hold its I/O back while it has no path.
const mapEveryDisk = "defaults {\n find_multipaths no\n}\n" + queueForever

// spareLUN is a disk that a test maps, changes and unmaps on the target.
type spareLUN int

func (n spareLUN) serial() string { return fmt.Sprintf("5b1ab00%d", n) }

// mapName is that of its multipath map, for the lab's own LUNs too.
func (n spareLUN) mapName() string { return "36001405" + n.serial() + "00000000000000000" }

// create maps the LUN until the test ends.
func (n spareLUN) create(t *testing.T, mebibytes int) {
	t.Helper()
	addLUN(t, int(n), mebibytes, n.serial())
	t.Cleanup(func() { n.remap(t) })
}

func (n spareLUN) eachACL(t *testing.T, script string) {
	t.Helper()
	on(t, "target", fmt.Sprintf("n=%d; for group in %s; do for acl in $group/acls/*; do %s; done; done",
		n, portGroups, script))
}

func (n spareLUN) unmap(t *testing.T) {
	t.Helper()
	n.eachACL(t, "rm $acl/lun_$n/lun; rmdir $acl/lun_$n")
}

func (n spareLUN) remap(t *testing.T) {
	t.Helper()
	n.eachACL(t, "[ -e $acl/lun_$n ] || { mkdir $acl/lun_$n; ln -s $group/lun/lun_$n $acl/lun_$n/lun; }")
}

func (n spareLUN) protect(t *testing.T, flag int) {
	t.Helper()
	n.eachACL(t, fmt.Sprintf("echo %d >$acl/lun_$n/write_protect", flag))
}

func (n spareLUN) resize(t *testing.T, mebibytes int) {
	t.Helper()
	on(t, "target", fmt.Sprintf(`truncate -s '>%[2]dM' /run/guest/lun%[1]d.img
		echo fd_dev_size=$((%[2]d << 20)) >/sys/kernel/config/target/core/fileio_0/disk%[1]d/control`, n, mebibytes))
}

// devices is a script that lists the LUN's paths in the client.
func (n spareLUN) devices() string {
	return fmt.Sprintf("$(ls /sys/class/scsi_device/*:%d/device/block 2>/dev/null | grep ^sd)", n)
}

// shown describes the LUN as the client's kernel has it, such as "4 paths of 64 rw, map of 64 rw", in MiB.
func (n spareLUN) shown(t *testing.T) string {
	t.Helper()
	return strings.TrimSpace(on(t, "client", `set +e; shopt -s nullglob; modes=(rw ro)
		describe() { read size <$1/size; read ro <$1/ro; echo $((size >> 11)) ${modes[ro]}; }
		paths=(/sys/class/scsi_device/*:`+strconv.Itoa(int(n))+`/device/block/*)
		echo -n ${#paths[@]} paths
		[ ${#paths[@]} = 0 ] || echo -n '' of $(for path in ${paths[@]}; do describe $path; done | sort -u)
		for map in /sys/block/dm-*; do
			read name <$map/dm/name; [ $name != `+n.mapName()+` ] || echo -n , map of $(describe $map)
		done`))
}

// awaitShown gives the client a minute from since to show the LUN so.
func (n spareLUN) awaitShown(t *testing.T, since time.Time, want string) {
	t.Helper()
	got := n.shown(t)
	for ; got != want && time.Since(since) < time.Minute; got = n.shown(t) {
		time.Sleep(time.Second) // looking costs the guest as much as the daemon's work
	}
	if got != want {
		t.Errorf("LUN %d has %s, want %s", n, got, want)
	}
}

func (n spareLUN) wantShown(t *testing.T, want string) {
	t.Helper()
	n.awaitShown(t, time.Time{}, want)
}

// mapEveryDiskFromNow starts multipathd. It could make a map again while it is being stopped, which is removed then.
func mapEveryDiskFromNow(t *testing.T) {
	t.Cleanup(func() { on(t, "client", "dmsetup remove_all --noudevsync") })
	startMultipathd(t, mapEveryDisk)
}

// awaitAllMapped waits until udev is idle, and each path is in its map.
func awaitAllMapped(t *testing.T) {
	on(t, "client", `for disk in /sys/block/sd*; do until compgen -G "$disk/holders/*"; do sleep 0.5; done; done
		`+udevadm+"settle")
}

// expect is like srpinit, but logs the output, and lets the test go on after a wrong exit code.
func expect(t *testing.T, want int, args string, parts ...string) string {
	t.Helper()
	out, code := try(t, "srplab", "on", "client", program+" "+args)
	t.Logf("srpinit %s\n%s", args, out)
	if code != want {
		t.Errorf("srpinit %s: exit %d, want %d", args, code, want)
	}
	wantText(t, strings.Join(strings.Fields(out), " "), parts...)
	return out
}

func wantLogged(t *testing.T, log string, times int, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if n := strings.Count(log, part); n != times {
			t.Errorf("%q is logged %d times, want %d", part, n, times)
		}
	}
}

// verifyThroughout has fio write and verify on /mnt/a until finish is called.
func verifyThroughout(t *testing.T) (finish func()) {
	on(t, "client", strings.Replace(job, "--direct=1", "--direct=1 --rate=256k", 1)) // the guest has one slow core
	const stop = "touch /tmp/stop; until [ -s /tmp/job.exit ]; do sleep 0.2; done; "
	t.Cleanup(func() { on(t, "client", stop) })
	return func() {
		check.Equal(t, on(t, "client", stop+"cat /tmp/job.exit; grep -c 'err= 0' /tmp/fio.out"), "0\n1\n")
	}
}

func TestKernelLUNFaults(t *testing.T) {
	const lun spareLUN = 2
	lun.create(t, 64)
	begin(t)
	format(t, 2, "two")
	startMultipathd(t, queueForever)
	config := configure(t, "timeout: 170s\ntargets: [{name: t, address: "+targetGUID+
		", luns: [2]}]\nmounts: [{source: t/2, path: /mnt/a, options: ro}]")
	srpinit(t, 0, "up"+config)
	expect(t, 0, "status --check"+config, "optimized")

	on(t, "target", "mkdir -p /run/guest/{etc,var}/target/pr") // it writes each reservation there
	// To the target, each path is an initiator of its own.
	first := "set -- " + lun.devices() + "; first=/dev/$1; shift\n"
	on(t, "client", first+"sg_persist -no -I -S 0xa $first; sg_persist -no -R -K 0xa -T 5 $first")
	expect(t, 1, "status --check"+config, "reserved by another host", "key 0xa")
	on(t, "client", first+"for path; do sg_persist -no -I -S 0xb /dev/$path; done")
	expect(t, 0, "status --check"+config)
	on(t, "client", first+"sg_persist -no -C -K 0xa $first")

	lun.resize(t, 32)
	expect(t, 1, "status --check"+config, "32 MiB instead of 64 MiB")
	expect(t, 6, "rescan", "LUN 2 stays", "/mnt/a")
	on(t, "client", "for path in "+lun.devices()+"; do echo 1 >/sys/block/$path/device/rescan; done")
	expect(t, 1, "status --check"+config, "32 MiB instead of 64 MiB")
	lun.resize(t, 64)
	expect(t, 0, "rescan")
	expect(t, 0, "status --check"+config)

	lun.unmap(t)
	expect(t, 1, "status --check"+config, "unmapped")
	out := expect(t, 6, "rescan", "LUN 2 stays")
	check.That(t, !strings.Contains(out, "--force"), "rescan advises a flag that it lacks")
	lun.wantShown(t, "4 paths of 64 rw, map of 64 rw")
	on(t, "client", "umount /mnt/a")
	expect(t, 0, "logout "+targetGUID)
	lun.awaitShown(t, time.Now(), "0 paths")
}

func TestRefusedKernelPath(t *testing.T) {
	begin(t)
	sessions(t, "login --lun 1 "+targetGUID)
	log := startDaemon(t, "")
	before := time.Now()
	enable := disable(t, "0102")
	disabled := time.Now()
	await(t, "the refusals in the log", func() bool { return strings.Count(log(), "probably disabled") >= 2 })

	var status struct {
		Health struct {
			Disks []struct {
				Paths []struct {
					Reason    string
					DownSince time.Time `json:"down_since"`
				}
			}
		}
	}
	// Without the daemon's notes, the time comes from the kernel's log.
	offset, err := strconv.ParseInt(strings.TrimSpace(on(t, "client", "rm /run/srpinit/kernel/*.down; date +%s")), 10, 64)
	check.NoError(t, err)
	skew := time.Until(time.Unix(offset, 0))
	check.NoError(t, json.Unmarshal([]byte(srpinit(t, 0, "status --json 2>/dev/null")), &status))
	refused := 0
	for _, p := range status.Health.Disks[0].Paths {
		if since := p.DownSince.Add(-skew); strings.Contains(p.Reason, "refuses each reconnect") {
			refused++
			const slack = 3 * time.Second
			check.That(t, since.After(before.Add(-slack)) && since.Before(disabled.Add(slack)),
				"it is down since %v, but was disabled at %v", since, disabled)
		}
	}
	check.Equal(t, refused, 2)
	enable()
	await(t, "the returns in the log", func() bool { return strings.Count(log(), "the path is back") == 2 })
	wantLogged(t, log(), 2, "the path is down")
	t.Log(log())
}

func TestDaemonFollowsKernelLUNs(t *testing.T) {
	const grown, protected, unmapped, added, unwanted spareLUN = 2, 3, 4, 5, 6
	grown.create(t, 64)
	protected.create(t, 16)
	unmapped.create(t, 16)
	added.create(t, 16)
	unwanted.create(t, 16)
	added.unmap(t)
	unwanted.unmap(t)
	begin(t)
	format(t, 2, "two")
	mapEveryDiskFromNow(t)
	// The file does not name the LUNs, so only the daemon's own look finds the changes.
	sessions(t, "login --timeout 170s --lun 2,3,4 "+targetGUID)
	srpinit(t, 3, "login --lun 5 "+targetGUID, "no disk at LUN 5")
	protected.awaitShown(t, time.Now(), "4 paths of 16 rw, map of 16 rw")
	on(t, "client", "mkdir -p /mnt/a; mount /dev/mapper/"+grown.mapName()+" /mnt/a")
	finish := verifyThroughout(t)
	log := startDaemon(t, "")

	grown.resize(t, 96)
	protected.protect(t, 1)
	unmapped.unmap(t)
	added.remap(t)
	unwanted.remap(t)
	changed := time.Now()
	grown.awaitShown(t, changed, "4 paths of 96 rw, map of 96 rw")
	protected.awaitShown(t, changed, "4 paths of 16 ro, map of 16 ro")
	added.awaitShown(t, changed, "4 paths of 16 rw, map of 16 rw")
	unmapped.awaitShown(t, changed, "0 paths")
	unwanted.wantShown(t, "0 paths")
	t.Logf("the daemon took %v", time.Since(changed).Round(time.Second))

	protected.protect(t, 0)
	protected.awaitShown(t, time.Now(), "4 paths of 16 rw, map of 16 rw")
	on(t, "client", "dd if=/dev/zero of=/dev/mapper/"+protected.mapName()+" bs=4k count=1 oflag=direct")
	finish()
	await(t, "the last line", func() bool { return strings.Contains(log(), "writable again") })
	t.Log(log())
	wantLogged(t, log(), 0, "stays", "has not followed")
	wantLogged(t, log(), 1, "a disk has grown", "resized a multipath map", "now write-protected", "writable again",
		"added a disk", "removed a disk")
}

func TestRescanOfReusedSessions(t *testing.T) {
	const grown, added, unwanted spareLUN = 2, 3, 4
	grown.create(t, 64)
	begin(t)
	mapEveryDiskFromNow(t)
	on(t, "client", `modprobe ib_srp; for ca in softib0 softib1; do srp_daemon -e -o -n -i $ca -p 1 >/dev/null; done`)
	grown.awaitShown(t, time.Now(), "4 paths of 64 rw, map of 64 rw")
	awaitAllMapped(t)
	grown.resize(t, 96)
	expect(t, 0, "rescan")
	grown.wantShown(t, "4 paths of 64 rw, map of 64 rw") // nobody has named those sessions

	added.create(t, 16)
	unwanted.create(t, 16)
	config := configure(t, "timeout: 170s\ntargets: [{name: t, address: "+targetGUID+", luns: [2, 3]}]")
	expect(t, 0, "up"+config)
	check.Equal(t, hostCount(t), 4)
	awaitAllMapped(t)
	grown.protect(t, 1)
	expect(t, 0, "rescan", "96 MiB")
	grown.wantShown(t, "4 paths of 96 ro, map of 96 ro")
	added.awaitShown(t, time.Now(), "4 paths of 16 rw, map of 16 rw")
	unwanted.wantShown(t, "0 paths")
	grown.protect(t, 0)
	expect(t, 0, "rescan")
	grown.wantShown(t, "4 paths of 96 rw, map of 96 rw")
}

// The login removes LUN 0 from each path, while udev is behind and multipathd makes a map of every disk.
func TestUpMountsOneOfSomeLUNs(t *testing.T) {
	spareLUN(2).create(t, 16)
	spareLUN(3).create(t, 16)
	begin(t)
	format(t, 1, "one")
	mapEveryDiskFromNow(t)
	defer func() {
		if t.Failed() {
			t.Log(on(t, "client", "set +e; dmsetup table; ls /sys/block/dm-*/slaves; cat /run/multipathd.log"))
		}
	}()
	config := configure(t, "timeout: 170s\ntargets: [{name: t, address: "+targetGUID+
		", luns: [1, 2, 3]}]\nmounts: [{source: t/1, path: /mnt/a}]")
	expect(t, 0, "up"+config)
	spareLUN(1).awaitShown(t, time.Now(), "4 paths of 256 rw, map of 256 rw")
	name := on(t, "client", "cat /sys/dev/block/$(mountpoint -d /mnt/a)/dm/name")
	check.Equal(t, strings.TrimSpace(name), spareLUN(1).mapName())
}

func TestRetireKernelLUN(t *testing.T) {
	const early, late spareLUN = 2, 3
	const attached = "4 paths of 16 rw, map of 16 rw"
	early.create(t, 16)
	late.create(t, 16)
	begin(t)
	format(t, 1, "one")
	mapEveryDiskFromNow(t)
	withLUNs := func(luns string) string {
		return configure(t, "timeout: 170s\ntargets: [{name: t, address: "+targetGUID+", luns: ["+luns+
			"]}]\nmounts: [{source: t/1, path: /mnt/a}]")
	}
	config := withLUNs("1, 2, 3")
	sessions(t, "login --timeout 170s --lun 1,2,3 "+targetGUID)
	awaitAllMapped(t)
	srpinit(t, 0, "up"+config)
	early.wantShown(t, attached)
	finish := verifyThroughout(t)

	expect(t, 6, "logout t --lun 1"+config, "/mnt/a")
	expect(t, 0, "logout t --lun 2"+config)
	early.wantShown(t, "0 paths")
	late.unmap(t)
	expect(t, 0, "logout t --lun 3"+config)
	late.wantShown(t, "0 paths")
	late.remap(t)
	expect(t, 0, "rescan")
	expect(t, 1, "status --check"+config, "4 of 4 paths ok", "LUN 2 of target t is retired, but the config file names it",
		"LUN 3 of target t is retired")

	// The daemon logs in again on a path that the kernel has given up.
	on(t, "client", "set -- /sys/class/srp_remote_ports/port-*; echo 1 >$1/delete")
	await(t, "the loss of a path", func() bool { return hostCount(t) == 3 })
	on(t, "client", program+" daemon"+config+` >/tmp/daemon.log 2>&1 & daemon=$!
		until [ $(ls /sys/class/scsi_host | wc -l) = 4 ] && ! compgen -G '/run/srpinit/kernel/*.pending'; do
			((SECONDS < 60)); sleep 0.5
		done
		kill $daemon; wait $daemon; cat /tmp/daemon.log`)
	check.Equal(t, hostCount(t), 4)
	early.awaitShown(t, time.Now(), "0 paths")
	late.wantShown(t, "0 paths")

	expect(t, 0, "login --lun 2 "+targetGUID)
	early.awaitShown(t, time.Now(), attached)
	expect(t, 0, "up"+withLUNs("1"))
	early.wantShown(t, "0 paths")
	finish()
	expect(t, 0, "down"+config)
	wantNothingLeft(t)
}
