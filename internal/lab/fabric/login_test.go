//go:build lab

package fabric

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// inKernelLogin is a script that waits until a process is in its write to add_target.
const inKernelLogin = `until grep -qs add_target_store /proc/[0-9]*/task/*/stack; do kill -0 $!; done`

// portIsFree is a script that waits until no login holds softib0.
const portIsFree = "flock /run/srpinit/kernel/softib0:1.lock true"

func TestSilentSM(t *testing.T) {
	begin(t)
	sessions(t, "login "+onePath) // loads the modules
	srpinit(t, 0, "logout --all")
	resume := silenceSM(t)
	srpinit(t, 5, "login --timeout 2s "+onePath, "the subnet manager does not answer", "sminfo")

	// Without umad srpinit cannot ask first, so the kernel's own query meets the silence.
	on(t, "client", "mount -t tmpfs hidden /dev/infiniband")
	t.Cleanup(func() { on(t, "client", "umount /dev/infiniband") })
	srpinit(t, 5, "login --set login.attempts=1 "+onePath, "the subnet manager does not answer the kernel's query",
		"sminfo")
	srpinit(t, 5, "login --set kernel.login_timeout=700ms --set login.attempts=2 "+onePath, "subnet manager")
	for _, kill := range []string{"kill -INT -- -$!", "kill -TERM -- -$!", "kill -HUP -- -$!", "kill -KILL -- -$!"} {
		on(t, "client", fmt.Sprintf("%s; set -m; %s login %s >/dev/null 2>&1 & %s; %s; wait $! || true",
			portIsFree, program, onePath, inKernelLogin, kill))
	}
	// As systemd stops a unit.
	on(t, "client", fmt.Sprintf(`%s; mount -t cgroup2 none /sys/fs/cgroup; unit=/sys/fs/cgroup/unit; mkdir $unit
		(echo 0 >$unit/cgroup.procs; exec %s login %s) >/dev/null 2>&1 & %s; echo 1 >$unit/cgroup.kill; wait $! || true
		%[1]s; rmdir $unit; umount /sys/fs/cgroup`, portIsFree, program, onePath, inKernelLogin))
	resume()
	check.Equal(t, len(sessions(t, "login "+onePath)), 1)
}

func TestKilledLoginIsFinished(t *testing.T) {
	begin(t)
	const login = program + " login --read-only --lun 1 " + onePath + " >/dev/null 2>&1 & "
	wantAsAsked := func() {
		t.Helper()
		found := sessions(t, "status")
		check.That(t, len(found) == 1 && found[0].Ours && len(found[0].LUNs) == 1, "got %+v", found)
		check.That(t, found[0].LUNs[0].LUN == 1 && found[0].LUNs[0].ReadOnly, "got %+v", found)
		check.Equal(t, timers(t), patient)
		srpinit(t, 0, "logout --all", "Logged out")
		wantNothingLeft(t)
	}
	// The host appears when the kernel begins its scan, which is before the write ends.
	const scanning = "until [ -e /sys/class/scsi_host/host0 ]; do :; done; "
	on(t, "client", login+scanning+"kill -KILL $!; "+portIsFree)
	wantAsAsked()

	// If the process that writes is killed too, the session is still ours, and the next command finishes it.
	on(t, "client", login+"until helper=$(cat /proc/$!/task/*/children) && [ $helper ]; do :; done 2>/dev/null; "+
		scanning+"kill -KILL $! $helper; "+portIsFree)
	check.That(t, sessions(t, "status")[0].Ours, "the session is taken for another program's")
	sessions(t, "login --read-only --lun 1 "+onePath)
	wantAsAsked()
}

func TestDownAfterAKilledUp(t *testing.T) {
	begin(t)
	for _, file := range []string{"targets: [" + targetGUID + "]", "allow: all"} {
		config := configure(t, file)
		on(t, "client",
			program+" up"+config+" >/dev/null 2>&1 & until [ -e /sys/class/scsi_host/host0 ]; do :; done; kill -KILL $!")
		srpinit(t, 0, "down"+config, "logged out")
		wantNothingLeft(t)
	}
}

// extensions returns the first half of each path's initiator ID, by its local port and the last digits of its GID.
func extensions(found []session) map[string]string {
	ids := make(map[string]string)
	for _, s := range found {
		ids[s.Port+" "+s.Address[28:]] = s.InitiatorID[:16]
	}
	return ids
}

func wantExtensions(t *testing.T, found []session, low, high string) {
	t.Helper()
	check.DeepEqual(t, extensions(found), map[string]string{
		"softib0:1 0002": low, "softib1:1 0002": low, "softib0:1 0102": high, "softib1:1 0102": high,
	})
}

const zero = "0000000000000000"

func TestSmokeFourPaths(t *testing.T) {
	begin(t)
	printed := srpinit(t, 0, "identity "+targetGUID)
	found := sessions(t, "login "+targetGUID)
	wantExtensions(t, found, zero, highGID[16:])
	for _, s := range found {
		wantText(t, printed, "0x"+s.InitiatorID, "0x"+lowGID[16:]+s.InitiatorID[16:])
		check.Equal(t, s.Channels, 1)
	}
	check.Equal(t, timers(t), patient) // there is no map
	again := sessions(t, "login "+targetGUID)
	check.That(t, len(again) == 4 && !slices.ContainsFunc(again, func(s session) bool { return !s.Reused }),
		"got %+v", again)
}

func TestLowestPortArrivesLate(t *testing.T) {
	begin(t)
	enable := disable(t, "0002")
	srpinit(t, 0, "login "+targetGUID, "0x00010001")
	enable()
	wantText(t, srpinit(t, 0, "identity --json "+targetGUID), `"initiator_id": "`+lowGID[16:]+"505400fffe000003")
	wantExtensions(t, sessions(t, "login "+targetGUID), lowGID[16:], zero)
	check.Equal(t, hostCount(t), 4)
}

func TestPathsOfSRPDaemonAreReused(t *testing.T) {
	begin(t)
	on(t, "client", "modprobe ib_srp; for ca in softib0 softib1; do srp_daemon -e -c -n -o -i $ca -p 1; done")
	found := sessions(t, "login "+targetGUID)
	check.That(t, len(found) == 4 && hostCount(t) == 4, "got %+v", found)
}

// atOnce runs a command twice at the same time, and returns the output of both. Both must succeed.
func atOnce(t *testing.T, args string) string {
	t.Helper()
	return on(t, "client", fmt.Sprintf("%s %s & %[1]s %[2]s; wait $!", program, args))
}

func TestCommandsAtOnce(t *testing.T) {
	begin(t)
	for range 3 {
		out := atOnce(t, "login --require-all "+targetGUID)
		check.That(t, strings.Count(out, "Already logged in") == 4 && hostCount(t) == 4, "got\n%s", out)
		atOnce(t, "logout --all")
		wantNothingLeft(t)
	}
}

func TestStatedValues(t *testing.T) {
	begin(t)
	load := func(options string) { on(t, "client", "rmmod ib_srp 2>/dev/null || true; modprobe ib_srp "+options) }
	load("fast_io_fail_tmo=10 dev_loss_tmo=128 ch_count=4")
	t.Cleanup(func() {
		srpinit(t, 0, "logout --all")
		load("")
	})
	srpinit(t, 0, "login "+onePath, "stated ch_count asked=4 granted=1")
	check.Equal(t, timers(t), "5 10 128 61")

	on(t, "client", "echo 20 >$(echo /sys/class/srp_remote_ports/*/fast_io_fail_tmo)")
	srpinit(t, 0, "rescan")
	check.Equal(t, timers(t), "5 20 128 61")
	srpinit(t, 0, "login --set kernel.dev_loss_tmo=15 "+onePath, "stated fast_io_fail_tmo asked=20 granted=off")
	srpinit(t, 0, "logout --all")

	load("")
	out := srpinit(t, 0,
		"login "+onePath+",queue_size=512,max_cmd_per_lun=300,max_sect=20000,max_it_iu_size=300,cmd_sg_entries=255"+
			",sg_tablesize=256,allow_ext_sg=1,tl_retry_count=3,comp_vector=0",
		"stated queue_size asked=512 granted=127", "stated max_cmd_per_lun asked=300 granted=127",
		"stated max_sect asked=20000", "stated cmd_sg_entries asked=255 granted=14")
	check.Equal(t, strings.Count(out, "asked="), 4)
}

func TestLogoutWithAStandbyPort(t *testing.T) {
	begin(t)
	found := sessions(t, "login "+targetGUID)
	for _, s := range found { // so that every path has something to flush
		on(t, "client", "dd if=/dev/urandom of="+s.LUNs[1].Device+" bs=4k count=1 oflag=direct status=none")
	}
	const names = "high=/sys/kernel/config/target/srpt/5054:00ff:fe00:0102/tpgt_1; " +
		"core=/sys/kernel/config/target/core/fileio_0\n"
	on(t, "target", names+`for n in 0 1; do
		group=$core/disk$n/alua/standby; mkdir $group; echo 2 >$group/tg_pt_gp_id; echo 2 >$group/alua_access_state
		echo standby >$high/lun/lun_$n/alua_tg_pt_gp; done`)
	t.Cleanup(func() {
		on(t, "target", names+`for n in 0 1; do
			echo default_tg_pt_gp >$high/lun/lun_$n/alua_tg_pt_gp; rmdir $core/disk$n/alua/standby; done`)
	})
	last := found[len(found)-1]
	check.Equal(t, last.Address, highGID)
	_, code := try(t, "srplab", "on", "client", "sg_sync "+last.LUNs[1].Device)
	check.That(t, code != 0, "the standby port flushes")
	srpinit(t, 0, "logout "+last.Path)
	srpinit(t, 0, "logout --all")
	wantNothingLeft(t)
}
