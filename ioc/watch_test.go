package ioc_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
)

// watch returns a function that lets time pass and checks the events since its last call, and one that ends the watch.
func watch(t *testing.T, f *fabric) (expect func(time.Duration, ...string), stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	events := make(chan string, 1000)
	var running sync.WaitGroup
	running.Go(func() {
		f.agent(ioc.AgentConfig{}).Watch(ctx, func(e ioc.Event) {
			if e.Kind == ioc.Failed {
				events <- fmt.Sprint("! ", e.Err.Addr.LID)
			} else {
				events <- fmt.Sprint(map[ioc.EventKind]string{ioc.Added: "+ ", ioc.Removed: "- "}[e.Kind], e.Target.Addr.LID)
			}
		})
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return func(d time.Duration, want ...string) {
		t.Helper()
		time.Sleep(d)
		synctest.Wait()
		var got []string
		for range len(events) {
			got = append(got, <-events)
		}
		check.DeepEqual(t, slices.Sorted(slices.Values(got)), want)
	}, stop
}

func (f *fabric) changePort(change func(*ioc.Port)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change(&f.ports[0])
}

func TestWatchFollowsTraps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFabric(t, 2, 0)
		asked := f.requests(nil)
		expect, stop := watch(t, f)
		expect(time.Second, "+ 3", "+ 4")

		f.sa.SetNodes(node(4))
		f.sa.Report(t, ib.Notice{Trap: 65, GID: node(3).GID()})
		f.sa.Report(t, ib.Notice{Trap: 65, GID: node(4).GID()}) // a stale one
		expect(time.Second, "- 3")

		f.sa.SetNodes(f.nodes...)
		for _, n := range f.nodes {
			f.sa.Report(t, ib.Notice{Trap: 64, GID: n.GID()})
		}
		expect(time.Second, "+ 3")

		f.sa.SetNodes(node(3), fakefabric.Node{LID: 4, GUID: node(4).GUID})
		f.sa.Report(t, ib.Notice{Trap: 144, LID: 4})
		expect(time.Second, "- 4")
		check.Equal(t, asked(ib.MethodGetTable, ib.AttrPortInfoRecord), 1)

		f.sa.SetNodes(f.nodes...)
		before := asked(ib.MethodGet, ib.AttrPathRecord)
		for lid := range mad.LID(1000) { // hosts boot, and no trap names the target
			f.sa.Report(t, ib.Notice{Trap: 64, GID: node(100 + lid).GID()})
			f.sa.Report(t, ib.Notice{Trap: 144, LID: 100 + lid})
			time.Sleep(4 * time.Millisecond)
		}
		expect(7*time.Second, "+ 4")
		check.Equal(t, asked(ib.MethodGetTable, ib.AttrPortInfoRecord), 2)
		check.Equal(t, asked(ib.MethodSet, ib.AttrInformInfo), 3)
		check.That(t, asked(ib.MethodGet, ib.AttrPathRecord)-before <= 2*32,
			"%d lookups", asked(ib.MethodGet, ib.AttrPathRecord)-before)

		check.Equal(t, f.sa.Subscriptions(), 3)
		stop()
		check.Equal(t, f.sa.Subscriptions(), 0)
	})
}

// OpenSM passes trap 144 on at once, and learns the port's new capabilities only in its next sweep.
func TestWatchFollowsATrapThatIsAheadOfTheSA(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFabric(t, 2, 0)
		withoutDM := fakefabric.Node{LID: 4, GUID: node(4).GUID}
		f.sa.SetNodes(node(3), withoutDM)
		expect, _ := watch(t, f)
		expect(time.Second, "+ 3")

		f.sa.Report(t, ib.Notice{Trap: 144, LID: 4, Capabilities: sa.IsDM})
		expect(time.Second, "+ 4")
		f.sa.SetNodes(f.nodes...)

		f.sa.Report(t, ib.Notice{Trap: 144, LID: 4})
		expect(time.Second)
		f.sa.SetNodes(node(3), withoutDM)
		expect(10*time.Second, "- 4")
	})
}

func TestWatchRescansAndSilenceRemovesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFabric(t, 3, 1)
		f.ports[0].Reports = false
		expect, _ := watch(t, f)
		expect(time.Second, "+ 4", "+ 5") // without waiting for the silent one
		expect(5*time.Second, "! 3")
		check.Equal(t, f.sa.Subscriptions(), 0)

		f.sa.SetNodes(node(3), node(4))
		f.SetFilter(func(from, _ mad.LID, _ *ib.MAD) bool { return from == 4 })
		expect(3*time.Minute, "! 4", "- 5")

		f.SetFilter(func(from, _ mad.LID, _ *ib.MAD) bool { return from == 1 })
		expect(3*time.Minute, "! 0")

		f.Serve(t, node(3))
		f.SetFilter(nil)
		expect(21*time.Second, "+ 3")
	})
}

func TestWatchFollowsThePortAndItsSM(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFabric(t, 2, 0)
		down := errors.New("down")
		f.ports[0].Err = down
		expect, _ := watch(t, f)
		expect(5*time.Second, "! 0")
		f.changePort(func(p *ioc.Port) { p.Err = nil })
		expect(3*time.Second, "+ 3", "+ 4")

		moved := node(4)
		moved.LID = 9 // a new LID is no new target
		f.Serve(t, moved)
		standby := f.SA(t, 20, moved)
		f.changePort(func(p *ioc.Port) { p.SM = standby.Addr })
		expect(3*time.Second, "- 3")
		check.Equal(t, standby.Subscriptions(), 3)

		f.changePort(func(p *ioc.Port) { p.Err = down })
		expect(3*time.Second, "! 0", "- 9")
		f.changePort(func(p *ioc.Port) { p.Err = nil })
		expect(3*time.Second, "+ 9")
		f.changePort(func(*ioc.Port) { f.ports = nil })
		expect(3*time.Second, "- 9")
	})
}
