//go:build lab

package verbs

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

var (
	deviceRounds  = flag.Int("device.rounds", 5, "rounds of the benchmark")
	deviceRuntime = flag.Duration("device.runtime", 3*time.Second, "length of each work in a round")
	deviceWorks   = flag.String("device.works", "", "do only the works whose names have this `text`, such as 1m")
)

// `srpinit bench` always uses a whole LUN, so fio does too.
const (
	benchLUN       = 1
	benchMebibytes = 256
)

// contender logs in on one path, and returns the IOPS of each work. All use the same IDs, so each logs out again.
type contender struct {
	name    string
	measure func(*testing.B, []labtest.Work) []float64
	// goal is the least ratio to ib_srp that we want. It is zero for ib_srp itself.
	goal float64
}

func benchTarget() string { return fmt.Sprint("--lun ", benchLUN, " ", infiniBand.onePath) }

func measureDevice(b *testing.B, frontend string, works []labtest.Work) []float64 {
	device := root.login(b, "--frontend "+frontend+" "+benchTarget()).LUNs[0].Device
	rates := labtest.IOPS(b, device, benchMebibytes, works, *deviceRuntime)
	on(b, "client", cleanClient) // the daemon's exit must not fall into the next turn
	return rates
}

func measureUblk(b *testing.B, works []labtest.Work) []float64 {
	return measureDevice(b, "ublk", works)
}

func measureBench(b *testing.B, works []labtest.Work) (rates []float64) {
	for _, w := range works {
		var result struct{ IOPS float64 }
		root.decode(b, fmt.Sprintf("bench --block-size %s --depth %d --random=%t --write=%t --duration %v %s", w.Block,
			w.Depth, strings.HasPrefix(w.Pattern, "rand"), strings.HasSuffix(w.Pattern, "write"), *deviceRuntime,
			benchTarget()), &result)
		rates = append(rates, result.IOPS)
	}
	return rates
}

func kernelWith(option string) contender {
	return contender{name: option, measure: func(b *testing.B, works []labtest.Work) []float64 {
		on(b, "client", "modprobe ib_srp "+option)
		rates := measureDevice(b, "kernel", works)
		on(b, "client", "rmmod ib_srp")
		return rates
	}}
}

// BenchmarkPathVerbsAgainstKernel compares `srpinit bench`, and fio on ublk, with fio on ib_srp. All take turns on one
// InfiniBand adapter. The peer of each work is the setting of ib_srp that has the best median.
func BenchmarkPathVerbsAgainstKernel(b *testing.B) {
	works := slices.DeleteFunc(slices.Clone(labtest.UsualWorks), func(w labtest.Work) bool {
		return !strings.Contains(w.String(), *deviceWorks)
	})
	check.That(b, len(works) > 0, "-device.works matches none of %q", labtest.UsualWorks)
	begin(b)
	labtest.Fill(b, benchLUN, benchMebibytes)
	on(b, "client", "[ ! -e /sys/module/ib_srp ] || rmmod ib_srp")

	ours := []contender{{"`bench`", measureBench, 1}, {"ublk", measureUblk, 0.9}}
	peers := []contender{kernelWith("register_always=Y"), kernelWith("register_always=N")}
	all := []contender{ours[0], peers[0], ours[1], peers[1]}
	rates := make(map[string][]table.Rounds) // by contender, and then by work
	for _, c := range all {
		rates[c.name] = make([]table.Rounds, len(works))
	}
	for round := range *deviceRounds {
		for turn := range all {
			c := all[(round+turn)%len(all)]
			for i, rate := range c.measure(b, works) {
				rates[c.name][i] = append(rates[c.name][i], rate)
			}
		}
	}
	for _, c := range ours {
		for i, w := range works {
			best := slices.MaxFunc(peers, func(p, q contender) int {
				return cmp.Compare(rates[p.name][i].Median(), rates[q.name][i].Median())
			})
			table.Row{
				Work: fmt.Sprintf("%s on InfiniBand: %v", c.name, w), Peer: "`ib_srp`, " + best.name,
				Ours: rates[c.name][i], Theirs: rates[best.name][i], Goal: c.goal,
			}.Report(b)
		}
	}
}
