//go:build lab

package lab

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

var (
	deviceRounds  = flag.Int("device.rounds", 5, "rounds of the benchmarks that compare devices")
	deviceRuntime = flag.Duration("device.runtime", 3*time.Second, "length of each of their fio jobs")
)

// work is an fio job.
type work struct {
	pattern, block string
	depth          int
}

func (w work) String() string { return fmt.Sprintf("%s-%s-%d", w.pattern, w.block, w.depth) }

var (
	smallWrites = work{"randwrite", "4k", 32}
	usualWorks  = []work{{"randread", "4k", 1}, {"randread", "4k", 32}, smallWrites, {"read", "1m", 8}, {"write", "1m", 8}}
)

// fillLUN0 leaves no holes where fio reads.
func fillLUN0(b *testing.B) {
	on(b, "target", "head -c 1M /dev/urandom >/tmp/fill; for _ in {1..128}; do cat /tmp/fill; done 1<>/run/guest/lun0.img")
}

// iops runs each work in turn on a device of the client.
func iops(b *testing.B, device string, works []work, runtime time.Duration) (rates []float64) {
	args := fmt.Sprintf("fio --output-format=json --filename=%s --allow_file_create=0 --size=128m --direct=1 "+
		"--ioengine=libaio --time_based --runtime=%dms --ramp_time=500ms",
		device, runtime.Milliseconds())
	for _, w := range works {
		args += fmt.Sprintf(" --name=%v --stonewall --rw=%s --bs=%s --iodepth=%d", w, w.pattern, w.block, w.depth)
	}
	var result struct {
		Jobs []struct{ Read, Write struct{ IOPS float64 } }
	}
	check.NoError(b, json.Unmarshal([]byte(on(b, "client", args)), &result))
	for _, job := range result.Jobs {
		rates = append(rates, job.Read.IOPS+job.Write.IOPS)
	}
	return rates
}

// contender is an initiator. Only one at a time can have UDP port 4791, so each logs in for its turn.
type contender struct{ name, options, frontend string }

var (
	overUblk   = contender{"ublk", "", "ublk"}
	registered = contender{"register_always=Y", "register_always=Y", "kernel"}
	unkeyed    = contender{"register_always=N", "register_always=N", "kernel"}
)

func (c contender) measure(b *testing.B, works []work, lossy bool) []float64 {
	if c.frontend == "kernel" {
		on(b, "client", "chroot /run/guest /bin/busybox modprobe ib_srp "+c.options)
		run(b, "srplab", "rdma", "on")
		defer on(b, "client", "rmmod ib_srp")
		defer run(b, "srplab", "rdma", "off")
	}
	var result struct{ Sessions []clientSession }
	check.NoError(b, json.Unmarshal([]byte(on(b, "client",
		clientProgram+" login --json 2>/dev/null --lun 0 --frontend "+c.frontend+" "+openTarget)), &result))
	// The daemon's exit must not fall into the next turn.
	defer on(b, "client", clientProgram+" logout --all; while grep -qs srpinit /proc/[0-9]*/comm; do sleep 0.2; done")
	if lossy {
		defer heal(b)
		defer startLoss(b, "client")()
	}
	return iops(b, result.Sessions[0].LUNs[0].Device, works, *deviceRuntime)
}

// race runs ublk and its peers in turns, and compares it in each round with the peer that has the best median.
func race(b *testing.B, works []work, peers []contender, lossy bool) {
	all := append([]contender{overUblk}, peers...)
	type cell struct {
		work
		contender
	}
	rates := make(map[cell]table.Rounds)
	for round := range *deviceRounds {
		for i := range all {
			c := all[(round+i)%len(all)]
			for j, rate := range c.measure(b, works, lossy) {
				rates[cell{works[j], c}] = append(rates[cell{works[j], c}], rate)
			}
		}
	}
	for _, w := range works {
		best := slices.MaxFunc(peers, func(p, q contender) int {
			return cmp.Compare(rates[cell{w, p}].Median(), rates[cell{w, q}].Median())
		})
		row := table.Row{
			Work: fmt.Sprintf("ublk: %s %s at depth %d", w.block, w.pattern, w.depth), Peer: "`ib_srp`, " + best.name,
			Ours: rates[cell{w, overUblk}], Theirs: rates[cell{w, best}], Goal: 1,
		}
		if lossy {
			row.Work, row.Goal = row.Work+" with 2% loss", 2
		}
		row.Report(b)
	}
}

// BenchmarkPathAgainstKernel compares fio on a ublk device with fio on the kernel's ib_srp,
// in one guest and on one LUN.
func BenchmarkPathAgainstKernel(b *testing.B) {
	fillLUN0(b)
	b.Run("clean", func(b *testing.B) { race(b, usualWorks, []contender{registered, unkeyed}, false) })
	b.Run("loss", func(b *testing.B) { // under which register_always=Y trips a bug of rdma_rxe
		race(b, []work{smallWrites}, []contender{unkeyed}, true)
	})
}

// BenchmarkPathIdleDevice reports how much of a core the daemon takes for two ublk devices that nobody uses.
func BenchmarkPathIdleDevice(b *testing.B) {
	on(b, "client", clientProgram+" login --frontend ublk "+openTarget)
	defer on(b, "client", clientProgram+" logout --all")
	const period = 30 * time.Second
	var before, after time.Duration
	_, err := fmt.Sscan(on(b, "client",
		fmt.Sprintf(`used() { awk '{n += $1} END {printf "%%.0f ", n}' /proc/%s/task/*/schedstat; }; used; sleep %v; used`,
			daemonPID, period.Seconds())), &before, &after)
	check.NoError(b, err)
	table.Idle(b, "In the emulated guest, the daemon with two idle devices takes", after-before, period)
}
