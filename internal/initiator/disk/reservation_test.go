package disk_test

import (
	"testing"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const ownKey scsi.ReservationKey = 7

// reserveThrough registers one path, which takes a reservation.
func reserveThrough(t *testing.T, p *disk.Path, kind scsi.ReservationType) {
	t.Helper()
	list := scsi.ReserveParameters{Key: ownKey, ActionKey: ownKey}
	for _, action := range []uint8{scsi.ActionRegisterAndIgnore, scsi.ActionReserve} {
		cdb := scsi.ReserveOut(action, kind)
		result, err := p.DoReservation(t.Context(), disk.Command{CDB: cdb[:], Out: list.Append(nil)})
		check.That(t, err == nil && result.Status == 0, "got %+v and %v", result, err)
	}
}

func TestTheKeyShowsThatAReservationIsOursWhereTheTargetNamesNobody(t *testing.T) {
	for _, kind := range []scsi.ReservationType{scsi.WriteExclusive, scsi.WriteExclusiveRegistrantsOnly} {
		run(t, setup{}, func(t *testing.T, r *rig) {
			r.setFault(func(c *command) bool {
				fullStatus := c.CDB.Opcode() == scsi.OpReserveIn && c.CDB.ServiceAction() == scsi.ActionReadFullStatus
				return fullStatus && c.fail(scsi.IllegalRequest, scsi.InvalidField)
			})
			p := r.Paths()[0]
			reserveThrough(t, p, kind)
			for key, want := range map[scsi.ReservationKey]lunstat.Barred{
				ownKey: lunstat.BarredNothing, 0: lunstat.BarredWrites, ownKey + 1: lunstat.BarredWrites,
			} {
				r.SetKeys(func(*disk.Path) scsi.ReservationKey { return key })
				c, err := p.Examine(t.Context())
				check.NoError(t, err)
				check.Equal(t, c.Barred, want)
			}
		})
	}
}

func TestAnExcludedPathSendsReservationCommandsOnlyToItsDisk(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.LIO}}, func(t *testing.T, r *rig) {
		reserveThrough(t, r.Paths()[0], scsi.ExclusiveAccess)
		excluded, cdb := r.Paths()[1], scsi.ReserveIn(scsi.ActionReadKeys, 16)
		excluded.PrepareAgain()
		readKeys := disk.Command{CDB: cdb[:], In: make([]byte, 16)}
		_, err := excluded.Do(t.Context(), readKeys)
		check.ErrorHas(t, err, "RESERVATION CONFLICT")
		result, err := excluded.DoReservation(t.Context(), readKeys)
		check.That(t, err == nil && result.Status == 0 && readKeys.In[15] == byte(ownKey), "got %+v and %v", result, err)

		r.served[0].Rename()
		r.received(0)
		_, err = excluded.DoReservation(t.Context(), readKeys)
		check.ErrorIs(t, err, disk.ErrPathDown)
		check.Equal(t, len(r.received(scsi.OpReserveIn)), 0)
	})
}
