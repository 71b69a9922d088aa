package session_test

import (
	"slices"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// conflict answers some operations with RESERVATION CONFLICT.
func conflict(ops ...scsi.Opcode) fault {
	return func(c *command) bool {
		return slices.Contains(ops, c.CDB.Opcode()) && c.respond(srp.Rsp{Status: scsi.ReservationConflict})
	}
}

func wantConflict(t *testing.T, err error) {
	t.Helper()
	check.Equal(t, scsi.Status(check.ErrorAs[*session.CommandError](t, err).Status), scsi.ReservationConflict)
}

func readBlock(lun *session.LUN) error {
	_, err := lun.ReadAt(make([]byte, 512), 0)
	return err
}

func TestADiskWhoseModePagesAreReservedGetsSafeDefaults(t *testing.T) {
	for _, recovers := range []bool{false, true} {
		run(t, setup{fault: conflict(scsi.OpModeSense6), recovers: recovers}, func(t *testing.T, r *rig) {
			_, err := r.lun.WriteAtFUA(block, 0)
			check.NoError(t, err)
			check.DeepEqual(t, opcodes(r.received()), []scsi.Opcode{scsi.OpWrite10, scsi.OpSyncCache10})

			r.setFault(nil)
			check.NoError(t, r.lun.Refresh(t.Context()))
			r.received()
			_, err = r.lun.WriteAtFUA(block, 0)
			check.NoError(t, err)
			check.DeepEqual(t, opcodes(r.received()), []scsi.Opcode{scsi.OpWrite10})
		})
	}
}

func TestAReservationDoesNotMakeADiskWritable(t *testing.T) {
	run(t, setup{disk: target.DiskOptions{ReadOnly: true}}, func(t *testing.T, r *rig) {
		r.setFault(conflict(scsi.OpModeSense6))
		check.NoError(t, r.lun.Refresh(t.Context()))
		check.Equal(t, r.lun.Info().ReadOnly, true)
	})
}

func TestAReservedDiskIsFencedBeforeItsFirstIO(t *testing.T) {
	run(t, setup{fault: conflict(scsi.OpTestUnitReady), recovers: true}, func(t *testing.T, r *rig) {
		r.setFault(nil)
		check.NoError(t, r.read(512))
		check.Equal(t, r.received()[0].Ordered, true)
	})
}

// The predecessor's write is still held when the reservation ends.
func TestAReservedDiskIsReadButNotWrittenUntilItIsFenced(t *testing.T) {
	runFence(t, target.Config{}, nil, func(t *testing.T, r *fenceRig) {
		s, lun := r.open(session.Config{}, r.recovery(false))
		done := r.holdWrite(lun, heldFor)
		check.NoError(t, s.Close())
		<-done

		r.change(func() { r.fault = conflict(scsi.OpTestUnitReady, scsi.OpModeSense6) })
		_, lun = r.open(session.Config{}, r.recovery(false))
		check.NoError(t, readBlock(lun))
		for _, start := range []bool{false, true} {
			_, err := transfer(lun, aio.Request{Data: newer, Write: true}, start)
			wantConflict(t, err)
		}
		r.change(func() { r.fault = nil })
		r.wantNewerToStay(lun)
		check.Equal(t, len(r.told()), 0)
	})
}

func TestAReservationPostponesTheFenceOfALostWrite(t *testing.T) {
	for _, op := range []scsi.Opcode{scsi.OpTestUnitReady, scsi.OpModeSense6} {
		runFence(t, target.Config{}, nil, func(t *testing.T, r *fenceRig) {
			_, lun := r.open(session.Config{}, r.recovery(true))
			done := r.holdWrite(lun, heldFor)
			r.change(func() { r.fault = conflict(op) })
			r.reset()
			wantConflict(t, <-done)
			check.NoError(t, readBlock(lun))
			r.change(func() { r.fault = nil })
			r.wantNewerToStay(lun)
			check.Equal(t, r.resets(), 0)
		})
	}
}

var otherHost = login.Identity{GUID: 7}

// reserveAs makes a persistent reservation, on a further channel of an initiator.
func reserveAs(t *testing.T, b *testbed.Bed, id login.Identity, kind scsi.ReservationType) (release func()) {
	key := scsi.ReservationKey(id.GUID)
	conn, err := login.Dial(t.Context(), b.Initiator.CM(), id, testbed.Entry, login.Config{Multichannel: true})
	check.NoError(t, err)
	statuses := make(chan scsi.Status, 1)
	conn.Receive(func(iu []byte) {
		var rsp srp.Rsp
		if rsp.Parse(iu) == nil {
			statuses <- rsp.Status
		}
	})
	send := func(action uint8) {
		parameters := scsi.ReserveParameters{Key: key, ActionKey: key}
		region, err := conn.Register(parameters.Append(nil), connection.RemoteRead)
		check.NoError(t, err)
		cmd := srp.Cmd{
			CDB: scsi.ReserveOut(action, kind), Out: true, Format: srp.FormatDirect, Buffers: []ib.RETH{ib.RETH(region)},
		}
		check.NoError(t, conn.Send(cmd.Append(nil), nil))
		check.Equal(t, <-statuses, scsi.Good)
	}
	send(scsi.ActionRegisterAndIgnore)
	send(scsi.ActionReserve)
	return func() { send(scsi.ActionRelease) }
}

func TestADiskWorksOnceAnotherHostReleasesIt(t *testing.T) {
	for _, kind := range []scsi.ReservationType{scsi.WriteExclusive, scsi.ExclusiveAccess} {
		runFence(t, target.Config{Vendor: "ACME"}, nil, func(t *testing.T, r *fenceRig) {
			release := reserveAs(t, r.bed, otherHost, kind)
			_, lun := r.open(session.Config{}, r.recovery(false))
			check.Equal(t, readBlock(lun) == nil, kind.AdmitsReaders())
			wantConflict(t, <-startWrite(lun))
			release()
			r.wantNewerToStay(lun)
		})
	}
}
