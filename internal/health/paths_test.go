package health

import (
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// twoRunningPaths is twoAddresses with a daemon that uses both.
func twoRunningPaths(t *testing.T) *host {
	h := twoAddresses(t)
	h.Sessions[0].PathStates[1].State = backend.Running
	h.Sessions[0].Disks[0].Paths = make([]backend.DiskPath, 2)
	return h
}

func TestDiskOverAllPaths(t *testing.T) {
	on := func(first, second backend.DiskPath) func(*host) {
		return func(h *host) { h.Sessions[0].Disks[0].Paths = []backend.DiskPath{first, second} }
	}
	var sound backend.DiskPath
	standby := backend.DiskPath{Access: backend.AccessStandby}
	changed := backend.DiskPath{Fault: backend.FaultChanged, Problem: "it is another disk"}
	play(t, twoRunningPaths, []scene{
		{"sound", on(sound, sound), "ok: | ok 2/2"},
		{"the first on standby", on(standby, sound), "ok: | ok 2/2"},
		{"both on standby", on(standby, standby), "failed: no_active_path | failed 2/2"},
		{
			"one unavailable", on(sound, backend.DiskPath{Access: backend.AccessUnavailable}),
			"degraded: " + string(CauseUnavailable) + " | degraded 1/2",
		},
		{"one lacks it", on(sound, backend.DiskPath{Fault: backend.FaultGone}), "degraded: lun_absent | degraded 1/2"},
		{"one clashes", on(changed, sound), "degraded: lun_changed | degraded 1/2"},
		{"one clashes and one is down", func(h *host) {
			on(changed, sound)(h)
			h.Sessions[0].PathStates[1].State = backend.Unreachable
		}, "failed: lun_changed path_down | failed 0/2"},
		{"replaced", func(h *host) { h.everyPath(0, fault(backend.FaultChanged)) }, "failed: lun_changed | failed 0/2"},
	})
}

func TestADiskIsSelectedByEitherWWID(t *testing.T) {
	h := twoRunningPaths(t)
	h.Sessions[0].Disks[0].OtherWWID = "eui.0123456789abcdef"
	disk := Diagnose(h.Input).Disks[0]
	for name, want := range map[string]bool{disk.WWID: true, "EUI.0123456789abcdef": true, "eui.1": false, "": false} {
		check.Equal(t, disk.isNamed(name), want)
	}
}
