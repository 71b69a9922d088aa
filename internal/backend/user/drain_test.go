package user_test

import (
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

func (p *port) selects(path backend.Path) bool { return path.HasPort(p.address) }

func TestDrainUnderWritesOnATargetWithoutABarrier(t *testing.T) {
	a := newArray(t, 2)
	s := a.open(a.recovery())
	d := s.Disks[0]
	w := startWriters(t, d)
	for round := range 4 {
		from, to := round%2, 1-round%2
		awaitWrites(t, d, from, to)
		check.NoError(t, s.CanDrain(t.Context(), a.ports[from].selects, s.Disks))
		check.Equal(t, states(s.Attachment()), "running running")
		a.drain(a.ports[from])
		check.NoError(t, s.ApplyDrains(t.Context(), s.Disks, false))
		check.Equal(t, s.Attachment().Address, a.ports[to].address)
		drained := d.IO()[from]
		awaitWrites(t, d, to)
		check.Equal(t, d.IO()[from], drained)
		a.drain()
		check.NoError(t, s.ApplyDrains(t.Context(), s.Disks, false))
	}
	w.finish(t, a.contents)
	check.Equal(t, s.Attachment().Reconnects, 0)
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
		"has changed": func(a *array) {
			other, _ := testbed.Disk(a.t, 1<<20, target.DiskOptions{BlockSize: 512})
			a.addPort(other)
		},
	} {
		t.Run(want, func(t *testing.T) {
			a := newArray(t, 1)
			spoil(a)
			s := a.open(a.recovery())
			check.ErrorHas(t, s.CanDrain(t.Context(), a.ports[0].selects, s.Disks), want)
			a.drain(a.ports[0])
			err := s.ApplyDrains(t.Context(), s.Disks, false)
			check.ErrorHas(t, err, want)
			check.Equal(t, errcode.Of(err), errcode.InUse)
			_, err = s.Disks[0].WriteAt(make([]byte, 512), 0)
			check.NoError(t, err)
			check.Equal(t, s.Attachment().Address, a.ports[0].address)
			check.Equal(t, s.Attachment().Reconnects, 0)
		})
	}
}

func TestLastSoundPathCannotBeDrained(t *testing.T) {
	a := newArray(t, 2)
	s := a.open(a.recovery())
	check.NoError(t, s.CanDrain(t.Context(), a.ports[1].selects, s.Disks))
	a.ports[0].losesLargeIn.Store(true)
	check.ErrorHas(t, s.CanDrain(t.Context(), a.ports[1].selects, s.Disks), "no other path works")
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
	successor := a.backend.Resume(nexus, []session.Info{s.Disks[0].Info()}, []uint64{0}, a.recovery())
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
	check.NoError(t, s.ApplyDrains(t.Context(), s.Disks, true))
	waiting := s.Attachment()
	check.Equal(t, waiting.State+", "+states(waiting), "paused, drained")
	wantText(t, waiting.Reason, "drained")
	a.drain()
	_, err := s.Disks[0].WriteAt(make([]byte, 512), 0)
	check.NoError(t, err)
}
