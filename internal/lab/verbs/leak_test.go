//go:build lab

package verbs

import (
	"fmt"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// holdings are what the daemon has while its one path works. Memory is in KiB.
type holdings struct {
	exact struct {
		descriptors, pinned int
		// objects counts the queue pairs, completion queues, regions, domains, contexts and CM IDs of all programs.
		objects int
	}
	threads, resident, mappings int
}

func measureDaemon(t *testing.T) (h holdings) {
	t.Helper()
	out := on(t, "client", "cd /proc/"+daemonPID+`
		field() { awk "/^$1:/ {print \$2}" status; }
		echo $(ls fd | wc -l) $(field VmPin) $(for kind in qp cq mr pd ctx cm_id; do rdma resource show $kind; done | wc -l) \
			$(field Threads) $(field VmRSS) $(wc -l <maps)`)
	_, err := fmt.Sscan(out, &h.exact.descriptors, &h.exact.pinned, &h.exact.objects, &h.threads, &h.resident, &h.mappings)
	check.NoError(t, err)
	return h
}

// reconnect has the target close the channel, and waits for the next, so many times. Each must carry a write.
func reconnect(t *testing.T, times int, device string) {
	t.Helper()
	before := root.health(t).reconnects()
	for range times {
		on(t, "target", "echo 0 >"+lowGroup+"/enable; echo 1 >"+lowGroup+"/enable")
		on(t, "client", "dd if=/dev/zero of="+device+" bs=64k count=1 oflag=direct status=none")
	}
	check.That(t, root.health(t).reconnects() >= before+times, "got %+v after %d", root.health(t), before)
}

func TestNothingLeaksOverReconnects(t *testing.T) {
	begin(t)
	device := root.login(t, ublk+infiniBand.onePath).LUNs[0].Device
	reconnect(t, 10, device)
	first := measureDaemon(t)
	reconnect(t, 200, device)
	last := measureDaemon(t)
	t.Logf("before: %+v\nafter:  %+v", first, last)

	check.That(t, first.exact.pinned > 0, "the daemon has pinned nothing")
	check.Equal(t, last.exact, first.exact)
	// The runtime may add a few threads, each with its mappings. A leak would add one for each reconnect.
	check.That(t, last.threads <= first.threads+4, "the threads have grown")
	check.That(t, last.mappings <= first.mappings+40, "the mappings have grown")
	check.That(t, last.resident <= first.resident+4<<10, "the resident memory has grown")
}

func TestAnIdleDaemonSleeps(t *testing.T) {
	begin(t)
	device := root.login(t, ublk+infiniBand.onePath).LUNs[0].Device
	const seconds, ticksPerSecond = 5, 100
	ticks := number(t, on(t, "client", fmt.Sprintf(`ticks() { awk '{print $14 + $15}' /proc/%s/stat; }
		dd if=%s of=/dev/null bs=1M count=16 iflag=direct status=none
		before=$(ticks); sleep %d; echo $(($(ticks) - before))`, daemonPID, device, seconds)))
	t.Logf("%d ticks in %d s", ticks, seconds)
	check.That(t, ticks < seconds*ticksPerSecond/4, "it polls") // that would take nearly all
}
