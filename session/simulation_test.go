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
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

var (
	schedules = flag.Uint64("schedules", 1000, "how many schedules the simulation runs")
	firstSeed = flag.Uint64("seed", 0, "the seed of the first")
)

// lifetime is longer than it takes to give a path up, or holding a packet back could do no harm.
const lifetime = 6 * time.Second

// fence says which of its steps a simulation has.
type fence struct {
	wait, ordered bool
	// emulate, if set, is the embedded target that replaces the test's own ordering.
	emulate *target.Config
	// hasty answers LOG SELECT at once, which leaves only the ORDERED command. lunReset is [session.Recovery.LUNReset].
	hasty, lunReset bool
}

func (f fence) array(t *testing.T, b *testbed.Bed) *array {
	if f.emulate == nil {
		a := newArray(t, b)
		a.unordered = !f.ordered
		return a
	}
	a := newEmulatedArray(t, b, *f.emulate)
	if f.hasty {
		a.fault = onLogSelect(func(c *command) bool { return c.fail(scsi.IllegalRequest, scsi.InvalidField) })
	}
	return a
}

// simulate runs writers against faults, and returns how the disk differs from its model.
func simulate(t *testing.T, seed uint64, f fence) (stats session.Stats, verdict error) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		a := f.array(t, b)
		r := session.Recovery{PacketLifetime: time.Nanosecond, AbortTimeout: time.Second, LUNReset: f.lunReset}
		if f.wait {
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
		for w := range errs {
			refused, ok := errors.AsType[refusedError](errs[w])
			if ok { // a write that has failed may have landed, or not
				errs[w] = nil
				for i := refused.offset; i < refused.offset+int64(len(refused.data)); i++ {
					if stored[i] == refused.data[0] {
						model[i] = stored[i]
					}
				}
			}
		}
		verdict, stats = errors.Join(append(errs, err)...), s.Stats()
		if verdict == nil && !bytes.Equal(stored, model) {
			verdict = errStale
		}
		if verdict == nil {
			verdict = lun.WriteErr()
		}
	})
	return stats, verdict
}

var errStale = errors.New("the disk has bytes that were overwritten, or never written")

// refusedError is the write that has ended a writer, because the disk could not be fenced.
type refusedError struct {
	offset int64
	data   []byte
}

func (refusedError) Error() string { return "a write was refused" }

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
			data := bytes.Repeat([]byte{version}, n)
			_, err = transfer(lun, aio.Request{Data: data, Offset: base + int64(offset), Write: true}, start)
			if errors.Is(err, session.ErrUnfenced) {
				return refusedError{base + int64(offset), data}
			}
			copy(part, data)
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

// The targets that emulate another take a share of the schedules each.
func TestSimulation(t *testing.T) {
	for name, tc := range map[string]struct {
		fence fence
		share uint64
		// refuses says that there is no barrier, so that some schedules must end with writes failing.
		refuses bool
	}{
		"LIO":        {fence{wait: true, ordered: true}, 1, false},
		"SCST":       {fence{wait: true, emulate: &scst}, 2, false},
		"LUN_RESET":  {fence{wait: true, emulate: &separate, lunReset: true}, 4, false},
		"no_barrier": {fence{wait: true, emulate: &separate}, 4, true},
	} {
		t.Run(name, func(t *testing.T) {
			n := max(*schedules/tc.share, 1)
			var reconnects, aborts, refusals uint64
			for seed := *firstSeed; seed < *firstSeed+n; seed++ {
				stats, verdict := simulate(t, seed, tc.fence)
				if tc.refuses && errors.Is(verdict, session.ErrUnfenced) {
					refusals, verdict = refusals+1, nil
				}
				const again = "go test ./session -run 'Simulation$/%s' -seed %d -schedules 1 -count 20"
				check.That(t, verdict == nil, "%v; again with: "+again, verdict, name, seed)
				reconnects, aborts = reconnects+stats.Reconnects, aborts+stats.Aborts
			}
			t.Logf("%d schedules had %d reconnects and %d aborts; %d ended with writes failing",
				n, reconnects, aborts, refusals)
			bit := reconnects > n/2 && aborts > n/10 && (!tc.refuses || refusals > n/10)
			check.That(t, n < 100 || bit, "the faults did not bite")
		})
	}
}

func TestSimulationFailsWithoutTheFence(t *testing.T) {
	for _, f := range []fence{{wait: true}, {ordered: true}, {wait: true, emulate: &scst, hasty: true}} {
		var verdict error
		seed := uint64(0)
		for ; verdict == nil && seed < 2000; seed++ {
			_, verdict = simulate(t, seed, f)
		}
		t.Logf("with %+v, seed %d: %v", f, seed-1, verdict)
		check.ErrorIs(t, verdict, errStale)
	}
}
