package simulation

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const (
	faultsPerSchedule = 7
	// patience is far above what any recovery needs once the faults have ended.
	patience = 90 * time.Second
)

var (
	errStuck    = errors.New("I/O still waits, long after the last fault")
	errNoReturn = errors.New("a path is out of use, long after the last fault")
)

// counts shows that the schedules have had an effect.
type counts struct {
	calls, reconnects, aborts, activations, takeovers, preemptions atomic.Uint64
	// longWrites have waited for the lifetime of a packet.
	longWrites, timeouts, unknownOutcomes, unfenced atomic.Uint64
	// writes is those that each port has stored.
	writes [3]atomic.Uint64
}

// world is what the parts of one schedule share.
type world struct {
	scenario
	setup
	t      *testing.T
	bed    *testbed.Bed
	net    network
	stored *volatile.Disk
	model  *model
	log    *eventLog
	counts *counts
	// runDir keeps the host's registration.
	runDir string
	// preempted is set from when the other host begins to preempt the host.
	preempted atomic.Bool

	// unserved counts the beginnings and the ends of the times in which no path in use leads to an active port.
	unserved atomic.Uint32

	// suspects has, for each worker, its last write if that has failed or waited. A late copy of it may still land.
	suspects [workers]span

	// sound ends with the first failure.
	sound context.Context //nolint:containedctx // that of the schedule
	end   context.CancelCauseFunc
}

// fail ends the schedule, unless err is nil.
func (w *world) fail(err error) {
	if err != nil && w.sound.Err() == nil {
		w.log.event("FAILURE: %v", err)
		w.end(err)
	}
}

// schedule runs workers on a host, and faults against them.
type schedule struct {
	*world
	random *rand.Rand
	array  *array
	host   *host
	rival  *rival

	stopWork context.CancelFunc
	// idle is closed when the workers have stopped.
	idle chan struct{}
}

// simulate runs one schedule. It returns its story, and its first failure.
func simulate(t *testing.T, seed uint64, sc scenario, counts *counts) (story string, verdict error) {
	t.Helper()
	return play(t, seed, sc, counts, (*schedule).run)
}

// play is like simulate, with a script of its own.
func play(t *testing.T, seed uint64, sc scenario, c *counts, script func(*schedule)) (story string, verdict error) {
	t.Helper()
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		random := rand.New(rand.NewPCG(seed, 0))
		w := &world{
			scenario: sc, setup: newSetup(random), t: t, bed: b, stored: volatile.New(t), counts: c,
			log: &eventLog{start: time.Now(), detailed: *trace},
		}
		w.model = newModel(w.stored)
		w.sound, w.end = context.WithCancelCause(context.Background())
		defer w.end(nil)
		b.SetFault(w.net.apply)
		script(&schedule{world: w, random: random})
		story, verdict = fmt.Sprintf("%+v\n%v", w.setup, w.log), context.Cause(w.sound)
	})
	return story, verdict
}

func (s *schedule) run() {
	s.array = newArray(s.world)
	choices := faults
	if s.cluster {
		s.runDir, s.rival = s.t.TempDir(), newRival(s.world)
		choices = clusterFaults
	}
	if s.LateStart && s.Paths > 1 {
		s.net.set(s.Paths-1, cut)
	}
	s.host = logIn(s.world)
	if s.cluster {
		s.fail(s.host.request(reservation.Register))
		s.fail(s.host.request(reservation.Reserve))
		if oneIn(s.random, 3) {
			s.losePassThrough()
		}
	}
	s.startWork()
	for i := 0; i < faultsPerSchedule && s.sound.Err() == nil; i++ {
		s.disturb(choices)
		ctxtime.Sleep(s.sound, upTo(s.random, pick(s.random, 100*time.Millisecond, 3*time.Second, 6*time.Second)))
	}
	s.mend()
	s.finishWork()
	s.awaitPaths()
	s.useOnceMore()
	s.host.close()
	<-s.idle
	time.Sleep(lifetime) // for whatever is still on its way
	s.array.close()
	s.checkKeys()
	s.fail(s.model.checkCache(wholeDisk))
	s.model.losePower(s.random)
	s.fail(s.model.checkCache(wholeDisk))
}

func (s *schedule) startWork() {
	s.startWorkers(func(ctx context.Context, w *worker) { w.run(ctx) })
}

func (s *schedule) startWorkers(work func(context.Context, *worker)) {
	ctx, stop := context.WithCancel(s.host.alive)
	idle := make(chan struct{})
	s.stopWork, s.idle = stop, idle
	var running sync.WaitGroup
	for id := range workers {
		w := &worker{host: s.host, id: id, random: rand.New(rand.NewPCG(s.random.Uint64(), 0))}
		running.Go(func() { work(ctx, w) })
	}
	go func() {
		running.Wait()
		close(idle)
	}()
}

func (s *schedule) awaitIdle() {
	select {
	case <-s.idle:
	case <-s.sound.Done():
	case <-time.After(patience):
		s.fail(errStuck)
	}
}

// finishWork lets the calls that wait end, and then some more run. A write that lands late must find a newer one.
func (s *schedule) finishWork() {
	s.stopWork()
	s.activateRegisteredPorts()
	s.awaitIdle()
	if s.sound.Err() != nil {
		return
	}
	s.startWork()
	ctxtime.Sleep(s.sound, 2*time.Second)
	s.stopWork()
	s.awaitIdle()
}

// useOnceMore shows that the disk works with all paths back.
func (s *schedule) useOnceMore() {
	if s.sound.Err() != nil {
		return
	}
	s.startWorkers(func(_ context.Context, w *worker) {
		w.writePlainly(w.alignedSpan())
		w.flush()
		w.read(span{w.id * volatile.Size / workers, volatile.Size / workers})
	})
	s.awaitIdle()
}

// restart replaces the host's process.
func (s *schedule) restart(kill bool) {
	info, clean := s.host.disk.Info(), false
	if kill {
		s.host.kill()
	} else {
		clean = s.host.handOver()
	}
	<-s.idle
	s.log.event("  the host has ended; clean: %t", clean)
	time.Sleep(upTo(s.random, pick(s.random, time.Millisecond, time.Second)))
	s.model.forgive()
	s.counts.takeovers.Add(1)
	s.host = takeOver(s.world, info, clean)
	s.startWork()
}

// mend ends all faults. It leaves the access states, unless nobody else can change them.
func (s *schedule) mend() {
	s.log.event("the faults end")
	s.array.clearTraps()
	s.net.mendAll()
	s.array.moveLastPath(false)
	s.addAll(0)
	if s.ALUA == explicit && s.preempted.Load() { // a fenced host cannot activate a port, so the other host does
		s.stored.SetAccess(s.array.group(0), scsi.AccessOptimized)
	}
	s.noteService()
}

// awaitPaths waits until the host has logged in on every path again, and found the disk there.
func (s *schedule) awaitPaths() {
	if s.NoMultichannel && s.Topology != ownIDs { // one path at a time
		return
	}
	deadline := time.Now().Add(patience)
	for i, r := range s.host.routes {
		for s.sound.Err() == nil && (r.nexus.Channels() == 0 || !s.cluster && s.active(i) && !r.path.Status().Ready) {
			if time.Now().After(deadline) {
				s.fail(fmt.Errorf("%w: path %d has %d channels, and %+v", errNoReturn, i, r.nexus.Channels(), r.path.Status()))
			}
			time.Sleep(500 * time.Millisecond)
			if r.nexus.Channels() > 0 && !s.cluster { // if the target has reported no change, a request starts the check
				_, _ = s.host.disk.ReadAt(make([]byte, volatile.BlockSize), 0) // the last reads judge the data
			}
		}
	}
}

// active reports whether the port of a path serves the disk.
func (s *schedule) active(path int) bool {
	state := s.stored.Access(s.array.group(s.portOf(path)))
	return state == scsi.AccessOptimized || state == scsi.AccessNonOptimized
}

// noteService follows each change of the access states, and of where the paths lead.
func (s *schedule) noteService() {
	served, activates := false, s.ALUA == explicit && len(s.host.disk.Paths()) > 1
	for i, r := range s.host.routes {
		moved := s.array.moved && i == s.Paths-1
		served = served || !r.drained.Load() && !moved && (activates || s.active(i))
	}
	if wasServed := s.unserved.Load()%2 == 0; served != wasServed {
		s.unserved.Add(1)
	}
}
