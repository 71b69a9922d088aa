//go:build lab

package lab

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const dropAll = "udp dport 4791 drop"

// pair is a session of each driver, so that one long fault tests both.
type pair []devices

func loginBoth(t *testing.T, args string) (both pair) {
	t.Helper()
	for i, driver := range drivers {
		both = append(both, driver.login(t, fmt.Sprint(args, " --initiator-ext ", i)))
	}
	return both
}

// startFio gives each session a LUN of its own.
func (p pair) startFio(mebibytes int, extra string) (finish func()) {
	first := p[0].startFio(0, mebibytes, extra)
	second := p[1].startFio(1, mebibytes, extra)
	return func() {
		first()
		second()
	}
}

func (p pair) wantWaiting(state string) {
	for _, d := range p {
		d.wantBusy()
		check.Equal(d.t, d.status().State, state)
	}
}

func TestDeviceUnderLoss(t *testing.T) {
	both := loginBoth(t, openTarget)
	lost := filter(t, "udp dport 4791 numgen random mod 100 < 5 counter drop")
	both.startFio(16, "")()
	t.Logf("dropped %d packets, with %d and %d reconnects", lost()[1], both[0].status().Reconnects,
		both[1].status().Reconnects)
	check.That(t, lost()[1] > 100, "the test met little loss")
}

func TestDeviceThroughAPartition(t *testing.T) {
	both := loginBoth(t, openTarget)
	finish := both.startFio(32, "--rate=4m")
	filter(t, dropAll)
	time.Sleep(20 * time.Second) // the length of the fault
	both.wantWaiting("paused")
	inClient(t, 1, "status --check --json", "is paused", "no answer")
	heal(t)
	finish()
}

func setPort(t testing.TB, enabled int) {
	on(t, "target", fmt.Sprintf("echo %d >%s/enable", enabled, portGroup))
}

func TestDeviceThroughADisabledPort(t *testing.T) {
	both := loginBoth(t, openTarget)
	finish := both.startFio(32, "--rate=4m")
	t.Cleanup(func() { try(t, "srplab", "on", "target", "echo 1 >"+portGroup+"/enable") })
	setPort(t, 0)
	time.Sleep(20 * time.Second) // the kernel fails I/O after 15
	both.wantWaiting("paused")
	inClient(t, 0, "status --json", `"state": "paused"`, "0x00010001")
	setPort(t, 1)
	finish()
}

func TestIOFailsAtTheLimitAndWorksAgain(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget+" --set recovery.limit=2s")
		filter(t, dropAll)
		read := "dd of=/dev/null count=1 iflag=direct if=" + d.LUNs[0].Device
		on(t, "client", "if "+read+"; then exit 1; fi")
		check.Equal(t, d.status().State, "failing")
		heal(t)
		await(t, "the path", func() bool { return d.status().State == "running" })
		on(t, "client", read)
	})
}

func TestForcedLogoutEndsWaitingIO(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget+" --set recovery.limit=never")
		d.startFio(0, 64, "--rate=4m")
		filter(t, dropAll)
		await(t, "the pause", func() bool { return d.status().State == "paused" })
		inClient(t, 6, "logout --all", "writes may be waiting")
		inClient(t, 0, "logout --all --force")
		wantText(t, d.awaitFio(), "Input/output error")
	})
}

const daemonPID = "$(cat /run/srpinit/daemon.lock)"

func TestSmokeTakeover(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget)
		finish := d.startFio(0, 24, "")
		// The daemon is stopped first, so that it is sure to die with writes in flight.
		on(t, "client", fmt.Sprintf(`pid=%s; kill -STOP $pid
		until [ $(awk '{print $2}' /sys/block/%s/inflight) -gt 0 ]; do test ! -e %s.end; sleep 0.05; done; kill -KILL $pid`,
			daemonPID, filepath.Base(d.LUNs[0].Device), d.fioFiles()))
		finish()
		check.DeepEqual(t, d.status().LUNs, d.LUNs)
	})
}

func TestTakeoverWithoutSupervisorOrTarget(t *testing.T) {
	both := loginBoth(t, openTarget)
	finish := both.startFio(32, "--rate=4m")
	filter(t, dropAll)
	on(t, "client", fmt.Sprintf(
		`pid=%s; kill -KILL $(awk '/^PPid/ {print $2}' /proc/$pid/status) $pid; while [ -e /proc/$pid/fd/0 ]; `+
			`do sleep 0.1; done`, daemonPID))
	both.wantWaiting("stopped")
	inClient(t, 1, "status --check", "is stopped", both[0].LUNs[1].Device, both[1].LUNs[1].Device)
	inClient(t, 5, "rescan", "its path is down")
	heal(t)
	finish()
}

// With no tag free, the kernel has no command of the dead daemon's to cancel, and only a timer tells it.
func TestTakeoverOfAFullUblkQueue(t *testing.T) {
	d := driver("ublk").login(t, openTarget+" --set queue_depth=2")
	finish := d.startFio(0, 16, "--rate=4m")
	filter(t, dropAll)
	// Under a rate, fio may be waiting for a single request.
	on(t, "client", fmt.Sprintf(`for _ in 1 2; do dd if=/dev/%s iflag=direct count=1 &>/dev/null & done
		until [ $(awk '{print $1 + $2}' /sys/block/%[1]s/inflight) = 2 ]; do sleep 0.05; done`,
		filepath.Base(d.LUNs[0].Device)))
	await(t, "the pause", func() bool { return d.status().State == "paused" })
	d.wantBusy()
	on(t, "client", "kill -KILL "+daemonPID)
	heal(t)
	finish()
}

func TestDevicesOutliveAStoppedService(t *testing.T) {
	both := loginBoth(t, openTarget)
	finish := both.startFio(32, "--rate=4m")
	on(t, "client", fmt.Sprintf("pid=%s; kill $pid; while [ -e /proc/$pid/fd/0 ]; do sleep 0.1; done", daemonPID))
	both.wantWaiting("stopped")
	inClient(t, 0, "rescan")
	finish()
	for _, d := range both {
		check.DeepEqual(t, d.status().LUNs, d.LUNs)
	}
}

// The kernel reads the partition table before a ublk device is ready, and that read cannot be interrupted.
func TestUblkLoginGivesUpOnAnUnreadableDisk(t *testing.T) {
	const read10 = opcode + "4 @th,416,8 0x28 "
	reads := filter(t, read10+"counter drop")
	inClient(t, 5, "login --frontend ublk --lun 0 --timeout 4s "+openTarget)
	check.That(t, reads()[1] > 0, "the login ended before any read")
	check.Equal(t, on(t, "client", "find /run/srpinit/sessions /dev/ublk[bc]* ! -type d 2>/dev/null || true"), "")
}

// The write is held up for longer than any packet lifetime, so only closing its channel through the
// other port stops it.
func TestSmokeFailoverFencesAHeldWrite(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget+" --set path_policy=failover") // so that the write takes the first path
		// Its first channel has immediate data, which lets the held write land without any answer from us.
		inClient(t, 0, "login "+secondPort, "Already logged in")
		older := random(4096)
		newer := random(4096)
		writeShared(t, "older", older)
		writeShared(t, "newer", newer)

		mend := labtest.HoldUp(t, "192.0.2.2")
		on(t, "client", fmt.Sprintf("for f in older newer; do dd if=%s/$f of=%s bs=4k seek=9 oflag=direct,dsync; done",
			shared, d.LUNs[1].Device))
		check.Equal(t, d.status().Address, secondPort)
		wantStored(t, 1, 9*4096, newer)
		deliver := mend(older)
		deliver()
		inClient(t, 0, "list 192.0.2.2") // it follows the released packets through the target
		on(t, "client", "dd of=/dev/null bs=4k count=1 iflag=direct if="+d.LUNs[1].Device)
		wantStored(t, 1, 9*4096, newer)
	})
}

func TestFailoverUnderLoad(t *testing.T) {
	both := loginBoth(t, openTarget+" "+secondPort)
	finish := both.startFio(24, "--rate=4m")
	filter(t, "ip daddr 192.0.2.2 "+dropAll, "ip saddr 192.0.2.2 "+dropAll)
	finish()
	for _, d := range both {
		check.Equal(t, d.status().Address, secondPort)
	}
}
