package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	scsidisk "github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/reservation/ondisk"
)

// confirmTime is our choice: how long a reservation command waits for paths that have just come up to be checked.
const confirmTime = 2 * time.Second

// reservationOf subjects the logins of a disk's paths to its registration. It takes no lock.
func (m *managedSession) reservationOf(d *user.Disk) *ondisk.Disk {
	return ondisk.New(d.Disk, reservation.StoreIn(string(m.dir)), func(own *scsidisk.Path) reservation.Path {
		p := d.PathOf(own)
		id, _, _ := p.PortIDs() // the path has been planned with them
		return reservation.Path{
			Name: m.record.Name, Address: fmt.Sprintf("%s from %s", p.Address, p.LocalPort()),
			Unit: reservation.UnitOf(id.String(), uint64(p.IOCGUID), uint64(p.IDExt), own.LUN()),
		}
	})
}

// runReservation runs [api.OpReservation]. A fencing is urgent, so it waits for no other request.
func (s *server) runReservation(ctx context.Context, r *api.Request) api.Response {
	if r.Reservation == nil || len(r.LUNs) != 1 {
		return respondError(errors.New("a reservation request needs an action and one LUN"))
	}
	if err := s.retryTakeOverOf(ctx, r.Name); err != nil {
		return respondError(err)
	}
	m := s.byName(r.Name)
	if m == nil {
		return respondError(errNotAttached(r.Name))
	}
	d := m.diskAt(r.LUNs[0])
	if d == nil || d.lun.Info().WWID != r.Reservation.WWID {
		return respondError(backend.NotAttached(fmt.Sprintf("LUN %d of %s", r.LUNs[0], r.Name)))
	}
	m.settle(ctx)
	d.confirmBriefly(ctx)
	if err := d.lun.Err(); err != nil {
		return respondError(err)
	}
	request := convert.DecodeReservationRequest(*r.Reservation)
	status, err := m.reservationOf(d.lun).Run(ctx, request)
	if request.Action != reservation.Show {
		m.log.Info().Err(err).Uint64("lun", d.number()).Str("action", r.Reservation.Action).Msg("ran a reservation command")
		d.confirmBriefly(ctx) // so that status shows the paths as they now are
	}
	if err != nil {
		return respondError(err)
	}
	return api.Response{Reservation: new(convert.EncodeReservationStatus(status))}
}

// confirmBriefly checks the paths that are up. It gives up soon, since a reservation may be holding that back.
func (d *disk) confirmBriefly(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, confirmTime)
	defer cancel()
	_ = d.lun.Confirm(ctx) // what lasts of a failure shows in the disk's condition
}
