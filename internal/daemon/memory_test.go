package daemon

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// heldMiB returns the heap that the runtime has not given back to the kernel. A daemon that runs as root locks it.
func heldMiB() int {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int((stats.HeapSys - stats.HeapReleased) >> 20)
}

func TestEndedSessionsGiveTheirMemoryBack(t *testing.T) {
	const sessions, slackMiB = 30, 16
	h := newHarness(t)
	var addresses []string
	for range sessions {
		addresses = append(addresses, h.newArray(1, target.Config{}).address)
	}
	runtime.GC() // what a sync.Pool holds outlasts one collection
	debug.FreeOSMemory()
	before := heldMiB()

	for range 2 {
		for _, address := range addresses {
			h.login(address)
		}
		for _, a := range h.sessions() {
			check.NoError(t, h.client.Logout(h.context(), a.Name, false))
		}
	}
	deadline := time.Now().Add(waitLimit)
	for poll := time.Tick(10 * time.Millisecond); heldMiB() > before+slackMiB; <-poll {
		check.That(t, time.Now().Before(deadline), "the heap has grown from %d to %d MiB", before, heldMiB())
	}
}

func TestAPostponedCollectionComesBack(t *testing.T) {
	percent := func() uint64 {
		sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	synctest.Test(t, func(t *testing.T) {
		usual := percent()
		stop := PostponeCollection()
		defer stop()
		check.That(t, percent() != usual, "nothing has changed")
		time.Sleep(time.Minute)
		check.Equal(t, percent(), usual)
	})
}
