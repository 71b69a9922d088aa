//go:build lab

package fabric

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// attachedPaths returns each path's ports, initiator ID and LUNs, in a stable order.
func attachedPaths(t *testing.T) (paths []string) {
	t.Helper()
	for _, s := range sessions(t, "status") {
		line := fmt.Sprint(s.Port, " ", s.Address, " ", s.InitiatorID)
		for _, d := range s.LUNs {
			line += fmt.Sprint(" ", d.LUN, " ", d.ReadOnly)
		}
		paths = append(paths, line)
	}
	slices.Sort(paths)
	return paths
}

// drainSays runs srpinit, checks its exit code and output, and logs that.
func drainSays(t *testing.T, want int, args string, parts ...string) {
	t.Helper()
	t.Logf("srpinit %s\n%s", args, srpinit(t, want, args, parts...))
}

// startVerifying runs fio on /mnt/a. finish stops it, and fails if it or the kernel has seen an I/O error.
func startVerifying(t *testing.T) (finish func()) {
	on(t, "client", "dmesg -C\n"+job)
	const stop = "touch /tmp/stop; timeout 60 sh -c 'until [ -s /tmp/job.exit ]; do sleep 0.2; done'"
	t.Cleanup(func() { on(t, "client", stop+" || true") })
	return func() {
		t.Helper()
		awaitPass(t)
		check.Equal(t, on(t, "client", stop+"; cat /tmp/job.exit"), "0\n")
		check.Equal(t, on(t, "client", "dmesg | grep -E 'I/O error|Failing path|EXT4-fs error' || true"), "")
		t.Logf("fio has made %s passes", strings.TrimSpace(on(t, "client", "wc -l </tmp/passes")))
	}
}

const oneLUNMounted = "targets: [{name: t, address: " + targetGUID + ", luns: [1]}]\n" +
	"mounts: [{source: t/1, path: /mnt/a}]\n"

func TestDrainEachPortUnderLoad(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, queueForever)
	config := configure(t, likeHardware+oneLUNMounted)
	srpinit(t, 0, "up"+config, "mounted")
	startDaemon(t, config)
	before, allTimers := attachedPaths(t), timers(t)
	finish := startVerifying(t)

	for _, port := range []string{lowGID, highGID} {
		drainSays(t, 0, "logout --drain "+port, port+" is drained")
		wantMap(t, "/mnt/a", 2)
		if port == lowGID {
			drainSays(t, 6, "logout --drain "+highGID, "has no other active path", "is mounted on /mnt/a")
			drainSays(t, 0, "up"+config, "drained")
			drainSays(t, 1, "status --check"+config, "drained")
			wantMap(t, "/mnt/a", 2)
		}
		drainSays(t, 0, "login "+port, "no longer drained")
		wantMap(t, "/mnt/a", 4)
	}
	check.DeepEqual(t, attachedPaths(t), before)

	// Each of these would leave a path, and the two together none.
	srpinit(t, 0, "logout --drain softib0", "softib0:1 is drained")
	codes := on(t, "client", "for port in "+lowGID+" "+highGID+"; do (set +e; "+program+
		" logout --drain $port >/dev/null 2>&1; echo $? $port) & done | sort")
	fields := strings.Fields(codes)
	check.That(t, len(fields) == 4 && fields[0] == "0" && fields[2] == "6", "the drains exit with\n%s", codes)
	wantMap(t, "/mnt/a", 1)
	check.Equal(t, timers(t), patient)
	drainSays(t, 0, "login softib0:1 "+fields[1], "no longer drained")
	wantMap(t, "/mnt/a", 4)
	check.DeepEqual(t, attachedPaths(t), before)
	check.Equal(t, timers(t), allTimers)
	finish()
}

func TestDrainBesideAPathThatDoesNotWork(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, "defaults {\n polling_interval 600\n}\n"+queueForever) // so that only srpinit looks
	srpinit(t, 0, "up"+configure(t, likeHardware+oneLUNMounted), "mounted")

	const names = "lun=/sys/kernel/config/target/srpt/5054:00ff:fe00:0102/tpgt_1/lun/lun_1; " +
		"group=/sys/kernel/config/target/core/fileio_0/disk1/alua/standby\n"
	activate := func() {
		on(t, "target", names+"[ ! -d $group ] || { echo default_tg_pt_gp >$lun/alua_tg_pt_gp; rmdir $group; }")
	}
	t.Cleanup(activate)
	on(t, "target", names+`mkdir $group; echo 2 >$group/tg_pt_gp_id; echo 2 >$group/alua_access_state
		echo standby >$lun/alua_tg_pt_gp`)
	drainSays(t, 6, "logout --drain "+lowGID, "has no other active path", "standby")
	activate()

	plug := pull(t, targetHigh)
	drainSays(t, 6, "logout --drain "+lowGID, "has no other active path", highGID)
	wantMap(t, "/mnt/a", 4)
	drainSays(t, 0, "logout --drain "+highGID, "is drained")
	wantMap(t, "/mnt/a", 2)
	on(t, "client", "echo kept >/mnt/a/file; sync /mnt/a/file")
	plug()
	drainSays(t, 0, "login "+highGID, "no longer drained")
	wantMap(t, "/mnt/a", 4)
}

func TestDrainWithoutMultipathd(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	found := sessions(t, "login "+targetGUID+" --lun 1 --set kernel.queue_size=32")
	before := attachedPaths(t)
	first := found[0]
	on(t, "client", "mkdir -p /mnt/a; mount "+first.LUNs[0].Device+" /mnt/a")
	drainSays(t, 6, "logout --drain "+first.Address, "not through a multipath map: it is mounted on /mnt/a")
	on(t, "client", "umount /mnt/a")

	table := "0 $(blockdev --getsz " + first.LUNs[0].Device + ") multipath 0 0 1 1 round-robin 0 4 1"
	for _, s := range found {
		table += " " + s.LUNs[0].Device + " 1"
	}
	on(t, "client", `modprobe -a dm-multipath dm-round-robin
		dmsetup create lab --noudevsync --uuid mpath-lab --table "`+table+`"; mount /dev/dm-0 /mnt/a`)
	t.Cleanup(func() { on(t, "client", "umount /mnt/a; dmsetup remove --noudevsync lab") })
	drainSays(t, 6, "logout "+first.Path, "it is a path of the multipath map lab; /dev/mapper/lab is mounted on /mnt/a")
	wantText(t, on(t, "client", "exec 3<"+first.LUNs[0].Device+"; "+program+" logout --drain "+lowGID+
		" 2>&1 || echo exit $?"), "it is open in process", "exit 6")

	finish := startVerifying(t)
	drainSays(t, 0, "logout --drain "+lowGID, "is drained")
	wantMap(t, "/mnt/a", 2)
	drainSays(t, 0, "login "+lowGID, "no longer drained", "multipathd is not running")
	finish()
	check.DeepEqual(t, attachedPaths(t), before)
	check.Equal(t, on(t, "client", "sort -u /sys/class/scsi_host/*/can_queue"), "32\n")
}
