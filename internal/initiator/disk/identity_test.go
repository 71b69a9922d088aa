package disk_test

import (
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// withTwin gives the second port a clone, which passes for the disk until it is renamed.
func withTwin(s setup) setup {
	s.secondPort = func(t *testing.T, r *rig) []*target.Disk {
		r.served = append(r.served, clone(diskSize, blockSize)(t, r.served[0]))
		return r.served[1:]
	}
	return s
}

// swapAt puts another disk in the place of d at the next such command, which gets the unit attention.
func (r *rig) swapAt(op scsi.Opcode, d *target.Disk) {
	r.setFault(once(op, func(c *command) bool {
		d.Rename()
		return c.fail(scsi.UnitAttention, scsi.LUNsChanged)
	}))
}

// logInAgain returns once a path has a new link. It sends no command.
func (r *rig) logInAgain(port int) {
	r.nexuses[port].Disconnect(errTest)
	_, err := r.nexuses[port].Await(r.t.Context())
	check.NoError(r.t, err)
}

func TestADrainFlushesOnlyItsOwnDisk(t *testing.T) {
	for name, tc := range map[string]struct {
		change  func(*rig)
		flushes int
	}{
		"the same disk after a login": {func(r *rig) { r.logInAgain(1) }, 2},
		"another disk after a login": {func(r *rig) {
			r.served[1].Rename()
			r.logInAgain(1)
		}, 0},
		"another disk that the flush is told of": {func(r *rig) { r.swapAt(scsi.OpSyncCache10, r.served[1]) }, 1},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, withTwin(setup{}), func(t *testing.T, r *rig) {
				first, second := r.Paths()[0], r.Paths()[1]
				check.NoError(t, first.Drain(t.Context()))
				r.writeMany(r.Disk, 1)
				first.Undrain()
				check.Equal(t, r.byPort(scsi.OpWrite10), [2]int{0, 1})

				tc.change(r)
				check.NoError(t, second.Drain(t.Context()))
				check.Equal(t, r.byPort(scsi.OpSyncCache10), [2]int{0, tc.flushes})

				if second.Status().Problem != nil { // the write is still unflushed, so a power-on loses it
					r.RemovePath(second)
					r.nexuses[0].NoteSense(scsi.LUN{}, scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOn})
					check.ErrorHas(t, r.Sync(), "lost an earlier write")
				}
			})
		})
	}
}

func TestAnotherPathFlushesTheWritesOfOneThatHasChanged(t *testing.T) {
	run(t, withTwin(setup{}), func(t *testing.T, r *rig) {
		r.writeMany(r.Disk, 1)
		check.NoError(t, r.Sync())
		check.NoError(t, r.Paths()[0].Drain(t.Context()))
		r.writeMany(r.Disk, 1)
		r.Paths()[0].Undrain()
		r.served[1].Rename()
		r.logInAgain(1)
		r.received(0)
		check.NoError(t, r.Paths()[1].Drain(t.Context()))
		check.NoError(t, r.Sync())
		check.Equal(t, r.byPort(scsi.OpSyncCache10), [2]int{1, 0})
	})
}

func TestABarrierIsNotRepeatedOnAnotherDisk(t *testing.T) {
	s := setup{target: target.Config{Emulate: target.SCST}, disk: disk.Config{Policy: disk.Failover}}
	run(t, withTwin(s), func(t *testing.T, r *rig) {
		_, done := r.holdWrite(heldFor)
		r.swapAt(scsi.OpLogSelect, r.served[1])
		r.cut(0)
		time.Sleep(time.Minute)
		check.Equal(t, r.byPort(scsi.OpLogSelect), [2]int{0, 1})
		r.cut()
		check.NoError(t, (<-done).err)
	})
}

func TestAnActivationIsNotRepeatedOnAnotherDisk(t *testing.T) {
	s := setup{target: lio, options: target.DiskOptions{ActivePassive: true}, disk: disk.Config{Activate: true}}
	s.before = func(r *rig) { r.served[0].SetAccess(2, scsi.AccessStandby) }
	run(t, s, func(t *testing.T, r *rig) {
		r.swapAt(scsi.OpMaintenanceOut, r.served[0])
		r.cut(0)
		done := start(func() error { return read(r.Disk, 0) })
		time.Sleep(time.Minute)
		check.Equal(t, r.byPort(scsi.OpMaintenanceOut), [2]int{0, 1})
		r.cut()
		check.ErrorIs(t, (<-done).err, disk.ErrChanged)
	})
}

func TestExamineStopsAtAnotherDisk(t *testing.T) {
	run(t, withTwin(setup{}), func(t *testing.T, r *rig) {
		r.served[1].Rename()
		_, err := r.Paths()[1].Examine(t.Context())
		check.NoError(t, err)
		check.ErrorIs(t, r.Paths()[1].Status().Problem, disk.ErrChanged)
		check.Equal(t, len(r.received(scsi.OpReserveIn)), 0)
	})
}
