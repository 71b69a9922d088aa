package session_test

import (
	"bytes"
	"errors"
	"flag"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/check"
	"github.com/srpinit/srpinit/internal/simnet"
	"github.com/srpinit/srpinit/internal/testbed"
	"github.com/srpinit/srpinit/session"
)

var (
	schedules = flag.Uint64("schedules", 1000, "how many schedules the simulation runs")
	firstSeed = flag.Uint64("seed", 0, "the seed of the first")
)

// lifetime is longer than it takes to give a path up, or holding a packet back could do no harm.
const lifetime = 6 * time.Second

// fence says which of its steps a simulation has.
type fence struct{ wait, ordered bool }

// simulate runs writers against faults, and returns how the disk differs from its model.
func simulate(t *testing.T, seed uint64, f fence) (stats session.Stats, verdict error) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		a, r := newArray(t, b), session.Recovery{PacketLifetime: time.Nanosecond, AbortTimeout: time.Second}
		if a.unordered = !f.ordered; f.wait {
			r.PacketLifetime = lifetime
		}
		s, lun := a.open(session.Config{CommandTimeout: 2 * time.Second, QueueDepth: 1 + int(seed%4)}, r)

		const writers, share = 3, 16 << 10
		model, errs := make([]byte, arraySize), make([]error, writers)
		var running sync.WaitGroup
		var stop atomic.Bool
		for w := range writers {
			running.Go(func() {
				errs[w] = work(rand.New(rand.NewPCG(seed, uint64(1+w))), lun, model[w*share:][:share], int64(w*share), &stop)
			})
		}
		random := rand.New(rand.NewPCG(seed, 0))
		for range 4 {
			disturb(random, a)
		}
		b.SetFault(nil)
		a.change(func() { a.slow, a.swallow = 0, false })
		stop.Store(true)
		running.Wait()
		time.Sleep(2 * lifetime) // for whatever is still on its way

		stored := make([]byte, arraySize)
		_, err := a.file.ReadAt(stored, 0)
		if verdict, stats = errors.Join(append(errs, err)...), s.Stats(); verdict == nil && !bytes.Equal(stored, model) {
			verdict = errStale
		}
	})
	return stats, verdict
}

var errStale = errors.New("the disk has bytes that were overwritten, or never written")

// work owns one range of the disk, and so knows what it must hold.
func work(random *rand.Rand, lun *session.LUN, model []byte, base int64, stop *atomic.Bool) error {
	for version := byte(1); !stop.Load(); version++ {
		time.Sleep(time.Duration(random.Int64N(int64(700 * time.Millisecond))))
		offset, n := 512*random.IntN(2), []int{512, 512, 1024, 100, 12 << 10}[random.IntN(5)]
		part, start := model[offset:][:n], version%2 == 0
		var err error
		switch random.IntN(8) {
		case 0, 1:
			read := make([]byte, n)
			if _, err = transfer(lun, aio.Request{Data: read, Offset: base + int64(offset)}, start); err == nil && !bytes.Equal(read, part) {
				err = errStale
			}
		case 2:
			err = lun.Sync()
		default:
			copy(part, bytes.Repeat([]byte{version}, n))
			_, err = transfer(lun, aio.Request{Data: part, Offset: base + int64(offset), Write: true}, start)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// disturb starts one fault, and lets some time pass.
func disturb(random *rand.Rand, a *array) {
	upTo := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	port := []netip.Addr{testbed.TargetIP, testbed.TargetIP, portB}[random.IntN(3)]
	switch random.IntN(8) {
	case 0:
		a.bed.SetFault(simnet.Chaos(random.Uint64(), 0.1*random.Float64()))
	case 1:
		a.bed.SetFault(cut(port))
	case 2:
		a.bed.SetFault(cut(testbed.TargetIP, portB))
	case 3:
		a.bed.SetFault(holdUp(port, upTo(lifetime)))
	case 4:
		a.reset()
	case 5:
		a.change(func() { a.slow = upTo(lifetime) })
	case 6:
		a.change(func() { a.swallow = true })
	default:
		a.bed.SetFault(nil)
	}
	time.Sleep(upTo(4 * time.Second))
}

func TestSimulation(t *testing.T) {
	var reconnects, aborts uint64
	for seed := *firstSeed; seed < *firstSeed+*schedules; seed++ {
		stats, verdict := simulate(t, seed, fence{wait: true, ordered: true})
		check.That(t, verdict == nil, "%v; again with: go test ./session -run 'Simulation$' -seed %d -schedules 1 -count 20", verdict, seed)
		reconnects, aborts = reconnects+stats.Reconnects, aborts+stats.Aborts
	}
	t.Logf("%d schedules had %d reconnects and %d aborts", *schedules, reconnects, aborts)
	check.That(t, *schedules < 100 || reconnects > *schedules/2 && aborts > *schedules/10, "the faults did not bite")
}

func TestSimulationFailsWithoutTheFence(t *testing.T) {
	for _, f := range []fence{{wait: true}, {ordered: true}} {
		var verdict error
		seed := uint64(0)
		for ; verdict == nil && seed < 2000; seed++ {
			_, verdict = simulate(t, seed, f)
		}
		t.Logf("with %+v, seed %d: %v", f, seed-1, verdict)
		check.ErrorIs(t, verdict, errStale)
	}
}
