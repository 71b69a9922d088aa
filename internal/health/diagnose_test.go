package health

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// scene is a change to a sound host, and the outline of the report that follows.
type scene struct {
	name   string
	change func(*host)
	want   string
}

func play(t *testing.T, sound func(*testing.T) *host, scenes []scene) {
	t.Helper()
	for _, s := range scenes {
		t.Run(s.name, func(t *testing.T) {
			h := sound(t)
			s.change(h)
			r := h.diagnose()
			check.Equal(t, outline(r), s.want)
			for _, f := range r.Findings {
				check.That(t, f.Text != "" && slices.Contains(Causes, f.Cause), "got %+v", f)
			}
			slices.Reverse(h.Sessions)
			check.Equal(t, outline(h.diagnose()), s.want)
		})
	}
}

func TestTargets(t *testing.T) {
	play(t, fourPaths, []scene{
		{"sound", func(*host) {}, "ok: | ok 4/4 | ok 4/4"},
		{"nothing at all", func(h *host) { h.Sessions = nil; h.forgetConfig() }, "ok:"},
		{"never attached", func(h *host) { h.Sessions, h.table = nil, nil }, "failed: not_attached not_mounted"},
		{"all paths lost", (*host).loseAll, "failed: not_attached mount_no_path"},
		{"no adapter", func(h *host) { h.loseAll(); h.remove("sys/class/infiniband") }, "failed: no_adapter mount_no_path"},
		{"optional", func(h *host) {
			h.loseAll()
			h.Targets[0].Optional, h.Mounts[0].Optional = true, true
		}, "degraded: not_attached mount_no_path"},
		{"a required mount on an optional target", func(h *host) {
			h.loseAll()
			h.Targets[0].Optional = true
		}, "failed: mount_no_path not_attached"},
		{"unreadable", func(h *host) {
			h.Sessions, h.Unreadable = nil, errors.New("no answer")
		}, "failed: unreadable unreadable unreadable"},
		{"enough paths", func(h *host) { h.Targets[0].MinPaths = 4 }, "ok: | ok 4/4 | ok 4/4"},
		{"too few paths", func(h *host) {
			h.Targets[0].MinPaths = 6
		}, "degraded: too_few_paths | degraded 4/6 | degraded 4/6"},
		{"too few paths to one disk", func(h *host) {
			h.Targets[0].MinPaths, h.failed = 4, []string{"/dev/sda"}
		}, "degraded: too_few_paths map_path_failed | degraded 3/4 | ok 4/4"},
		{"a named LUN is missing", func(h *host) {
			h.Targets[0].LUNs = []uint64{0, 1, 7}
		}, "failed: no_disk | ok 4/4 | ok 4/4"},
		{"a named LUN has never been there", func(h *host) {
			h.Targets[0].LUNs, h.Targets[0].Unseen = []uint64{0, 1, 7}, []uint64{7}
		}, "degraded: no_disk | ok 4/4 | ok 4/4"},
		{"a named LUN is retired", func(h *host) {
			h.Targets[0].LUNs, h.Sessions[0].Retired = []uint64{0, 1, 7}, []uint64{7}
		}, "degraded: lun_retired | ok 4/4 | ok 4/4"},
		{"a service without disks", func(h *host) {
			h.attach(backend.Attachment{Frontend: backend.Kernel, Name: "host1", IDExt: 9, State: backend.Running})
		}, "degraded: no_disk | ok 4/4 | ok 4/4"},
	})
}

func TestPaths(t *testing.T) {
	play(t, fourPaths, []scene{
		{"lost", func(h *host) { h.lose(2) }, "degraded: path_lost | degraded 3/4 | degraded 3/4"},
		{"an address that never answered", func(h *host) {
			h.Targets[0].Missing = []MissingPath{{TargetPort: "other"}}
		}, "degraded: path_lost | degraded 4/5 | degraded 4/5"},
		{"down, without a config file", func(h *host) {
			h.forgetConfig()
			h.Sessions[1].State = "blocked"
		}, "degraded: path_down | degraded 3/4 | degraded 3/4"},
		{"refused", func(h *host) {
			h.Sessions[1].State, h.Sessions[1].Reason = "fail-fast", backend.RefusedReconnects+": its port is disabled"
		}, "degraded: refused | degraded 3/4 | degraded 3/4"},
		{"all down", func(h *host) {
			for i := range h.Sessions {
				h.Sessions[i].State = "fail-fast"
			}
		}, "failed: no_path mount_no_path path_down path_down path_down path_down | failed 0/4 | failed 0/4"},
		{"drained", (*host).drainHigh, "degraded: drained drained | degraded 2/4 | degraded 2/4"},
		{"drained, without a config file", func(h *host) {
			h.drainHigh()
			h.forgetConfig()
		}, "degraded: drained drained | degraded 2/4 | degraded 2/4"},
		{"only a drain is left", func(h *host) { h.drainHigh(); h.loseAll(); h.forgetConfig() }, "ok:"},
		{"one lacks a LUN", func(h *host) {
			h.Sessions[3].Disks = h.Sessions[3].Disks[:1]
		}, "degraded: lun_absent | ok 4/4 | degraded 3/4"},
		{"one has retired a LUN", func(h *host) {
			h.Sessions[3].Disks, h.Sessions[3].Retired = h.Sessions[3].Disks[:1], []uint64{1}
		}, "degraded: lun_retired | ok 4/4 | degraded 3/4"},
		{"failed in the map", func(h *host) {
			h.failed = []string{"/dev/sde"}
		}, "degraded: map_path_failed | ok 4/4 | degraded 3/4"},
		{"all failed in the map", func(h *host) {
			h.failed = []string{"/dev/sda", "/dev/sdb", "/dev/sdc", "/dev/sdd"}
		}, "failed: map_path_failed | failed 0/4 | ok 4/4"},
		{"not in the map", func(h *host) {
			h.remove("sys/class/block/sdb/holders")
		}, "degraded: map_lacks_path | degraded 3/4 | ok 4/4"},
		{"standby, and failed in the map for that", func(h *host) {
			h.Sessions[0].Disks[0].Access, h.failed = backend.AccessStandby, []string{"/dev/sda"}
		}, "ok: | ok 4/4 | ok 4/4"},
		{"only standby", func(h *host) {
			h.everyPath(0, access(backend.AccessStandby))
		}, "failed: no_active_path | failed 4/4 | ok 4/4"},
		{"the active one is down", func(h *host) {
			h.everyPath(0, access(backend.AccessStandby))
			h.Sessions[0].Disks[0].Access, h.Sessions[0].State = backend.AccessOptimized, "blocked"
		}, "failed: no_active_path path_down | failed 3/4 | degraded 3/4"},
		{"unavailable", func(h *host) {
			h.Sessions[0].Disks[0].Access = backend.AccessUnavailable
		}, "degraded: alua_unavailable | degraded 3/4 | ok 4/4"},
	})
}

func TestFaults(t *testing.T) {
	everywhere := func(f backend.Fault) func(*host) { return func(h *host) { h.everyPath(0, fault(f)) } }
	once := func(f backend.Fault) func(*host) { return func(h *host) { fault(f)(&h.Sessions[0].Disks[0]) } }
	play(t, fourPaths, []scene{
		{"gone", everywhere(backend.FaultGone), "failed: lun_gone | failed 0/4 | ok 4/4"},
		{"gone on one path", once(backend.FaultGone), "degraded: lun_gone | degraded 3/4 | ok 4/4"},
		{"shrunk", once(backend.FaultShrunk), "failed: lun_shrunk | failed 3/4 | ok 4/4"},
		{"changed", once(backend.FaultChanged), "failed: lun_changed | failed 3/4 | ok 4/4"},
		{"refusing", everywhere(backend.FaultRefusing), "failed: lun_refusing | failed 0/4 | ok 4/4"},
		{"a lost write", everywhere(backend.FaultWriteLost), "failed: write_lost | failed 0/4 | ok 4/4"},
		{"reserved", everywhere(backend.FaultReserved), "failed: lun_reserved | failed 0/4 | ok 4/4"},
		{"offline", everywhere(backend.FaultOffline), "failed: disk_offline | failed 0/4 | ok 4/4"},
		{"offline on one path", once(backend.FaultOffline), "degraded: disk_offline | degraded 3/4 | ok 4/4"},
		{"of a later daemon", everywhere("novel"), "failed: disk_failing | failed 0/4 | ok 4/4"},
		{"beneath a mount", func(h *host) {
			h.everyPath(1, fault(backend.FaultGone))
		}, "failed: lun_gone mount_no_path | ok 4/4 | failed 0/4"},
		{"of an optional target", func(h *host) {
			h.everyPath(0, fault(backend.FaultGone))
			h.Targets[0].Optional = true
		}, "degraded: lun_gone | degraded 0/4 | ok 4/4"},
	})
}

func TestOurSessions(t *testing.T) {
	spare := func(state string) func(*host) { return func(h *host) { h.Sessions[0].PathStates[1].State = state } }
	play(t, twoAddresses, []scene{
		{"sound", func(*host) {}, "ok: | ok 2/2"},
		{"a daemon of the first release", func(h *host) { h.Sessions[0].PathStates = nil }, "ok: | ok 2/2"},
		{"its problem", func(h *host) {
			h.Sessions[0].PathStates, h.Sessions[0].Disks[0].Problem = nil, "changed"
		}, "failed: disk_failing | failed 0/2"},
		{"a spare refuses", spare(backend.Refused), "degraded: refused | degraded 1/2"},
		{"a spare is silent", spare(backend.Unreachable), "degraded: path_down | degraded 1/2"},
		{"a spare is drained", spare(backend.Drained), "degraded: drained | degraded 1/2"},
		{"paused", func(h *host) { h.Sessions[0].State = "paused" }, "failed: no_path path_down path_down | failed 0/2"},
		{"large packets vanish", func(h *host) { h.Sessions[0].Trouble = "reads hang" }, "failed: stalled | failed 1/2"},
		{"stopped", func(h *host) { h.Sessions[0].State = backend.Stopped }, "failed: daemon_stopped | failed 0/2"},
		{"no export", func(h *host) { h.everyPath(0, fault(backend.FaultExport)) }, "failed: export_gone | failed 0/2"},
		{"unfenced", func(h *host) { h.everyPath(0, fault(backend.FaultUnfenced)) }, "failed: disk_unfenced | failed 0/2"},
		{"no disk", func(h *host) { h.Sessions[0].Disks = nil }, "failed: no_disk"},
		{"all retired", func(h *host) { h.Sessions[0].Disks, h.Sessions[0].Retired = nil, []uint64{0} }, "ok:"},
		{"a second initiator", func(h *host) {
			other := h.Sessions[0]
			other.Name, other.Initiator, other.Disks = "srp1", "other", []backend.Disk{newDisk(0, "/dev/ublkb1")}
			h.attach(other)
		}, "ok: | ok 2/2 | ok 2/2"},
	})
}

func TestGrouping(t *testing.T) {
	withoutMaps := func(t *testing.T) *host {
		h := fourPaths(t)
		h.removeMaps()
		h.Mounts = nil
		return h
	}
	twoControllers := func(h *host) {
		for _, i := range []int{1, 3} {
			h.Sessions[i].IOCGUID = 3
			h.Targets[0].Sessions[i] = h.Sessions[i].Key()
		}
	}
	play(t, withoutMaps, []scene{
		{"a clone at another LUN", func(h *host) {
			h.everyPath(1, func(d *backend.Disk) { d.WWID = "naa.6000" })
		}, "ok: | ok 4/4 | ok 4/4"},
		{"no WWIDs", func(h *host) {
			h.everyPath(0, func(d *backend.Disk) { d.WWID = "" })
			h.everyPath(1, func(d *backend.Disk) { d.WWID = "" })
		}, "ok: | ok 4/4 | ok 4/4"},
		{"two controllers of one target", twoControllers, "ok: | ok 4/4 | ok 4/4"},
		{"two controllers that nothing joins", func(h *host) {
			twoControllers(h)
			h.forgetConfig()
		}, "ok: | ok 2/2 | ok 2/2 | ok 2/2 | ok 2/2"},
		{"two controllers with different sizes", func(h *host) {
			twoControllers(h)
			h.Sessions[1].Disks[0].Size, h.Sessions[3].Disks[0].Size = 512, 512
		}, "ok: | ok 2/2 | ok 2/2 | ok 4/4"},
		{"one path has seen it grow", func(h *host) { h.Sessions[1].Disks[0].Size *= 2 }, "ok: | ok 4/4 | ok 4/4"},
		{"unmapped, without size or WWID", func(h *host) {
			d := &h.Sessions[0].Disks[0]
			fault(backend.FaultGone)(d)
			d.Size, d.WWID = 0, ""
		}, "degraded: lun_gone | degraded 3/4 | ok 4/4"},
		{"shrunk on the other controller", func(h *host) {
			twoControllers(h)
			for _, i := range []int{1, 3} {
				fault(backend.FaultShrunk)(&h.Sessions[i].Disks[0])
				h.Sessions[i].Disks[0].Size = 512
			}
		}, "failed: lun_shrunk | failed 2/4 | ok 4/4"},
		{"another disk on one path", func(h *host) {
			h.Sessions[0].Disks[0].WWID = "naa.7"
		}, "degraded: lun_absent lun_absent lun_absent lun_absent | degraded 3/4 | degraded 1/4 | ok 4/4"},
	})
	play(t, fourPaths, []scene{{"two controllers in one map", func(h *host) {
		twoControllers(h)
		h.forgetConfig()
	}, "ok: | ok 4/4 | ok 4/4"}})
}

func TestMounts(t *testing.T) {
	remount := func(options, own string) func(*host) {
		return func(h *host) { h.table = nil; h.mount("dm-1", options, own) }
	}
	logged := func(lines ...string) func(*host) {
		return func(h *host) { h.KernelLog = func() []string { return lines } }
	}
	const (
		sound   = "ok: | ok 4/4 | ok 4/4"
		dead    = "failed: mount_dead | ok 4/4 | failed 4/4"
		abort   = "Aborting journal on device dm-1-8."
		mounted = "EXT4-fs (dm-1): mounted filesystem 1 r/w with ordered data mode."
	)
	play(t, fourPaths, []scene{
		{"missing", func(h *host) { h.table = nil }, "failed: not_mounted | ok 4/4 | ok 4/4"},
		{"covered", func(h *host) { h.mount("vda", "rw", "rw") }, "failed: not_mounted | ok 4/4 | ok 4/4"},
		{"read-only after errors", remount("rw", "ro"), dead},
		{"the same on a later kernel", remount("rw", "rw,emergency_ro"), dead},
		{"shut down", remount("rw", "rw,shutdown"), dead},
		{"not in the config file", func(h *host) { remount("rw", "ro")(h); h.forgetConfig() }, dead},
		{"aborted", logged(mounted, abort), dead},
		{"aborted before this mount", logged(abort, mounted), sound},
		{"another has aborted", logged(mounted, "Aborting journal on device dm-10-8."), sound},
		{"made read-only by hand", remount("ro", "ro"), "degraded: mount_read_only | ok 4/4 | degraded 4/4"},
		{"read-only as asked", func(h *host) { remount("ro", "ro")(h); h.Mounts[0].ReadOnly = true }, sound},
		{"read-only like its disk", func(h *host) {
			remount("ro", "ro")(h)
			h.everyPath(1, func(d *backend.Disk) { d.ReadOnly = true })
		}, sound},
		{"its disk has become protected", func(h *host) {
			h.everyPath(1, func(d *backend.Disk) { d.ReadOnly = true })
		}, "failed: mount_read_only | ok 4/4 | failed 4/4"},
		{"its device has gone", func(h *host) { h.remove("sys/dev/block") }, "failed: mount_dead | ok 4/4 | ok 4/4"},
		{"on a volume group", func(h *host) {
			h.put("sys/class/block/dm-5", "slaves/dm-0 ", "slaves/dm-1 ")
			h.mount("dm-5", "rw", "rw")
			h.everyPath(0, fault(backend.FaultGone))
		}, "failed: lun_gone mount_no_path | failed 0/4 | failed 4/4"},
		{"on a RAID", func(h *host) {
			h.put("sys/class/block/md0", "slaves/dm-0 ", "slaves/dm-1 ")
			h.mount("md0", "rw", "rw")
			h.everyPath(0, fault(backend.FaultGone))
		}, "failed: lun_gone | failed 0/4 | ok 4/4"},
		{"on a partition of the one path that is down", func(h *host) {
			h.removeMaps()
			h.put("sys/class/block/sdf/sdf1", "partition 1")
			check.NoError(h.t, os.Symlink("sdf/sdf1", filepath.Join(h.Root, "sys/class/block/sdf1")))
			h.mount("sdf1", "rw", "rw")
			h.Sessions[1].State = "blocked"
		}, "failed: mount_no_path path_down | degraded 3/4 | failed 3/4"},
	})
}

func TestDiskAndFindingNameTheirParts(t *testing.T) {
	h := fourPaths(t)
	h.drainHigh()
	h.Sessions[1].State, h.Sessions[1].Reason = "unreachable", "two\nlines\x1b"
	h.put("sys/class/block/dm-1", "size 1024") // the map has not grown with its paths
	r := h.diagnose()
	d := r.Disks[1]
	check.DeepEqual(t, []string{d.Target, d.WWID, d.Device, d.Mounts[0]},
		[]string{"array", "naa.6001", "/dev/mapper/mpathb", "/data"})
	check.Equal(t, d.Size, 512<<10)
	var states []string
	for _, p := range d.Paths {
		states = append(states, p.Session+p.Device+" "+p.State)
	}
	check.DeepEqual(t, states, []string{"host8/dev/sde running", " drained", "host10/dev/sdg unreachable", " drained"})
	check.Equal(t, r.Findings[0].Text,
		"target array: the path from mlx5_1:1 to "+lowGID+" (host10) is unreachable: two | lines\ufffd")
	check.Equal(t, r.Findings[1].Next, "`srpinit login "+highGID+"` ends the drain.")
}

func TestNaturalOrder(t *testing.T) {
	for _, sorted := range [][]string{
		{"", "a", "a01", "a1", "a2", "a10", "a10b", "b", "mlx5_2:1", "mlx5_10:1"},
		{"192.0.2.2:5555", "192.0.2.12:999", "192.0.2.12:5555", "[2001:db8::a]:1", "[2001:db8::10]:1", lowGID, highGID},
	} {
		got := slices.Clone(sorted)
		slices.Reverse(got)
		slices.SortFunc(got, comparePorts)
		check.DeepEqual(t, got, sorted)
	}
}

func TestTheManualHasEveryCause(t *testing.T) {
	page, err := os.ReadFile("../../docs/health.md")
	check.NoError(t, err)
	for _, cause := range Causes {
		check.That(t, strings.Contains(string(page), "\n| `"+string(cause)+"` |"), "%s is missing", cause)
	}
}
