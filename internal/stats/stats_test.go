package stats

import (
	"math"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const gid = "fe80000000000000505400fffe000002"

// path has done some reads of 4 KiB, in 2 ms each.
func path(session, local string, reads uint64) health.Path {
	return health.Path{
		Session: session, LocalPort: local, TargetPort: gid, State: backend.Running, Works: true,
		IO: backend.IO{Reads: reads, ReadBytes: reads * 4096, ReadTime: time.Duration(reads) * 2 * time.Millisecond},
	}
}

func down(session, local string) health.Path {
	return health.Path{Session: session, LocalPort: local, TargetPort: gid, State: "blocked"}
}

// ticker gives a meter one disk every two seconds.
func ticker() func(...health.Path) Sample {
	var m Meter
	now := time.Unix(1e9, 0)
	return func(paths ...health.Path) Sample {
		now = now.Add(2 * time.Second)
		return m.Sample([]health.Disk{{Target: "a", LUN: 1, Device: "/dev/mapper/mpatha", Paths: paths}}, now)
	}
}

func TestRatesSurviveRestartsAndLostPaths(t *testing.T) {
	tick := ticker()
	for _, step := range []struct {
		what          string
		paths         []health.Path
		change, total uint64
	}{
		{"the first has no rate", []health.Path{path("host1", "x", 1000)}, 0, 1000},
		{"reads", []health.Path{path("host1", "x", 1100)}, 100, 1100},
		{"a path of unknown age comes", []health.Path{path("host1", "x", 1110), path("host2", "y", 500)}, 10, 1610},
		{"both count", []health.Path{path("host1", "x", 1111), path("host2", "y", 502)}, 3, 1613},
		{"the counters restart", []health.Path{path("host1", "x", 5), path("host2", "y", 502)}, 5, 1618},
		{"a new login has passed the old count", []health.Path{path("host3", "x", 7), path("host2", "y", 502)}, 7, 1625},
		{"one goes, and one does not answer", []health.Path{down("host3", "x")}, 0, 1625},
		{"they are back with old counters", []health.Path{path("host3", "x", 9), path("host2", "y", 600)}, 0, 1725},
		{"two have the same ports", []health.Path{path("host3", "x", 10), path("host4", "x", 1)}, 1, 1727},
		{"they stay apart", []health.Path{path("host3", "x", 11), path("host4", "x", 2)}, 2, 1729},
	} {
		d := tick(step.paths...).Disks[0]
		check.That(t, d.Change.Reads == step.change && d.Total.Reads == step.total &&
			d.Change.ReadBytes == step.change*4096 && d.Change.ReadTime == time.Duration(step.change)*2*time.Millisecond,
			"%s: got %+v", step.what, d.Figures)
	}
}

func TestTheKernelsCountersMayFall(t *testing.T) {
	var tally Tally
	p := path("host1", "x", 10)
	p.IO.ReadTime, p.Reconnects = timeWrap-time.Second, 5
	tally.Add(p)
	p.IO.Reads, p.IO.ReadTime, p.Reconnects = 20, time.Second, 2
	check.Equal(t, tally.Add(p), Counts{IO: backend.IO{Reads: 10, ReadTime: 2 * time.Second}})
	p.Reconnects++
	tally.Add(p)
	check.Equal(t, tally.Total.Reconnects, 6)
}

func TestTable(t *testing.T) {
	tick := ticker()
	lost := down("", "softib1:1")
	tick(path("host1", "softib0:1", 0), lost)
	busy := path("host1", "softib0:1", 5120)
	busy.IO.Errors, busy.Reconnects = 3, 1
	check.DeepEqual(t, "\n"+tick(busy, lost).Table(), `
DISK AND PATHS                                  R/S    W/S RMIB/S WMIB/S   R-MS   W-MS ERRORS RECONN
a/1 /dev/mapper/mpatha                         2560      0   10.0    0.0  2.000      -      3      1
  softib0:1 fe80000000000000505400fffe000002   2560      0   10.0    0.0  2.000      -      3      1
  softib1:1 fe80000000000000505400fffe000002                                   blocked      0      0
`)
}

func TestTableFitsWhateverItShows(t *testing.T) {
	tick := ticker()
	long := "\x1b[2J\n" + strings.Repeat("é", 150)
	odd := down("", "y")
	odd.State = long
	tick(path("host1", long, 0), odd)
	huge := path("host1", long, math.MaxUint64)
	huge.IO.Errors, huge.IO.Writes, huge.IO.WriteTime = math.MaxUint64, 1, math.MaxInt64
	table := tick(huge, odd).Table()
	for line := range strings.SplitSeq(table, "\n") {
		check.That(t, utf8.RuneCountInString(line) <= 100 && !strings.Contains(line, "\x1b"), "got %q", line)
	}
	check.That(t, strings.Contains(table, " 18447P "), "got\n%s", table)
}

func TestAChosenPathStaysSoAfterANewLogin(t *testing.T) {
	var chosen Chosen
	chosen.Add([]health.Disk{{WWID: "w", Paths: []health.Path{path("host1", "x", 0)}}})
	paths := []health.Path{path("host2", "y", 0), path("host3", "x", 0)}
	got := chosen.Among([]health.Disk{{WWID: "other", Paths: paths}, {WWID: "w", Paths: paths}})
	check.That(t, len(got) == 1 && got[0].WWID == "w" && len(got[0].Paths) == 1 && got[0].Paths[0].Session == "host3",
		"got %+v", got)
}

func TestADiskWithoutAConfigNameTakesOneLine(t *testing.T) {
	disks := []health.Disk{{Target: "505400fffe000002-505400fffe000002", Device: "/dev/mapper/mpatha"}}
	table := new(Meter).Sample(disks, time.Now()).Table()
	check.That(t, strings.Count(table, "\n") == 2 && strings.Contains(table, "0002/0 mpatha "), "got\n%s", table)
}
