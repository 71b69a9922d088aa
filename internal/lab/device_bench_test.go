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
	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

var (
	deviceRounds  = flag.Int("device.rounds", 5, "rounds of the benchmarks that compare devices")
	deviceRuntime = flag.Duration("device.runtime", 3*time.Second, "length of each of their fio jobs")
)

type work = labtest.Work

// benchMebibytes is the part of LUN 0 that the benchmarks use.
const benchMebibytes = 128

func fillLUN0(b *testing.B) { labtest.Fill(b, 0, benchMebibytes) }

func iops(b *testing.B, device string, works []work, runtime time.Duration) []float64 {
	return labtest.IOPS(b, device, benchMebibytes, works, runtime)
}

// contender is an initiator. Only one at a time can have UDP port 4791, so each logs in for its turn.
type contender struct{ name, options, frontend string }

var (
	overUblk   = contender{"ublk", "", "ublk"}
	registered = contender{"register_always=Y", "register_always=Y", "kernel"}
	unkeyed    = contender{"register_always=N", "register_always=N", "kernel"}
)

func (c contender) measure(b *testing.B, works []work, lossPercent int) []float64 {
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
	if lossPercent > 0 {
		defer heal(b)
		defer startLoss(b, "client", lossPercent)()
	}
	return iops(b, result.Sessions[0].LUNs[0].Device, works, *deviceRuntime)
}

// network is how a race's network differs from the lab's.
type network struct{ lossPercent, mtu int }

const labMTU = 9000

// setMTU changes both guests' links. Logins that follow agree on the new path MTU.
func setMTU(b *testing.B, mtu int) {
	for _, guest := range []string{"client", "target"} {
		on(b, guest, fmt.Sprint("ip link set eth0 mtu ", mtu))
	}
}

// race runs ublk and its peers in turns, and compares it in each round with the peer that has the best median.
func race(b *testing.B, works []work, peers []contender, over network) {
	if over.mtu != 0 {
		defer setMTU(b, labMTU)
		setMTU(b, over.mtu)
	}
	all := append([]contender{overUblk}, peers...)
	type cell struct {
		work
		contender
	}
	rates := make(map[cell]table.Rounds)
	for round := range *deviceRounds {
		for i := range all {
			c := all[(round+i)%len(all)]
			for j, rate := range c.measure(b, works, over.lossPercent) {
				rates[cell{works[j], c}] = append(rates[cell{works[j], c}], rate)
			}
		}
	}
	for _, w := range works {
		best := slices.MaxFunc(peers, func(p, q contender) int {
			return cmp.Compare(rates[cell{w, p}].Median(), rates[cell{w, q}].Median())
		})
		row := table.Row{
			Work: "ublk: " + w.String(), Peer: "`ib_srp`, " + best.name,
			Ours: rates[cell{w, overUblk}], Theirs: rates[cell{w, best}], Goal: 1,
		}
		if over.mtu != 0 {
			row.Work = fmt.Sprintf("%s at MTU %d", row.Work, over.mtu)
		}
		if over.lossPercent > 0 {
			row.Work, row.Goal = fmt.Sprintf("%s with %d%% loss", row.Work, over.lossPercent), 2
		}
		row.Report(b)
	}
}

// BenchmarkPathAgainstKernel compares fio on a ublk device with fio on the kernel's ib_srp,
// in one guest and on one LUN.
func BenchmarkPathAgainstKernel(b *testing.B) {
	fillLUN0(b)
	b.Run("clean", func(b *testing.B) { race(b, labtest.UsualWorks, []contender{registered, unkeyed}, network{}) })
	b.Run("mtu1500", func(b *testing.B) {
		race(b, []work{{Pattern: "read", Block: "1m", Depth: 8}}, []contender{registered, unkeyed}, network{mtu: 1500})
	})
	b.Run("loss", func(b *testing.B) { // under which register_always=Y trips a bug of rdma_rxe
		race(b, []work{{Pattern: "randwrite", Block: "4k", Depth: 32}}, []contender{unkeyed}, network{lossPercent: 2})
	})
	b.Run("heavy", func(b *testing.B) {
		race(b, []work{{Pattern: "write", Block: "1m", Depth: 8}}, []contender{unkeyed}, network{lossPercent: 5})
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
