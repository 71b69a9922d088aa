package simulation

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const (
	// moveTime is the longest that a read or a flush may wait when a path dies.
	moveTime = 2 * time.Second
	// instant is far below any timer of the recovery.
	instant = 50 * time.Millisecond
)

// within fails the schedule if a call takes longer than limit.
func (w *worker) within(limit time.Duration, what string, call func()) {
	start := time.Now()
	call()
	if took := time.Since(start); took > limit {
		w.fail(fmt.Errorf("%s has taken %v", what, took))
	}
}

// keepToItself has worker 0 write all the time, so that it has a write in doubt. The others use other blocks.
// The last of them writes too, but only while the path is known to be down.
func (w *worker) keepToItself(ctx context.Context, dead *nexus.Nexus) {
	own := span{ownStart + w.id*ownSize, volatile.BlockSize}
	for ctx.Err() == nil {
		switch state, _ := dead.State(); {
		case w.id == 0:
			w.writePlainly(own)
		case w.id == 1:
			w.within(moveTime, "a read", func() { w.read(own) })
		case w.id == 2:
			w.within(moveTime, "a flush", w.flush)
		case state == nexus.Paused:
			w.within(instant, "a write beside one in doubt", func() { w.writePlainly(own) })
		}
		ctxtime.Sleep(ctx, upTo(w.random, 300*time.Millisecond))
	}
}

func TestOnlyWritesInDoubtWaitForTheFence(t *testing.T) {
	const runs = 40
	var c counts
	for seed := range uint64(runs) {
		sc := lio
		if seed%2 == 1 {
			sc = scst
		}
		story, verdict := play(t, seed, sc, &c, func(s *schedule) {
			s.Paths, s.ALUA, s.NoMultichannel, s.QueueDepth = max(s.Paths, 2), implicit, false, 2*workers
			s.Limit = 0
			s.array = newArray(s.world)
			defer s.array.close()
			s.host = logIn(s.world)
			s.awaitPaths()
			path := s.random.IntN(s.Paths)
			s.startWorkers(func(ctx context.Context, w *worker) { w.keepToItself(ctx, w.routes[path].nexus) })
			time.Sleep(upTo(s.random, time.Second))
			s.holdPacketsOfWrite(path)
			time.Sleep(2 * lifetime)
			s.stopWork()
			s.awaitIdle()
			s.host.close()
			<-s.idle
		})
		check.That(t, verdict == nil, "seed %d: %v\n%s", seed, verdict, story)
	}
	check.That(t, c.longWrites.Load() > runs/2, "only %d writes have waited for the fence", c.longWrites.Load())
}

// The target takes one login at a time, so two ports on standby could hand it to each other for ever.
func TestEachPathGetsItsTurnWithoutFurtherChannels(t *testing.T) {
	for seed := range uint64(4) {
		story, verdict := play(t, seed, lio, new(counts), func(s *schedule) {
			s.Paths, s.Topology, s.ALUA, s.NoMultichannel, s.Limit = 3, sameIDs, implicit, true, 0
			s.array = newArray(s.world)
			defer s.array.close()
			s.host = logIn(s.world)
			defer s.host.close()
			for _, active := range slices.Concat(s.random.Perm(s.Paths), s.random.Perm(s.Paths)) {
				for port := range s.Paths {
					s.stored.SetAccess(s.array.group(port), scsi.AccessStandby)
				}
				s.stored.SetAccess(s.array.group(active), scsi.AccessOptimized)
				s.net.mendAll()
				s.net.set(active, delay(100*time.Millisecond, 100*time.Millisecond)) // so that it loses each race
				s.useOnceMore()
			}
		})
		check.That(t, verdict == nil, "seed %d: %v\n%s", seed, verdict, story)
	}
}
