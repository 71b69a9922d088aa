package session_test

import (
	"errors"
	"flag"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

var (
	schedules = flag.Uint64("schedules", 1000, "how many schedules the simulation runs")
	firstSeed = flag.Uint64("seed", 0, "the seed of the first")
)

// lifetime is longer than it takes to give a path up, or holding a packet back could do no harm.
const lifetime = 6 * time.Second

// scenario says which target a simulation has, and which steps of the fence.
type scenario struct {
	// wait lets the packet lifetime pass, and ordered makes the target honour ORDERED.
	wait, ordered bool
	// emulate, if set, is the embedded target that replaces the test's own ordering.
	emulate *target.Config
	// lunReset is [session.Recovery.LUNReset].
	lunReset bool
	// defect, if set, makes the target misbehave.
	defect fault
}

func (sc scenario) array(t *testing.T, b *testbed.Bed) *array {
	var a *array
	if sc.emulate == nil {
		a = newArray(t, b)
		a.unordered = !sc.ordered
	} else {
		a = newEmulatedArray(t, b, *sc.emulate)
	}
	a.fault = sc.defect
	return a
}

func (sc scenario) recovery() session.Recovery {
	r := session.Recovery{PacketLifetime: time.Nanosecond, AbortTimeout: time.Second, LUNReset: sc.lunReset}
	if sc.wait {
		r.PacketLifetime = lifetime
	}
	return r
}

// simulate runs writers against faults, and returns how the disk differs from its model.
func simulate(t *testing.T, seed uint64, sc scenario) (stats session.Stats, verdict error) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		random := rand.New(rand.NewPCG(seed, 0))
		a := sc.array(t, b)
		a.disk.NoFUA = random.IntN(4) == 0
		cfg := session.Config{
			CommandTimeout: 2 * time.Second,
			QueueDepth:     1 + random.IntN(4),
			MaxTransfer:    []int{10 << 10, 1 << 20}[random.IntN(2)], // the first splits the largest transfers
			WriteThrough:   random.IntN(6) == 0,
		}
		writers := newWriters(a.disk, seed)
		s, lun := a.open(cfg, sc.recovery())

		errs := make([]error, len(writers))
		var running sync.WaitGroup
		var stop atomic.Bool
		for i, w := range writers[1:] { // the first range must stay as it is
			w.writeThrough = cfg.WriteThrough
			running.Go(func() { errs[i] = work(w, lun, &stop) })
		}
		for range 4 {
			disturb(random, a)
		}
		b.SetFault(nil)
		a.change(func() { a.slow, a.swallow = 0, false })
		stop.Store(true)
		running.Wait()
		time.Sleep(2 * lifetime) // for whatever is still on its way

		for _, w := range writers {
			errs = append(errs, w.verifyAll())
		}
		a.losePower(random)
		for _, w := range writers {
			errs = append(errs, w.verifyAll())
		}
		stats, verdict = s.Stats(), errors.Join(errs...)
		if verdict == nil {
			verdict = lun.WriteErr()
		}
	})
	return stats, verdict
}

// work runs a writer until stop is set or a step fails. A write that is refused for lack of a fence ends it quietly.
func work(w *writer, lun *session.LUN, stop *atomic.Bool) error {
	for !stop.Load() {
		time.Sleep(time.Duration(w.random.Int64N(int64(700 * time.Millisecond))))
		err := w.step(lun)
		if errors.Is(err, session.ErrUnfenced) {
			return nil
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
	switch random.IntN(9) {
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
	case 7:
		a.losePower(random)
	default:
		a.bed.SetFault(nil)
	}
	time.Sleep(upTo(4 * time.Second))
}

// The targets that emulate another take a share of the schedules each.
func TestSimulation(t *testing.T) {
	for name, tc := range map[string]struct {
		scenario scenario
		share    uint64
		// refuses says that there is no barrier, so that some schedules must end with writes failing.
		refuses bool
	}{
		"LIO":        {scenario{wait: true, ordered: true}, 1, false},
		"SCST":       {scenario{wait: true, emulate: &scst}, 2, false},
		"LUN_RESET":  {scenario{wait: true, emulate: &separate, lunReset: true}, 4, false},
		"no_barrier": {scenario{wait: true, emulate: &separate}, 4, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := max(*schedules/tc.share, 1)
			var reconnects, aborts, refusals uint64
			for seed := *firstSeed; seed < *firstSeed+n; seed++ {
				stats, verdict := simulate(t, seed, tc.scenario)
				if tc.refuses && errors.Is(verdict, session.ErrUnfenced) {
					refusals++
					verdict = nil
				}
				const again = "go test ./session -run 'Simulation$/%s' -seed %d -schedules 1 -count 20"
				check.That(t, verdict == nil, "%v; again with: "+again, verdict, name, seed)
				reconnects += stats.Reconnects
				aborts += stats.Aborts
			}
			t.Logf("%d schedules had %d reconnects and %d aborts; %d ended with writes failing",
				n, reconnects, aborts, refusals)
			effective := reconnects > n/2 && aborts > n/10 && (!tc.refuses || refusals > n/10)
			check.That(t, n < 100 || effective, "the faults had too little effect")
		})
	}
}

// firstFailure returns the verdict of the first schedule that has one.
func firstFailure(t *testing.T, sc scenario) error {
	for seed := range uint64(2000) {
		_, verdict := simulate(t, seed, sc)
		if verdict != nil {
			t.Logf("seed %d: %v", seed, verdict)
			return verdict
		}
	}
	return nil
}

func TestSimulationFailsWithoutTheFence(t *testing.T) {
	hasty := onLogSelect(func(c *command) bool { return c.fail(scsi.IllegalRequest, scsi.InvalidField) })
	for name, sc := range map[string]scenario{
		"ORDERED does not wait":    {wait: true},
		"packets outlive the wait": {ordered: true},
		"LOG SELECT does not wait": {wait: true, emulate: &scst, defect: hasty},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check.ErrorIs(t, firstFailure(t, sc), errStale)
		})
	}
}

// rewrite returns a defect that changes the CDB of each command with that opcode.
func rewrite(op scsi.Opcode, change func(*scsi.CDB)) fault {
	const cdbOffset = 32 // in SRP_CMD
	return func(c *command) bool {
		if c.CDB.Opcode() != op {
			return false
		}
		change((*scsi.CDB)(c.iu[cdbOffset:]))
		go c.execute() // not under the array's lock
		return true
	}
}

func TestSimulationFailsOnADefectiveTarget(t *testing.T) {
	skipFlush := func(c *command) bool { return c.CDB.Opcode() == scsi.OpSyncCache10 && c.respond(srp.Rsp{}) }
	dropFUA := func(cdb *scsi.CDB) { *cdb = scsi.Write(cdb.Extent(), false) }
	flipBlock := func(cdb *scsi.CDB) { cdb[5] ^= 1 }
	flipShare := func(cdb *scsi.CDB) { cdb[5] ^= shareSize / blockSize }
	for name, tc := range map[string]struct {
		defect fault
		want   error
	}{
		"a flush is skipped":               {skipFlush, errNotDurable},
		"FUA is dropped":                   {rewrite(scsi.OpWrite10, dropFUA), errNotDurable},
		"a write goes to the next block":   {rewrite(scsi.OpWrite10, flipBlock), errMisplaced},
		"a write goes to another writer":   {rewrite(scsi.OpWrite10, flipShare), errMisplaced},
		"a read comes from the next block": {rewrite(scsi.OpRead10, flipBlock), errMisplaced},
	} {
		t.Run(name, func(t *testing.T) {
			check.ErrorIs(t, firstFailure(t, scenario{wait: true, ordered: true, defect: tc.defect}), tc.want)
		})
	}
}
