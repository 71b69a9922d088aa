package session

import (
	"context"
	"errors"
	"slices"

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

// sighting is a reservation as a disk first met it on one channel.
type sighting struct {
	scsi.Reservation
	conn *login.Conn
	// issued is how many commands the session had sent by then. The reservation has judged all later ones.
	issued uint64
	// listed says that the target names the session's I_T nexus among those that the reservation admits.
	listed bool
}

// barred returns what another host's reservation keeps the session from.
// modeHidden says that MODE SENSE has just met a conflict.
//
// No command that changes nothing shows whether a write would pass. So a reservation
// that admits readers counts as another's, unless the target lists our nexus or has taken a write since.
func (l *LUN) barred(ctx context.Context, u unit, modeHidden bool) (lunstat.Barred, error) {
	conn := l.s.lastConn()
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
		l.reservation.Store(nil)
		return lunstat.BarredNothing, nil
	}

	seen := l.reservation.Load()
	if seen == nil || seen.Reservation != now || seen.conn != conn {
		seen = &sighting{Reservation: now, conn: conn, issued: l.s.issuedCommands()}
		seen.listed, err = u.admitted(ctx, conn.Initiator, now.Type)
		if err != nil {
			return lunstat.BarredNothing, err
		}
		l.reservation.Store(seen)
	}
	if seen.listed || l.wroteAfter(seen.issued) {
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
	port := u.port(ctx)
	ours := slices.ContainsFunc(status.Registrants, func(r scsi.Registrant) bool {
		onPort := r.AllPorts || port.Relative == 0 || r.Port == port.Relative
		return r.Initiator == initiator && onPort && (r.Holder || kind.AdmitsRegistrants())
	})
	return ours, ctx.Err()
}

func (s *Session) issuedCommands() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.issued
}

// wroteAfter reports whether the disk has taken a write that the session sent after that many commands.
func (l *LUN) wroteAfter(issued uint64) bool {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	return l.lastWrite > issued
}
