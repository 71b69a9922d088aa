package user_test

import (
	"bytes"
	"context"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

func disksOf(s *user.Session) []session.Info { return []session.Info{s.Disks[0].Info()} }

func (p *port) selects(path backend.Path) bool { return path.HasPort(p.address) }

func TestDrainUnderWritesOnATargetWithoutABarrier(t *testing.T) {
	const writers, size = 8, 8 << 10
	a := newArray(t, 2)
	ro := a.recovery()
	var recorded []int
	ro.Moved = func(active int) error {
		recorded = append(recorded, active)
		return nil
	}
	s := a.open(ro)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var writes atomic.Int64
	var group errgroup.Group
	last := make([][]byte, writers)
	for i := range writers {
		group.Go(func() (err error) {
			for err == nil && (ctx.Err() == nil || last[i] == nil) {
				last[i] = testbed.Random(size)
				_, err = s.Disks[0].WriteAt(last[i], int64(i*size))
				writes.Add(1)
			}
			return err
		})
	}
	for round := range 4 {
		before := writes.Load()
		await(t, "writes", func() bool { return writes.Load() > before+2*writers })
		from, to := a.ports[round%2], a.ports[1-round%2]
		check.NoError(t, s.CanDrain(t.Context(), from.selects, disksOf(s)))
		check.Equal(t, s.Attachment().Address, from.address)
		a.drain(from)
		check.NoError(t, s.ApplyDrains(t.Context(), disksOf(s), false))
		check.Equal(t, s.Attachment().Address, to.address)
		a.drain()
	}
	stop()
	check.NoError(t, group.Wait())
	check.That(t, bytes.HasPrefix(a.contents(), bytes.Join(last, nil)), "a write was lost")
	check.DeepEqual(t, recorded, []int{1, 0, 1, 0})
	check.Equal(t, s.Stats().Reconnects, 0)
}

func TestDrainIsRefusedUnlessAnotherPathServesTheDisk(t *testing.T) {
	for want, spoil := range map[string]func(*array){
		"the session has none": func(*array) {},
		"no ACL":               func(a *array) { a.addPort(a.disk).refuse(srp.RejectChannelLimit) },
		"are lost":             func(a *array) { a.addPort(a.disk).losesLargeIn.Store(true) },
		"standby": func(a *array) {
			a.addPort(a.disk)
			a.disk.SetAccess(2, scsi.AccessStandby)
		},
		"it is the disk": func(a *array) {
			other, _ := testbed.Disk(a.t, 1<<20, target.DiskOptions{BlockSize: 512})
			a.addPort(other)
		},
	} {
		t.Run(want, func(t *testing.T) {
			a := newArray(t, 1)
			spoil(a)
			s := a.open(a.recovery())
			check.ErrorHas(t, s.CanDrain(t.Context(), a.ports[0].selects, disksOf(s)), want)
			a.drain(a.ports[0])
			err := s.ApplyDrains(t.Context(), disksOf(s), false)
			check.ErrorHas(t, err, want)
			check.Equal(t, errcode.Of(err), errcode.InUse)
			_, err = s.Disks[0].WriteAt(make([]byte, 512), 0)
			check.NoError(t, err)
			check.Equal(t, s.Attachment().Address, a.ports[0].address)
			check.Equal(t, s.Stats().Reconnects, 0)
		})
	}
}

func TestSpareOfAStalledSessionCannotBeDrained(t *testing.T) {
	a := newArray(t, 2)
	s := a.open(a.recovery())
	check.NoError(t, s.CanDrain(t.Context(), a.ports[1].selects, disksOf(s)))
	a.ports[0].losesLargeIn.Store(true)
	s.CheckPaths(t.Context())
	check.ErrorHas(t, s.CanDrain(t.Context(), a.ports[1].selects, disksOf(s)), "no other path works")
}

func TestDrainedPathIsNeverUsed(t *testing.T) {
	a := newArray(t, 2)
	drained, other := a.ports[0], a.ports[1]
	a.drain(drained)
	s := a.open(a.recovery())
	s.CheckPaths(t.Context())
	check.Equal(t, states(s.Attachment()), "drained running")
	check.That(t, s.Nexus().First, "the drain has cost the exports their bare names")

	awaitRefusals := func() {
		tried := other.logins.Load()
		await(t, "refusals", func() bool { return other.logins.Load() > tried+8 }) // longer than a head start
	}
	other.refuse(srp.RejectInsufficientResources)
	other.disconnect()
	awaitRefusals()
	check.Equal(t, states(s.Attachment()), "drained paused")

	nexus := s.Nexus()
	nexus.Active = 0 // as if the predecessor had died before it moved
	_ = s.Close()    // the target has ended the channel
	successor := a.backend.Resume(nexus, disksOf(s), []uint64{0}, a.recovery())
	defer successor.Close()
	awaitRefusals()
	check.Equal(t, states(successor.Attachment()), "drained refused")
	check.Equal(t, drained.logins.Load(), 0)

	a.drain()
	awaitStates(t, successor, "running refused")
}

func TestForcedDrainMakesIOWait(t *testing.T) {
	a := newArray(t, 1)
	s := a.open(a.recovery())
	a.drain(a.ports[0])
	check.NoError(t, s.ApplyDrains(t.Context(), disksOf(s), true))
	waiting := s.Attachment()
	check.Equal(t, waiting.State+", "+states(waiting), "paused, drained")
	wantText(t, waiting.Reason, "drained")
	a.drain()
	_, err := s.Disks[0].WriteAt(make([]byte, 512), 0)
	check.NoError(t, err)
}
