package disk

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

// Our choices, for the first buffer of each answer.
const (
	reservationLen = 64
	fullStatusLen  = 512
)

// sighting is a reservation as a path first met it on one link.
type sighting struct {
	scsi.Reservation
	link *nexus.Link
	// at is the disk's age then. The reservation has judged all later commands.
	at time.Duration
	// listed says that the target names the path's I_T nexus among those that the reservation admits.
	listed bool
}

// barred returns what another host's reservation keeps the path from.
// modeHidden says that MODE SENSE has just met a conflict.
//
// No command that changes nothing shows whether a write would pass. So a reservation
// that admits readers counts as another's, unless the target lists our nexus or has taken a write since.
func (p *Path) barred(ctx context.Context, u unit, modeHidden bool) (lunstat.Barred, error) {
	var now scsi.Reservation
	err := u.report(ctx, scsi.ReserveIn(scsi.ActionReadReservation, reservationLen), now.Parse)
	switch {
	case reserved(err): // by the older RESERVE, which admits nobody else
		return lunstat.BarredAll, nil
	case err != nil && !refused(err):
		return lunstat.BarredNothing, err
	case !now.Type.AdmitsReaders() && modeHidden:
		return lunstat.BarredAll, nil
	case !now.Type.AdmitsReaders():
		p.reservation.Store(nil)
		return lunstat.BarredNothing, nil
	}

	seen := p.reservation.Load()
	if seen == nil || seen.Reservation != now || seen.link != u.link {
		seen = &sighting{Reservation: now, link: u.link, at: p.d.age()}
		initiator, _ := u.link.PortIDs()
		seen.listed, err = u.admitted(ctx, initiator, now.Type)
		if err != nil {
			return lunstat.BarredNothing, err
		}
		p.reservation.Store(seen)
	}
	if seen.listed || p.wroteAfter(seen.at) {
		return lunstat.BarredNothing, nil
	}
	return lunstat.BarredWrites, nil
}

// admitted reports whether the target lists an initiator, on the port in use, among those that a reservation admits.
func (u unit) admitted(ctx context.Context, initiator login.PortID, kind scsi.ReservationType) (bool, error) {
	ask := func(n uint32) scsi.CDB { return scsi.ReserveIn(scsi.ActionReadFullStatus, uint16(n)) }
	var status scsi.FullStatus
	err := u.reportWhole(ctx, ask, fullStatusLen, status.Parse)
	if err != nil && !refused(err) && !errors.Is(err, wire.ErrTruncated) {
		return false, err
	}
	names, _ := u.names(ctx) // an empty page names no port
	port := scsi.ParseTargetPort(names)
	ours := slices.ContainsFunc(status.Registrants, func(r scsi.Registrant) bool {
		onPort := r.AllPorts || port.Relative == 0 || r.Port == port.Relative
		return r.Initiator == initiator && onPort && (r.Holder || kind.AdmitsRegistrants())
	})
	return ours, ctx.Err()
}

// wroteAfter reports whether the path has taken a write that was asked for after the disk had that age.
func (p *Path) wroteAfter(age time.Duration) bool {
	p.counting.Lock()
	defer p.counting.Unlock()
	return p.lastWrite > age
}
