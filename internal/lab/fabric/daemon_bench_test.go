//go:build lab

package fabric

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const wholeTarget = "targets: [" + targetGUID + "]"

// awaitDisks is a script that waits, at little cost, until the client has some number of them.
func awaitDisks(n int) string {
	return "until [ $(set -- /sys/block/sd*; echo $#) -ge " + strconv.Itoa(n) + " ]; do sleep 0.2; done\n"
}

func number(b *testing.B, text string) float64 {
	n, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	check.NoError(b, err)
	return n
}

// BenchmarkIdleDaemon measures its three processes, with four paths and a mount, over two periods of its scan.
func BenchmarkIdleDaemon(b *testing.B) {
	begin(b)
	format(b, 1, "one")
	startDaemon(b, configure(b, oneMount))
	await(b, "the mount", func() bool { return mountedOn(b, "/mnt/a") != "" })
	for b.Loop() {
		out := on(b, "client", `busy() {
				for pid in $(cat /tmp/daemon.pid) $(cat /run/srpinit/daemon.lock) $(pidof ib_srp-login); do
					cat /proc/$pid/task/*/schedstat
				done | awk '{s += $1} END {printf "%.0f", s}'
			}
			sleep 30; before=$(busy); sleep 120; echo $(($(busy) - before))`)
		b.ReportMetric(number(b, out)/120e9*100, "%core")
	}
}

// BenchmarkNewTargetPort measures from the cable's link to the disks of both new paths, by the client's kernel log.
func BenchmarkNewTargetPort(b *testing.B) {
	config := configure(b, wholeTarget)
	peers := map[string]string{
		"srpinit": program + " daemon" + config + " & echo $! >/tmp/pids",
		"srp_daemon": `modprobe ib_srp; : >/tmp/pids
			for ca in softib0 softib1; do srp_daemon -e -c -n -R 60 -i $ca -p 1 & echo $! >>/tmp/pids; done`,
	}
	seconds := make(map[string][]float64)
	const rounds = 5
	for range rounds {
		for name, start := range peers {
			plug := pull(b, targetHigh)
			on(b, "client", "{ "+start+"; } >/tmp/log 2>&1\n"+awaitDisks(4)+"sleep 5 # the idle time before the event")
			out := on(b, "client",
				`dmesg -C; ibportstate -C softib0 -D 0,1 `+targetHigh+` enable >/dev/null; echo plugged >/dev/kmsg
				`+awaitDisks(8)+`until [ $(dmesg | grep -c 'Attached SCSI disk') = 4 ]; do sleep 0.2; done
				dmesg | tr -d '[]' | awk '/plugged/ {from = $1} /Attached SCSI disk/ {to = $1} END {print to - from}'`)
			seconds[name] = append(seconds[name], number(b, out))
			on(b, "client", `for pid in $(cat /tmp/pids); do kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done; done
				`+removeSessions)
			plug()
		}
	}
	median := func(name string) float64 { return slices.Sorted(slices.Values(seconds[name]))[len(seconds[name])/2] }
	b.Log(seconds)
	b.ReportMetric(median("srpinit"), "s")
	b.ReportMetric(median("srpinit")/median("srp_daemon"), "x-srp_daemon")
}
