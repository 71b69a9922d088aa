//go:build !nometrics

package metrics

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/up"
)

// The labels of the paths x and y, and of the disk on x.
const (
	onX     = `{local_port="x",target="a",target_port="t"}`
	onY     = `{local_port="y",target="a",target_port="t"}`
	disk    = `{lun="1",target="a",wwid="w"}`
	readOnX = `{direction="read",local_port="x",lun="1",target="a",target_port="t",wwid="w"}`
)

func running(session, local string, reads uint64) health.Path {
	return health.Path{
		Session: session, LocalPort: local, TargetPort: "t", State: backend.Running, Works: true, Device: "/dev/" + session,
		IO: backend.IO{Reads: reads, ReadBytes: reads * 512, ReadTime: time.Duration(reads) * time.Second},
	}
}

func down(session, local, state string) health.Path {
	return health.Path{Session: session, LocalPort: local, TargetPort: "t", State: state}
}

func sessionOn(local string) backend.Attachment {
	return backend.Attachment{Frontend: backend.Kernel, Port: local, Address: "t"}
}

// stateOf has the target a, with one disk if it has a session.
func stateOf(configured bool, paths ...health.Path) State {
	s := State{Readable: true}
	target := health.Target{Name: "a", Configured: configured, Wanted: len(paths), Paths: paths}
	for _, p := range paths {
		if p.Works {
			target.Running++
		}
		if p.Session != "" {
			a := sessionOn(p.LocalPort)
			a.Name = p.Session
			s.Sessions = append(s.Sessions, a)
		}
	}
	if target.Running == 0 {
		target.Level = health.Failed
	} else if target.Running < target.Wanted {
		target.Level = health.Degraded
	}
	s.Report = health.Report{Level: target.Level, Targets: []health.Target{target}}
	if len(s.Sessions) > 0 {
		s.Report.Disks = []health.Disk{{
			Target: "a", WWID: "w", LUN: 1, Level: target.Level, Wanted: target.Wanted, Running: target.Running, Paths: paths,
		}}
	}
	return s
}

func wantSeries(t *testing.T, text string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		check.That(t, strings.Contains(text, "\nsrpinit_"+line+"\n"), "%s is missing from:\n%s", line, text)
	}
}

func wantNone(t *testing.T, text, part string) {
	t.Helper()
	check.That(t, !strings.Contains(text, part), "%s is still in:\n%s", part, text)
}

func TestSeriesSurviveALossAndANewLogin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t)
		wantSeries(t, s.scrape(stateOf(true, running("host1", "x", 10), running("host2", "y", 0))), "health 0",
			"path_up"+onX+" 1", "path_down_seconds"+onX+" 0", "io_requests_total"+readOnX+" 10",
			"io_bytes_total"+readOnX+" 5120", "io_latency_seconds_total"+readOnX+" 10")

		blocked := down("host1", "x", "blocked")
		blocked.DownSince = time.Now().Add(-5 * time.Second)
		wantSeries(t, s.scrape(stateOf(true, blocked, running("host2", "y", 0))), "health 1", "disk_health"+disk+" 1",
			"path_up"+onX+" 0", "path_down_seconds"+onX+" 5", "disk_paths_wanted"+disk+" 2", "disk_paths_running"+disk+" 1")

		time.Sleep(time.Minute)
		wantSeries(t, s.scrape(stateOf(true, down("", "x", health.Lost), down("", "y", backend.Drained))),
			"path_down_seconds"+onX+" 65", "path_drained"+onX+" 0", "path_drained"+onY+" 1", "disk_health"+disk+" 2",
			"disk_paths_running"+disk+" 0", "io_requests_total"+readOnX+" 10")

		wantSeries(t, s.scrape(stateOf(true, running("host3", "x", 3), running("host4", "y", 0))), "health 0",
			"path_up"+onX+" 1", "path_down_seconds"+onX+" 0", "io_requests_total"+readOnX+" 13")
	})
}

func TestWhatTheKernelRemovesIsRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t)
		s.scrape(stateOf(false, running("host1", "x", 1), running("host2", "y", 1)))
		wantSeries(t, s.scrape(stateOf(false, down("host2", "y", "blocked"))), "path_up"+onX+" 0")
		time.Sleep(time.Minute)
		wantSeries(t, s.scrape(State{Readable: true}), "path_down_seconds"+onX+" 60", "path_up"+onY+" 0",
			`target_paths_running{target="a"} 0`, "disk_health"+disk+" 2")
		wantNone(t, s.scrape(State{Readable: true, Reloaded: true}), `target="a"`)
	})
}

func TestWhatCannotBeReadIsRemembered(t *testing.T) {
	s := serve(t)
	s.scrape(stateOf(false, running("srp0", "x", 7)))
	wantSeries(t, s.scrape(State{}), "sessions_readable 0", "path_up"+onX+" 0", "io_requests_total"+readOnX+" 7")
	wantSeries(t, s.scrape(stateOf(false, running("srp0", "x", 8))), "io_requests_total"+readOnX+" 8")
}

func TestWhatAnOperatorRemovesGoesAway(t *testing.T) {
	x, y := running("host1", "x", 1), running("host2", "y", 1)
	loggedOut, retired := stateOf(false, y), stateOf(true, x)
	loggedOut.LoggedOut = []string{sessionOn("x").Key()}
	retired.Report.Disks = nil
	renamed := stateOf(true, down("host1", "x", "blocked"))
	renamed.Report.Targets[0].Name, renamed.Report.Disks[0].Target = "b", "b"
	for name, tc := range map[string]struct {
		before, after State
		gone          string
	}{
		"a target of the file":   {stateOf(true, down("host1", "x", "blocked")), State{Readable: true}, `target="a"`},
		"an address of the file": {stateOf(true, x, y), stateOf(true, y), `local_port="x"`},
		"a working target":       {stateOf(false, x), State{Readable: true}, `target="a"`},
		"one path":               {stateOf(false, x, y), loggedOut, `local_port="x"`},
		"a LUN":                  {stateOf(true, x), retired, `wwid="w"`},
		"a name":                 {stateOf(false, down("host1", "x", "blocked")), renamed, `target="a"`},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t)
			check.That(t, strings.Contains(s.scrape(tc.before), tc.gone), "there never was %s", tc.gone)
			wantNone(t, s.scrape(tc.after), tc.gone)
		})
	}
}

func TestOddTextAndTwinsDoNotFailAScrape(t *testing.T) {
	state := stateOf(true, running("host1", "x", 1), running("host2", "x", 2), down("", "\xff\x00\n\"", "\xfe"))
	state.Report.Disks = append(state.Report.Disks, state.Report.Disks[0])
	state.Report.Disks[1].Level = health.Failed
	state.Report.Targets = append(state.Report.Targets, health.Target{Name: "\xfe"}, health.Target{Name: "\xff"})
	state.Report.Findings = []health.Finding{
		{Cause: "c", Level: health.Degraded}, {Cause: "c", Level: health.Failed}, {Cause: "c", Level: health.Degraded},
	}
	state.Sessions = append(state.Sessions, state.Sessions...)
	wantSeries(t, serve(t).scrape(state), "io_requests_total"+readOnX+" 6", "disk_health"+disk+" 2",
		`health_cause{cause="c",mount="",target=""} 2`, `path_up{local_port="���\"",target="a",target_port="t"} 0`)
}

func TestReleasedSeriesFollowTheDiagnosis(t *testing.T) {
	stalled := backend.Attachment{State: backend.Running, Trouble: "large packets vanish"}
	wantSeries(t, serve(t).scrape(State{
		Sessions: []backend.Attachment{stalled},
		Steps: []up.Step{
			{Name: "a", Action: up.Keep, Sessions: []backend.Attachment{stalled}},
			{Name: "/mnt", Action: up.Keep, IsMount: true},
		},
		Report: health.Report{
			Mounts:   []health.Mount{{Path: "/mnt", Level: health.Failed}},
			Findings: []health.Finding{{Mount: "/mnt", Level: health.Failed, Cause: health.CauseMountDead}},
		},
	}), `target_up{target="a"} 0`, `mount_up{mount="/mnt"} 0`, `mount_health{mount="/mnt"} 2`)
}
