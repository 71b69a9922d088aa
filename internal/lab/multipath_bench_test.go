//go:build lab

package lab

import (
	"encoding/json"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

var baseline = flag.String("baseline", "", "another build of srpinit, for BenchmarkVariants")

// loginLUN0 returns the LUN's device in each session. The daemon has ended when logout returns.
func loginLUN0(b *testing.B, program, args string) (devices []string, logout func()) {
	var result struct{ Sessions []clientSession }
	out := on(b, "client", program+" login --json 2>/dev/null --lun 0 "+args)
	check.NoError(b, json.Unmarshal([]byte(out), &result))
	for _, s := range result.Sessions {
		devices = append(devices, s.LUNs[0].Device)
	}
	return devices, func() {
		on(b, "client", program+" logout --all --force; while grep -qs srpinit /proc/[0-9]*/comm; do sleep 0.2; done")
	}
}

// BenchmarkPathsAddUp compares a ublk device over two paths with one over a single path.
// tc limits each path to a fifth of what the emulated guests can move.
func BenchmarkPathsAddUp(b *testing.B) {
	const megabits = 48
	for _, tap := range []string{"tap-target", "tap-second", "tap-client"} {
		run(b, "sh", "-ec", labtest.LimitRate(tap, megabits, portIPs...))
		b.Cleanup(func() { run(b, "tc", "qdisc", "del", "dev", tap, "root") })
	}
	works := []work{{Pattern: "read", Block: "1m", Depth: 8}, {Pattern: "write", Block: "1m", Depth: 8}}
	measure := func(targets string) []float64 {
		devices, logout := loginLUN0(b, clientProgram, "--frontend ublk "+targets)
		defer logout()
		return iops(b, devices[0], works, 10*time.Second) // a shorter run ends with too much in flight
	}
	rows := make([]table.Row, len(works))
	for range *deviceRounds {
		both, one := measure(bothPorts), measure(openTarget)
		for i := range rows {
			rows[i].Ours, rows[i].Theirs = append(rows[i].Ours, both[i]), append(rows[i].Theirs, one[i])
		}
	}
	for i, row := range rows {
		row.Work = fmt.Sprintf("ublk, two paths of %d Mbit/s: 1m %s at depth 8", megabits, works[i].Pattern)
		row.Peer, row.Goal = "one path", 1.8
		row.Report(b)
	}
}

// stall is the seconds that the slowest read and the slowest write have taken.
type stall struct{ read, write float64 }

// stallAtACut cuts a path while one job of fio reads, and another writes other blocks.
func stallAtACut(b *testing.B, device, addr string) stall {
	on(b, "client", fmt.Sprintf(`rm -f /tmp/stall.*; ended() { awk '{print $1 + $5}' %s/stat; }; before=$(ended)
		(set +e; fio --output-format=json --output=/tmp/stall.json --filename=%s --allow_file_create=0 --size=64m \
			--direct=1 --ioengine=libaio --iodepth=8 --bs=4k --time_based --runtime=6s \
			--name=reader --rw=randread --name=writer --rw=randwrite --offset=64m
			echo $? >/tmp/stall.end) >/dev/null 2>&1 &
		until [ $(ended) -gt $((before + 500)) -o -e /tmp/stall.end ]; do sleep 0.05; done`, sysBlock(device), device))
	cutOff(b, addr)
	defer heal(b)
	on(b, "client", "test ! -e /tmp/stall.end")
	out := on(b, "client", `until [ -s /tmp/stall.end ]; do sleep 0.1; done
		cat /tmp/stall.json; grep -qx 0 /tmp/stall.end`)
	type direction struct {
		Latency struct{ Max time.Duration } `json:"lat_ns"`
	}
	var result struct {
		Jobs []struct{ Read, Write direction }
	}
	check.NoError(b, json.Unmarshal([]byte(out), &result))
	s := stall{result.Jobs[0].Read.Latency.Max.Seconds(), result.Jobs[1].Write.Latency.Max.Seconds()}
	fmt.Fprintf(b.Output(), "%s, cut at %s: %+v\n", device, addr, s)
	return s
}

func ourStall(b *testing.B, addr string) stall {
	devices, logout := loginLUN0(b, clientProgram, "--frontend ublk "+bothPorts)
	defer logout()
	return stallAtACut(b, devices[0], addr)
}

// kernelStall uses both paths in one group, as multipathd does for Linux's target. The kernel fails a path by itself.
// Soft RoCE repeats a packet for ever at the default retry count. With 2 it gives up, as an adapter does.
func kernelStall(b *testing.B, addr string) stall {
	run(b, "srplab", "rdma", "on")
	defer on(b, "client", "rmmod ib_srp")
	defer run(b, "srplab", "rdma", "off")
	const timers = "--set kernel.tl_retry_count=2 --set kernel.fast_io_fail_tmo=5s " // the second as for multipathd's maps
	devices, logout := loginLUN0(b, clientProgram, "--frontend kernel "+timers+openTarget)
	defer logout()
	second, _ := loginLUN0(b, clientProgram, "--frontend kernel "+timers+secondKernelPath)
	devices = append(devices, second...)
	check.Equal(b, len(devices), 2)
	fmt.Fprint(b.Output(), on(b, "client", "cd /sys/class/srp_remote_ports; grep . */{reconnect_delay,fast_io_fail_tmo}"))
	device := on(b, "client", fmt.Sprintf(`modprobe -a dm_multipath dm_service_time
		dmsetup create stall --noudevsync \
			--table "0 $(blockdev --getsz %s) multipath 0 0 1 1 service-time 0 2 2 %[1]s 1 1 %s 1 1"
		echo /dev/$(dmsetup info -c --noheadings -o blkdevname stall)`, devices[0], devices[1]))
	defer on(b, "client", "dmsetup remove --noudevsync --retry stall")
	return stallAtACut(b, strings.TrimSpace(device), addr)
}

// BenchmarkPathStall compares the stall at a cut with that of ib_srp under dm-multipath, in one guest.
func BenchmarkPathStall(b *testing.B) {
	var ourReads, ourWrites, theirReads, theirWrites table.Rounds
	for round := range *deviceRounds {
		addr := portIPs[round%2]
		ours, theirs := ourStall(b, addr), kernelStall(b, addr)
		ourReads, theirReads = append(ourReads, ours.read), append(theirReads, theirs.read)
		ourWrites, theirWrites = append(ourWrites, ours.write), append(theirWrites, theirs.write)
	}
	const peer = "`ib_srp` and dm-multipath"
	table.Stall(b, "reads", peer, ourReads, theirReads)
	table.Stall(b, "writes", peer, ourWrites, theirWrites)
}

// BenchmarkVariants compares a ublk device on one path with one that has four channels, and with that of -baseline.
func BenchmarkVariants(b *testing.B) {
	type variant struct{ program, options string }
	const plain, channels, other = 0, 1, 2
	variants := []variant{plain: {clientProgram, ""}, channels: {clientProgram, "--set channels=4"}}
	if *baseline != "" {
		on(b, "client", "mkdir -p /tmp/baseline; cp "+*baseline+" /tmp/baseline/srpinit")
		variants = append(variants, variant{"/tmp/baseline/srpinit", ""})
	}
	fillLUN0(b)
	rates := make([]map[work]table.Rounds, len(variants))
	for i := range rates {
		rates[i] = make(map[work]table.Rounds)
	}
	for round := range *deviceRounds {
		for turn := range variants {
			i := (round + turn) % len(variants)
			devices, logout := loginLUN0(b, variants[i].program, "--frontend ublk "+openTarget+" "+variants[i].options)
			for j, rate := range iops(b, devices[0], labtest.UsualWorks, *deviceRuntime) {
				rates[i][labtest.UsualWorks[j]] = append(rates[i][labtest.UsualWorks[j]], rate)
			}
			logout()
		}
	}
	report := func(subject string, ours int, peer string, theirs int) {
		for _, w := range labtest.UsualWorks {
			name := subject + ": " + w.String()
			table.Row{Work: name, Ours: rates[ours][w], Peer: peer, Theirs: rates[theirs][w], Goal: 1}.Report(b)
		}
	}
	report("ublk, 4 channels", channels, "one channel", plain)
	if *baseline != "" {
		report("ublk", plain, "the baseline", other)
	}
}
