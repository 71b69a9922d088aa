//go:build lab

package fabric

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	allLUNs  = "targets: [{name: t, address: " + targetGUID + "}]\n"
	mountOne = "mounts: [{source: WWID=" + lun1WWID + ", path: /mnt/a}]\n"
)

// upActions runs an up, and returns its steps' actions and its level of health.
func upActions(t *testing.T, code int, args string) string {
	t.Helper()
	out, got := try(t, "srplab", "on", "client", program+" up --json "+args+" 2>/tmp/stderr")
	var result struct {
		Steps  []struct{ Action string }
		Health struct{ Level string }
	}
	stderr := on(t, "client", "cat /tmp/stderr")
	check.That(t, json.Unmarshal([]byte(out), &result) == nil, "up %s prints no JSON:\n%s%s", args, out, stderr)
	var words []string
	for _, s := range result.Steps {
		words = append(words, s.Action)
	}
	actions := strings.Join(words, " ")
	t.Logf("up %s: %s; %s\n%s", args, actions, result.Health.Level, stderr)
	if got != code {
		t.Errorf("up %s: exit %d, want %d", args, got, code)
	}
	return actions
}

// wantPlanAndUp checks that a dry run and the up after it have the same steps and exit code.
func wantPlanAndUp(t *testing.T, code int, config, want string) {
	t.Helper()
	for _, args := range []string{"--dry-run" + config, config} {
		if got := upActions(t, code, args); got != want {
			t.Errorf("up %s has the steps %q, want %q", args, got, want)
		}
	}
}

func wantPathsPerMap(t *testing.T, want string) {
	t.Helper()
	counts := on(t, "client", "for map in /sys/block/dm-*; do ls $map/slaves | wc -l; done")
	if got := strings.Join(strings.Fields(counts), " "); got != want {
		t.Errorf("the maps have %q paths, want %q", got, want)
	}
}

// twoMaps brings both LUNs up on four paths, each with a map, and leaves LUN 1 mounted.
func twoMaps(t *testing.T) {
	t.Helper()
	begin(t)
	format(t, 0, "zero")
	format(t, 1, "one")
	startMultipathd(t, queueForever)
	out := srpinit(t, 0, "up"+configure(t, "targets: [{name: t, address: "+targetGUID+", paths: 4}]\n"+
		"mounts: [{source: WWID="+lun1WWID+", path: /mnt/a}, {source: t/0, path: /mnt/b}]"))
	t.Log(out)
	check.That(t, !strings.Contains(out, "no answer") && !strings.Contains(out, "degraded"), "up is alarmed")
	wantPathsPerMap(t, "4 4")
}

func TestUpFollowsChangedLUNsAndDenyRules(t *testing.T) {
	twoMaps(t)
	withLUNs := func(luns string) string { return strings.Replace(allLUNs, "}", ", luns: "+luns+"}", 1) }
	wantPlanAndUp(t, 0, configure(t, withLUNs("[1]")+mountOne), "unmount retire keep keep")
	wantPathsPerMap(t, "4")
	wantPlanAndUp(t, 0, configure(t, withLUNs("[0, 1]")+mountOne), "keep attach keep")
	await(t, "the second map", func() bool {
		return on(t, "client", "ls -d /sys/block/dm-*/slaves/* | wc -l") == "8\n"
	})
	wantPlanAndUp(t, 6, configure(t, withLUNs("[0]")+mountOne), "fail keep keep")

	const deny = "deny: [{dgid: " + highGID + "}]\n"
	wantPlanAndUp(t, 6, configure(t, withLUNs("[0, 1]")+mountOne+deny), "fail fail keep keep")
	wantPathsPerMap(t, "4 4")
	config := configure(t, withLUNs("[0, 1]")+deny)
	wantPlanAndUp(t, 0, config, "unmount logout logout keep")
	wantPathsPerMap(t, "2 2")
	srpinit(t, 0, "status --check"+config, "2 of 2 paths")
}

func TestUpLeavesADrainAndRemembersLostPaths(t *testing.T) {
	twoMaps(t)
	config := configure(t, allLUNs+mountOne)
	srpinit(t, 0, "logout --drain "+highGID)
	wantPlanAndUp(t, 0, config, "unmount keep skip skip keep")
	wantPlanAndUp(t, 7, " --require-all"+config, "keep skip skip keep")
	check.Equal(t, hostCount(t), 2)
	srpinit(t, 0, "login "+highGID)
	wantPlanAndUp(t, 0, config, "keep keep")

	enable := disable(t, "0102")
	on(t, "client", `for host in /sys/class/scsi_host/host*; do
		if grep -q 0102$ $host/orig_dgid; then echo 1 >/sys/class/srp_remote_ports/port-${host##*host}:1/delete; fi; done
		while [ $(ls /sys/class/scsi_host | wc -l) != 2 ]; do sleep 0.1; done`)
	t.Log(srpinit(t, 1, "status --check", "2 of 4 paths")) // without the file
	t.Log(srpinit(t, 0, "up --set login.attempts=1"+config, "(degraded)"))
	srpinit(t, 0, "up --forget-lost --set login.attempts=1"+config, "no longer expecting")
	srpinit(t, 0, "status --check", "2 of 2 paths")
	enable()
	wantPlanAndUp(t, 0, config, "login keep")
	wantMap(t, "/mnt/a", 4)
}

func TestTheDaemonLeavesWhatIsRetiredOrDrained(t *testing.T) {
	twoMaps(t)
	log := startDaemon(t, configure(t, allLUNs+mountOne))
	await(t, "the daemon", func() bool { return strings.Contains(log(), "up: /dev/sd") })
	on(t, "client", udevadm+"settle") // udev probes the map that the daemon has unmounted
	srpinit(t, 0, "logout t --lun 0 --config /tmp/config.yaml")
	srpinit(t, 0, "logout --drain "+highGID)
	await(t, "the drain to be logged", func() bool { return strings.Contains(log(), "is drained, and stays so") })
	check.Equal(t, hostCount(t), 2)
	srpinit(t, 0, "login "+highGID)
	await(t, "its end to be logged", func() bool { return strings.Contains(log(), "has ended") })

	// A deleted disk makes the daemon log in to every path again.
	disk := strings.TrimPrefix(sessions(t, "status")[0].LUNs[0].Device, "/dev/")
	on(t, "client", "echo 1 >/sys/block/"+disk+"/device/delete")
	await(t, "the loss to be logged", func() bool { return strings.Contains(log(), "a disk has gone") })
	await(t, "the disk", func() bool { return len(sessions(t, "status")[0].LUNs) > 0 })
	for _, s := range sessions(t, "status") {
		check.That(t, len(s.LUNs) == 1 && s.LUNs[0].LUN == 1, "got %+v", s)
	}
	t.Log(log())
}
