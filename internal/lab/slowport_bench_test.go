//go:build lab

package lab

import (
	"encoding/json"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

var portRuntime = flag.Duration("port.runtime", 10*time.Second, "length of each run through the slow port")

// portLoad is 1 MiB reads or writes through the slow port.
type portLoad struct {
	slowPort
	target   string
	write    bool
	megabits int
	mtu      int // of the links, as far as the senders know
	runtime  time.Duration
}

// share returns the part of the port's rate that this many bytes take in a period.
func (l portLoad) share(bytes int64, period time.Duration) float64 {
	return 8 * float64(bytes) / period.Seconds() / (float64(l.megabits) * 1e6)
}

// run has that many hosts keep eight operations outstanding among them, or two each if that is more.
// It returns each host's share of the port, and that of all from the start of the first to the end of the last.
func (l portLoad) run(t testing.TB, hosts int) (each []float64, all float64) {
	t.Helper()
	results := make([]struct {
		Operations int64
		IOPS       float64
	}, hosts)
	var group errgroup.Group
	began := time.Now()
	for i := range hosts {
		cmd := command(t, "nsenter", l.hosts.enter(append([]string{program}, strings.Fields(fmt.Sprintf(
			"bench %s --json --lun 0 --block-size 1m --depth %d --write=%v --duration %v --via %s --initiator-ext %x "+
				"--set path.mtu=%d",
			l.target, max(8/hosts, 2), l.write, l.runtime, portHost(i), i+1, min(l.mtu, 4096)))...)...)...)
		var stderr strings.Builder
		cmd.Stderr = &stderr
		group.Go(func() error {
			out, err := cmd.Output()
			if err != nil {
				return fmt.Errorf("bench: %w\n%s%s", err, out, &stderr)
			}
			return json.Unmarshal(out, &results[i])
		})
	}
	check.NoError(t, group.Wait())
	elapsed := time.Since(began)
	for _, r := range results {
		each = append(each, r.IOPS*l.share(1<<20, time.Second))
		all += l.share(r.Operations<<20, elapsed)
	}
	return each, all
}

// alone returns the share of the port that one host gets, and the share of the packets that are dropped.
func (l portLoad) alone(t testing.TB) (share, dropped float64) {
	t.Helper()
	end := l.limit(t, l.write, l.megabits)
	defer func() { dropped = end() }()
	each, _ := l.run(t, 1)
	return each[0], 0
}

func (l portLoad) reportAlone(b *testing.B, work string) {
	share, dropped := l.alone(b)
	table.Note(b, "%s get %.2f of it, with %.1f%% dropped (goal: 0.8, and under 5%%, %s).",
		work, share, 100*dropped, table.Verdict(share >= 0.8 && dropped < 0.05))
}

func (l portLoad) reportEight(b *testing.B, work string) {
	end := l.limit(b, l.write, l.megabits)
	each, all := l.run(b, portHosts)
	var mean float64
	for _, share := range each {
		mean += share / portHosts
	}
	slowest := slices.Min(each) / mean
	table.Note(b, "%s get %.2f of it from eight hosts, with %.1f%% dropped. The slowest gets %.2f of their mean "+
		"(goal: 0.8 and 0.5, %s).", work, all, 100*end(), slowest, table.Verdict(all >= 0.8 && slowest >= 0.5))
}

func (l portLoad) reportBesideTCP(b *testing.B, work, algorithm string) {
	defer l.limit(b, l.write, l.megabits)()
	began := time.Now()
	end := l.startTCP(b, l.write, algorithm, l.mtu)
	_, ours := l.run(b, 1)
	theirs := l.share(end(), time.Since(began))
	table.Note(b, "%s get %.2f of it at MTU %d, and one flow of TCP with %s gets %.2f (goal: 0.25 each, %s).",
		work, ours, l.mtu, algorithm, theirs, table.Verdict(min(ours, theirs) >= 0.25))
}

// BenchmarkPathSlowPort measures large transfers through a port with a queue of 64 KiB.
func BenchmarkPathSlowPort(b *testing.B) {
	fillLUN0(b)
	port := newSlowPort(b)
	for _, target := range []struct{ key, name, address string }{
		{"linux", "Linux's target", openTarget}, {"embedded", "the embedded target", embeddedTarget},
	} {
		for _, direction := range []string{"writes", "reads"} {
			at := func(megabits int, name string, report func(portLoad, *testing.B, string)) {
				l := portLoad{port, target.address, direction == "writes", megabits, jumboMTU, *portRuntime}
				work := fmt.Sprintf("Through a port of %d Mbit/s, 1 MiB %s with %s", megabits, direction, target.name)
				b.Run(target.key+"/"+direction+"/"+name, func(b *testing.B) { report(l, b, work) })
			}
			for _, megabits := range []int{10, 40, 100, 200} {
				at(megabits, fmt.Sprint(megabits), portLoad.reportAlone)
			}
			at(40, "eight", portLoad.reportEight)
			for _, algorithm := range []string{"cubic", "bbr"} {
				for _, mtu := range []int{1500, jumboMTU} {
					at(40, fmt.Sprint(algorithm, mtu), func(l portLoad, b *testing.B, work string) {
						l.mtu = mtu
						l.reportBesideTCP(b, work, algorithm)
					})
				}
			}
		}
	}
}
