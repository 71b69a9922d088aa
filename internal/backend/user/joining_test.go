package user_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

func (a *array) newDisk() (*target.Disk, func() []byte) {
	return testbed.Disk(a.t, 1<<20, target.DiskOptions{BlockSize: 512})
}

// wantSessions logs in, and expects that many sessions and no failure.
func (a *array) wantSessions(n int) []*user.Session {
	a.t.Helper()
	sessions, failures := a.login(a.recovery())
	check.NoError(a.t, errors.Join(failures...))
	check.Equal(a.t, len(sessions), n)
	return sessions
}

func (a *array) wantWritesOnBothPaths(d *user.Disk, contents func() []byte) {
	a.t.Helper()
	w := startWriters(a.t, d)
	awaitWrites(a.t, d, 0, 1)
	w.finish(a.t, contents)
}

func TestServicesOfOneControllerAreJoined(t *testing.T) {
	a := newArray(t, 1)
	extra, _ := a.newDisk()
	a.addService(testbed.Entry.IOCGUID, a.disk, extra)
	s := a.open(a.recovery())
	check.Equal(t, len(s.Disks), 2)
	a.wantWritesOnBothPaths(s.Disks[0], a.contents)

	found, err := s.Examine(t.Context(), s.Disks)
	check.NoError(t, err)
	check.That(t, !found.Disks[1].Gone, "a disk that one service has counts as gone")
	paths, _ := s.Disks[1].Conditions()
	check.DeepEqual(t, []backend.Fault{paths[0].Fault, paths[1].Fault}, []backend.Fault{backend.FaultGone, ""})

	a.ports[1].silent.Store(true)
	awaitStates(t, s, "running unreachable")
	found, err = s.Examine(t.Context(), s.Disks)
	check.NoError(t, err)
	check.That(t, !found.Disks[1].Gone, "a disk counts as gone because its service is down")
}

func TestEachLUNMayBeActiveOnAServiceOfItsOwn(t *testing.T) {
	a := newArray(t, 0)
	second, _ := a.newDisk()
	a.addService(testbed.Entry.IOCGUID, a.disk, second)
	a.addService(testbed.Entry.IOCGUID, a.disk, second)
	a.disk.SetAccess(2, scsi.AccessStandby)
	second.SetAccess(1, scsi.AccessUnavailable)
	s := a.wantSessions(1)[0]
	for i, d := range s.Disks {
		_, err := d.WriteAt(make([]byte, 512), 0)
		check.NoError(t, err)
		check.Equal(t, d.IO()[i].Writes, 1)
	}
	paths, best := s.Disks[0].Conditions()
	check.DeepEqual(t, paths, []backend.DiskPath{{Access: backend.AccessOptimized}, {Access: backend.AccessStandby}})
	check.Equal(t, best, backend.AccessOptimized)
}

func TestClonesOfEqualSizeStayApart(t *testing.T) {
	for name, place := range map[string]func(a *array, clone *target.Disk) (sessions int){
		"behind another controller": func(a *array, clone *target.Disk) int {
			a.addPort(a.disk)
			a.addService(testbed.Entry.IOCGUID+1, clone)
			return 2
		},
		"at another LUN of another service": func(a *array, clone *target.Disk) int {
			filler, _ := a.newDisk()
			filler.SetMapped(false)
			a.addPort(a.disk)
			a.addService(testbed.Entry.IOCGUID, filler, clone)
			return 2
		},
		"at another LUN of both joined services": func(a *array, clone *target.Disk) int {
			a.backend.Join = true
			a.addService(testbed.Entry.IOCGUID, a.disk, clone)
			a.addService(testbed.Entry.IOCGUID+1, a.disk, clone)
			return 1
		},
	} {
		t.Run(name, func(t *testing.T) {
			a := newArray(t, 0)
			clone, cloned := a.newDisk()
			clone.CloneOf(a.disk)
			before := cloned()
			var disks []*user.Disk
			for _, s := range a.wantSessions(place(a, clone)) {
				disks = append(disks, s.Disks...)
			}
			check.Equal(t, len(disks), 2)
			w := startWriters(t, disks[0])
			awaitWrites(t, disks[0], 0)
			w.finish(t, a.contents)
			check.That(t, bytes.Equal(cloned(), before), "a write has reached the clone")
		})
	}
}

func TestVouchedServicesAreJoinedAtAnyNumbers(t *testing.T) {
	a := newArray(t, 0)
	second, contents := a.newDisk()
	a.addService(testbed.Entry.IOCGUID, a.disk, second)
	a.addService(testbed.Entry.IOCGUID+1, second, a.disk)
	a.backend.Join = true
	s := a.open(a.recovery())
	check.Equal(t, len(s.Disks), 2)
	a.wantWritesOnBothPaths(s.Disks[0], a.contents)
	a.wantWritesOnBothPaths(s.Disks[1], contents)
}

func TestServiceOfAnotherSessionIsNotJoined(t *testing.T) {
	a := newArray(t, 1)
	s := a.open(a.recovery())
	taken := a.addService(testbed.Entry.IOCGUID, a.disk)
	_, own, err := s.Nexus().Paths[0].PortIDs()
	check.NoError(t, err)
	a.backend.CheckIDs = func(p backend.Path) error {
		if _, target, _ := p.PortIDs(); target != own {
			return errcode.Wrap(errcode.InUse, errors.New("the kernel has it"), "")
		}
		return nil
	}
	a.backend.Attached = func(key string) *user.Session {
		if key == s.Nexus().Key() {
			return s
		}
		return nil
	}
	targets := slices.Concat(fakehost.Parse(t, a.ports[0].address), fakehost.Parse(t, taken.address))
	nexuses, failures := a.backend.PlanLogin(t.Context(), targets, resolve.Options{})
	check.ErrorHas(t, errors.Join(failures...), "the kernel has it")
	check.That(t, len(nexuses) == 1 && len(nexuses[0].Paths)+len(nexuses[0].Awaited) == 1, "got %v", nexuses)
}

func TestClashFailsOnlyItsPath(t *testing.T) {
	a := newArray(t, 1)
	other, contents := a.newDisk()
	before := contents()
	a.addPort(other)
	s := a.open(a.recovery())
	w := startWriters(t, s.Disks[0])
	awaitWrites(t, s.Disks[0], 0)
	w.finish(t, a.contents)
	check.That(t, bytes.Equal(contents(), before), "a write has reached the other disk")
	paths, _ := s.Disks[0].Conditions()
	check.DeepEqual(t, []backend.Fault{paths[0].Fault, paths[1].Fault}, []backend.Fault{"", backend.FaultChanged})
}

func TestServicesWithoutFurtherChannelsAreJoined(t *testing.T) {
	a := newArray(t, 1)
	a.addService(testbed.Entry.IOCGUID, a.disk)
	for _, p := range a.ports {
		p.onlyFurther.Store(true)
		p.refuse(srp.RejectMultichannelUnsupported)
	}
	a.wantWritesOnBothPaths(a.open(a.recovery()).Disks[0], a.contents)
}

func TestSilentAddressesBecomePathsOnlyOfTheSameDisks(t *testing.T) {
	a := newArray(t, 2, "mad.attempts=4", "login.attempts=1")
	stranger, _ := a.newDisk()
	a.addService(testbed.Entry.IOCGUID, stranger)
	a.addService(testbed.Entry.IOCGUID, a.disk).refuse(srp.RejectInsufficientResources)
	a.ports[1].silent.Store(true)
	a.ports[2].silent.Store(true)
	ro := a.recovery()
	ro.Recall = func(ctx context.Context, s *user.Session) {
		answered, paths := a.backend.Recall(ctx, s)
		s.AddPaths(paths)
		s.NoteAnswers(answered)
	}
	sessions, failures := a.login(ro)
	check.That(t, len(sessions) == 1 && len(failures) == 3, "got %d sessions and %v", len(sessions), failures)
	s := sessions[0]
	check.Equal(t, len(s.Attachment().Awaited), 3)

	w := startWriters(t, s.Disks[0])
	for _, p := range a.ports {
		p.silent.Store(false)
		p.refuse(0)
	}
	await(t, "the answers", func() bool { return len(s.Attachment().Awaited) == 0 })
	check.Equal(t, len(s.Attachment().Paths), 3)
	awaitWrites(t, s.Disks[0], 0, 1, 2)
	w.finish(t, a.contents)
}

func TestSilentAddressIsKeptUntilAPathShowsThatTheDiskHasGrown(t *testing.T) {
	a := newArray(t, 1, "mad.attempts=4", "login.attempts=1")
	a.disk.Resize(1 << 19)
	late := a.addService(testbed.Entry.IOCGUID, a.disk)
	late.silent.Store(true)
	s := a.open(a.recovery())
	a.ports[0].silent.Store(true)
	await(t, "the loss", func() bool { return s.Attachment().State != backend.Running })
	a.disk.Resize(1 << 20)
	late.silent.Store(false)
	before := late.logins.Load()
	await(t, "a look at the disk", func() bool {
		answered, paths := a.backend.Recall(t.Context(), s)
		check.That(t, len(answered) == 0 && len(paths.Paths) == 1, "got %q and %v", answered, paths)
		return late.logins.Load() > before
	})

	a.ports[0].silent.Store(false)
	awaitStates(t, s, "running")
	await(t, "the join", func() bool {
		_, paths := a.backend.Recall(t.Context(), s)
		return len(paths.Paths) == 2
	})
}
