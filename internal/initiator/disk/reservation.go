package disk

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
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
// that admits readers counts as another's, unless the target lists our nexus or our key, or has taken a write since.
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
	if admitted, err := p.admittedByKey(ctx, u, now); admitted || err != nil {
		return lunstat.BarredNothing, err
	}
	return lunstat.BarredWrites, nil
}

// KeyFunc returns the key with which this host has registered a path, or zero.
type KeyFunc func(*Path) scsi.ReservationKey

// SetKeys lets the disk tell this host's reservation from another's, on a target that does not name the registrants.
func (d *Disk) SetKeys(keyOf KeyFunc) { d.keyOf.Store(&keyOf) }

// admittedByKey reports whether the target still lists the path's key, and the reservation admits that.
func (p *Path) admittedByKey(ctx context.Context, u unit, held scsi.Reservation) (bool, error) {
	keyOf := p.d.keyOf.Load()
	if keyOf == nil {
		return false, nil
	}
	key := (*keyOf)(p)
	if key == 0 || !held.Type.AdmitsRegistrants() {
		return key != 0 && key == held.Key, nil
	}
	ask := func(n uint32) scsi.CDB { return scsi.ReserveIn(scsi.ActionReadKeys, uint16(n)) }
	var registered scsi.RegisteredKeys
	err := u.reportWhole(ctx, ask, fullStatusLen, registered.Parse)
	return slices.Contains(registered.Keys, key), err
}

// identifyOrRegister is [Path.identifyAgain] for a check. Under exclusive access, Linux's target tells the size only
// to a registered path. So a new login that meets a conflict is prepared first, which may register it.
func (p *Path) identifyOrRegister(ctx context.Context, link *nexus.Link) error {
	err := p.identifyAgain(ctx, link)
	if !reserved(err) {
		return err
	}
	p.excluded.Store(link)
	if p.prepared.Load() == link {
		return err
	}
	if err := p.runPrepare(ctx, link); err != nil {
		return err
	}
	return p.identifyAgain(ctx, link)
}

// Reservable reports whether the path is up, and [Path.DoReservation] may reach the disk through it.
func (p *Path) Reservable() bool {
	link, status := p.n.Link(), p.Status()
	excluded := link != nil && p.excluded.Load() == link
	return status.Identified || excluded && !p.missing.Load() && !errors.Is(status.Problem, ErrChanged)
}

// DoReservation is [Path.Do] for a command that handles reservations, and touches no block.
// If a reservation hides the disk's size, the WWID alone identifies it. Otherwise a fenced host could never return.
func (p *Path) DoReservation(ctx context.Context, c Command) (Result, error) {
	result, err := p.Do(ctx, c)
	if !reserved(err) { // which only the check before the command can return
		return result, err
	}
	link := p.n.Link()
	if link == nil || !p.showsWWID(ctx, link) {
		return Result{}, p.d.wrap(ErrPathDown)
	}
	return p.doUnconfirmed(ctx, link, c)
}

// doUnconfirmed makes one attempt at a command that [Path.Do] has found valid.
func (p *Path) doUnconfirmed(ctx context.Context, link *nexus.Link, c Command) (Result, error) {
	r, _ := p.d.rawRequest(&c)
	r.once = true
	var abandon <-chan struct{}
	if r.abandonable {
		abandon = ctx.Done()
	}
	var o reply
	o.Outcome, o.abandoned = link.Do(ctx, 0, &channel.Command{Task: r.Task, LUN: p.addr}, abandon)
	if o.Err == nil {
		return c.result(r, &o), nil
	}
	err := p.d.judgeSilence(ctx, route{p, link}, r, &o)
	if lost(err) && !errors.Is(err, ErrUnknownOutcome) {
		err = ErrPathDown
	}
	return Result{}, p.d.wrap(err)
}

func (p *Path) showsWWID(ctx context.Context, link *nexus.Link) bool {
	names, err := p.unit(link).names(ctx)
	return err == nil && scsi.HasWWID(names, p.d.Info().WWID)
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
