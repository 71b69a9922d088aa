package disk_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

var lio = target.Config{Emulate: target.LIO}

// wantOnlyOn gives I/O time to follow a change, and checks that it then uses one port.
func (r *rig) wantOnlyOn(d *disk.Disk, port int) {
	r.t.Helper()
	r.writeMany(d, 4)
	testbed.Settle()
	r.writeMany(d, 4)
	r.received(0)
	r.writeMany(d, 10)
	var want [2]int
	want[port] = 10
	check.Equal(r.t, r.byPort(scsi.OpWrite10), want)
}

func TestEachLUNFollowsItsOwnPort(t *testing.T) {
	for _, worse := range []scsi.AccessState{
		scsi.AccessNonOptimized, scsi.AccessStandby, scsi.AccessUnavailable, scsi.AccessTransitioning, scsi.AccessOffline,
	} {
		run(t, setup{target: lio, luns: 2}, func(t *testing.T, r *rig) {
			for swap := range 3 {
				for lun, served := range r.served {
					active := uint16((lun + swap) % 2)
					served.SetAccess(1+active, scsi.AccessOptimized)
					served.SetAccess(2-active, worse)
				}
				for lun, d := range r.disks {
					active := (lun + swap) % 2
					r.wantOnlyOn(d, active)
					check.Equal(t, *d.Paths()[1-active].Status().Access, worse)
				}
			}
			check.Equal(t, r.reconnects(), 0)
		})
	}
}

// Linux's target tells only the port that has changed, and that has no I/O to report it on.
func TestAPortThatBecomesOptimizedIsFound(t *testing.T) {
	before := func(r *rig) { r.served[0].SetAccess(2, scsi.AccessStandby) }
	run(t, setup{target: lio, before: before}, func(t *testing.T, r *rig) {
		r.served[0].SetAccess(2, scsi.AccessOptimized)
		time.Sleep(6 * time.Second)
		r.writeMany(r.Disk, 1) // which starts the check
		r.received(0)
		r.writeMany(r.Disk, 1)
		r.received(0)
		r.writeMany(r.Disk, 10)
		check.Equal(t, r.byPort(scsi.OpWrite10), [2]int{5, 5})
	})
}

func TestAStandbyPortIsActivatedOnlyWhenNoOtherWillDo(t *testing.T) {
	s := setup{target: lio, options: target.DiskOptions{ActivePassive: true}, disk: disk.Config{Activate: true}}
	s.before = func(r *rig) { r.served[0].SetAccess(2, scsi.AccessStandby) }
	run(t, s, func(t *testing.T, r *rig) {
		r.served[0].SetAccess(1, scsi.AccessStandby) // an operator swaps the ports, in two steps
		done := start(func() error { return write(r.Disk, newer, 0) })
		time.Sleep(3 * time.Second)
		r.served[0].SetAccess(2, scsi.AccessOptimized)
		check.NoError(t, (<-done).err)
		check.Equal(t, len(r.received(scsi.OpMaintenanceOut)), 0)

		r.cut(1)
		result := <-start(func() error { return read(r.Disk, 0) })
		check.That(t, result.err == nil && result.took < 4*time.Second, "got %+v", result)
		check.Equal(t, r.served[0].Access(1), scsi.AccessOptimized)
	})
}

func TestWithNoActivePortIOWaitsForTheLimit(t *testing.T) {
	run(t, setup{recovery: nexus.Recovery{Limit: 5 * time.Minute}}, func(t *testing.T, r *rig) {
		r.served[0].SetAccess(1, scsi.AccessStandby)
		r.served[0].SetAccess(2, scsi.AccessUnavailable)
		result := <-start(func() error { return read(r.Disk, 0) })
		check.That(t, errors.Is(result.err, disk.ErrStandby) && result.took.Round(time.Minute) == 5*time.Minute,
			"got %+v", result)
		check.ErrorIs(t, r.Confirm(t.Context()), disk.ErrStandby)
	})
}

func refuseFurtherChannels(req *srp.LoginReq) *connection.RejectError {
	if req.Multichannel {
		return target.Refusal(req, srp.RejectMultichannelUnsupported)
	}
	return nil
}

func TestWithoutFurtherChannelsAPathThatFailsItsCheckGivesWay(t *testing.T) {
	run(t, setup{target: target.Config{Screen: refuseFurtherChannels}}, func(t *testing.T, r *rig) {
		time.Sleep(time.Minute)
		r.SetPrepare(func(_ context.Context, p *disk.Path) error {
			if p == r.Paths()[0] {
				return errTest
			}
			return nil
		})
		r.Paths()[0].PrepareAgain()
		select {
		case result := <-start(func() error { return read(r.Disk, 0) }):
			check.NoError(t, result.err)
		case <-time.After(time.Minute):
			t.Fatal("the read still waits")
		}
		r.wantOnlyOn(r.Disk, 1)
	})
}

func TestWithoutFurtherChannelsAStandbyPortGivesWay(t *testing.T) {
	run(t, setup{target: target.Config{Screen: refuseFurtherChannels}}, func(_ *testing.T, r *rig) {
		time.Sleep(time.Minute)
		r.wantOnlyOn(r.Disk, 0)
		r.served[0].SetAccess(1, scsi.AccessStandby)
		r.wantOnlyOn(r.Disk, 1)
	})
}

func TestAWaitOnStandbyLeavesTimeForABusyAnswer(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.RemovePath(r.Paths()[1])
		standby := func(c *command) bool {
			return c.CDB.Opcode() == scsi.OpRead10 && c.fail(scsi.NotReady, scsi.ALUAStandby)
		}
		r.setFault(standby)
		check.ErrorIs(t, read(r.Disk, 0), disk.ErrStandby)
		left := len(r.received(scsi.OpRead10))
		r.setFault(func(c *command) bool {
			if c.CDB.Opcode() != scsi.OpRead10 {
				return false
			}
			left--
			return left > 0 && standby(c) || left == 0 && c.respond(srp.Rsp{Status: scsi.Busy})
		})
		check.NoError(t, read(r.Disk, 0))
	})
}
