//go:build lab

package fabric

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// commandCount returns a script that prints how many commands the disks of a session have been sent.
func commandCount(s session) string {
	return "cat /sys/class/scsi_host/" + s.Path + "/device/target*/*/iorequest_cnt"
}

func TestPulledCableShows(t *testing.T) {
	begin(t)
	all := sessions(t, "login "+targetGUID)
	srpinit(t, 0, "status --check")
	for _, tc := range []struct {
		cable, reason string
		lost          func(session) bool
	}{
		{clientHigh, "the local port softib1:1 is not active", func(s session) bool { return s.Port == "softib1:1" }},
		{targetHigh, "target's port", func(s session) bool { return s.Address == highGID }},
		{targetLow, "neither the subnet manager nor", func(s session) bool { return s.Address == lowGID }},
	} {
		var counts string
		for _, s := range all {
			if tc.lost(s) {
				counts += commandCount(s) + "\n"
			}
		}
		commands := on(t, "client", counts)
		plug := pull(t, tc.cable)
		if tc.cable == clientHigh {
			on(t, "client", "while grep -q ACTIVE /sys/class/infiniband/softib1/ports/1/state; do sleep 0.1; done")
		}
		found := sessions(t, "status") // the first look must show it
		for _, s := range found {
			check.That(t, (s.State == "unreachable") == tc.lost(s), "without cable %s: %+v", tc.cable, s)
			check.That(t, !tc.lost(s) || strings.Contains(s.Reason, tc.reason), "without cable %s: %+v", tc.cable, s)
		}
		srpinit(t, 1, "status --check", "is unreachable")
		out, code := try(t, "srplab", "on", "client", program+" doctor")
		check.That(t, code != 0 && strings.Contains(out, "but unreachable"), "doctor: exit %d\n%s", code, out)
		check.Equal(t, on(t, "client", counts), commands) // one that timed out could take a disk offline
		plug()
		await(t, "every path", func() bool {
			return !slices.ContainsFunc(sessions(t, "status"), func(s session) bool { return s.State != "running" })
		})
	}

	silenceSM(t) // which does not harm a session
	srpinit(t, 0, "status --check")
}

func TestOfflineDiskShows(t *testing.T) {
	begin(t)
	sessions(t, "login "+onePath)
	on(t, "client", "echo offline >/sys/block/sda/device/state")
	srpinit(t, 1, "status --check", "has taken it offline")
	srpinit(t, 0, "rescan")
	srpinit(t, 0, "status --check")
}

func TestDaemonRestoresADeletedDisk(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	log := startDaemon(t, "--via softib0"+
		configure(t, "targets: [{name: t, address: '"+lowLine+"'}]\nmounts: [{source: t/1, path: /mnt/a}]"))
	await(t, "the mount", func() bool { return mountedOn(t, "/mnt/a") != "" })
	for lun := range 2 {
		disk := sessions(t, "status")[0].LUNs[lun].Device
		on(t, "client", "echo 1 >/sys/block/"+strings.TrimPrefix(disk, "/dev/")+"/device/delete")
		// The daemon's regular look at the LUNs may come first.
		noticed := regexp.MustCompile(fmt.Sprintf(`(a disk has gone|added a disk).* lun=%d `, lun))
		await(t, "the loss to be logged", func() bool { return noticed.MatchString(log()) })
		await(t, "the disk", func() bool { return len(sessions(t, "status")[0].LUNs) == 2 && timers(t) == patient })
	}
	await(t, "the mount again", func() bool { return mountedOn(t, "/mnt/a") == sessions(t, "status")[0].LUNs[1].Device })
	on(t, "client", "echo a >/mnt/a/file; sync /mnt/a/file")
}
