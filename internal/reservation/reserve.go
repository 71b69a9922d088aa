package reservation

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// member is this host as a registrant, and the reservation that it has found.
type member struct {
	key   scsi.ReservationKey
	paths []Path
	keys  keyList
	held  scsi.Reservation
}

// holds reports whether the reservation is this host's.
func (m member) holds() bool {
	return m.held.Type.HeldByAll() || m.held.Type != 0 && m.held.Key == m.key
}

// member fails unless this host is registered. A fenced host must not fence others through a doubtful path.
func (o *operation) member(ctx context.Context, r Request) (m member, err error) {
	m.key, err = o.keyFor(r)
	if err != nil {
		return m, err
	}
	doubt := o.settle(ctx, unknown)
	if o.Lost {
		return m, ErrFenced
	}
	m.paths = o.trusted()
	if o.Count > 0 {
		m.keys, err = o.readOwn(ctx, m.paths...)
	} else {
		m.keys, err = readKeys(ctx, m.paths...)
	}
	if err != nil {
		return m, cmp.Or(doubt, err)
	}
	if m.keys.count(m.key) == 0 {
		err := fmt.Errorf("the key %#x is not registered", m.key)
		return m, errcode.Wrap(errcode.Refused, err, "Run `srpinit reservation register` first.")
	}
	m.held, err = readReservation(ctx, m.paths...)
	return m, err
}

// out runs a PERSISTENT RESERVE OUT through the first path that the target accepts it from, and returns that.
func (m member) out(
	ctx context.Context, action uint8, t scsi.ReservationType, victim scsi.ReservationKey,
) (through Path, err error) {
	err = onAny(m.paths, func(p Path) error {
		through = p
		return p.out(ctx, action, t, scsi.ReserveParameters{Key: m.key, ActionKey: victim})
	})
	return through, err
}

// refresh keeps the stored generation current after a command that only a registered path can run.
func (o *operation) refresh(ctx context.Context, p Path) {
	if o.Key != 0 && o.Doubt == "" {
		_ = o.confirm(ctx, p) // an older generation only forbids more
	}
}

// checkType refuses a type that would shut this host's other paths out.
func (o *operation) checkType(t scsi.ReservationType) error {
	if !t.Valid() {
		return errcode.Wrap(errcode.BadInput, fmt.Errorf("there is no reservation type %d", t), "")
	}
	if t.AdmitsRegistrants() || len(o.paths) == 1 {
		return nil
	}
	err := fmt.Errorf("a reservation of type %s admits one path, and the disk has %d", TypeName(t), len(o.paths))
	return errcode.Wrap(errcode.BadInput, err, "Choose a type for registrants, such as --type "+TypeName(DefaultType)+".")
}

func (o *operation) reserve(ctx context.Context, r Request) error {
	m, err := o.member(ctx, r)
	if err != nil {
		return err
	}
	t := cmp.Or(r.Type, m.held.Type, DefaultType)
	switch {
	case m.holds() && m.held.Type == t:
		return nil
	case m.holds():
		err := fmt.Errorf("this host holds a reservation of type %s", TypeName(m.held.Type))
		return errcode.Wrap(errcode.Refused, err, "Release that first.")
	case m.held.Type != 0:
		return errHeld(m.held)
	}
	if err := o.checkType(t); err != nil {
		return err
	}
	p, err := m.out(ctx, scsi.ActionReserve, t, 0)
	if err == nil {
		o.refresh(ctx, p)
		return nil
	}
	m.held, _ = readReservation(ctx, m.paths...) // an answer may have been lost, or another host was faster
	switch {
	case m.holds() && m.held.Type == t && !isConflict(err):
		return nil
	case m.held.Type != 0 && !m.holds():
		return errHeld(m.held)
	}
	return err
}

func errHeld(held scsi.Reservation) error {
	return errcode.Wrap(errcode.Refused, fmt.Errorf("the key %#x holds the reservation", held.Key),
		"Release it on that host, or take it with `srpinit reservation preempt`.")
}

// release ends this host's reservation. Only the path that has made it can, and the others are told GOOD all the same.
func (o *operation) release(ctx context.Context, r Request) error {
	m, err := o.member(ctx, r)
	switch {
	case err != nil || m.held.Type == 0:
		return err
	case !m.holds():
		return errHeld(m.held)
	}
	t := m.held.Type
	releaseOn := func(p Path) error {
		if err := p.out(ctx, scsi.ActionRelease, t, scsi.ReserveParameters{Key: m.key}); err != nil {
			return err
		}
		held, err := readReservation(ctx, p)
		if err == nil && held.Type != 0 && held.Key == m.key {
			return errNotHolder
		}
		return err
	}
	err = onAny(m.paths, releaseOn)
	if err == nil || t.HeldByAll() {
		return err
	}
	// That path is down. To preempt our own key moves the reservation, but also unregisters our other paths.
	p, err := m.out(ctx, scsi.ActionPreempt, t, m.key)
	if err != nil {
		return err
	}
	err = releaseOn(p)
	if o.Key == 0 {
		o.Key = m.key
	}
	o.refresh(ctx, p)
	return errors.Join(err, o.spread(ctx))
}

var errNotHolder = errors.New("the target has kept the reservation")

// preempt removes another host's key, and takes its reservation if it has one.
func (o *operation) preempt(ctx context.Context, r Request) error {
	m, err := o.member(ctx, r)
	switch {
	case err != nil:
		return err
	case r.Victim == m.key:
		return errcode.Wrap(errcode.BadInput, fmt.Errorf("the key %#x is this host's own", r.Victim),
			"To remove it, run `srpinit reservation unregister`.")
	case m.keys.count(r.Victim) == 0:
		return errcode.Wrap(errcode.NotFound, fmt.Errorf("the key %#x is not registered", r.Victim),
			"`srpinit reservation show` lists the keys.")
	}
	t := cmp.Or(r.Type, m.held.Type, DefaultType)
	if m.held.Key == r.Victim {
		if err := o.checkType(t); err != nil {
			return err
		}
	}
	action := uint8(scsi.ActionPreempt)
	if r.Abort {
		action = scsi.ActionPreemptAndAbort
	}
	for range maxTries { // the victim may be registering a path
		p, err := m.out(ctx, action, t, r.Victim)
		keys, readErr := readKeys(ctx, m.paths...)
		switch {
		case readErr != nil:
			return cmp.Or(err, readErr)
		case keys.count(m.key) == 0:
			return ErrFenced
		case keys.count(r.Victim) == 0 && err == nil:
			o.refresh(ctx, p)
			return nil
		case keys.count(r.Victim) == 0: // an answer was lost, or a third host was faster
			return nil
		case err != nil:
			return err
		}
	}
	err = fmt.Errorf("the host with the key %#x keeps registering again", r.Victim)
	return errcode.Wrap(errcode.Failed, err, "It is not fenced. Stop it by other means.")
}

// clear removes the reservation and the keys of all hosts.
func (o *operation) clear(ctx context.Context, r Request) error {
	m, err := o.member(ctx, r)
	if err != nil {
		return err
	}
	_, err = m.out(ctx, scsi.ActionClear, 0, 0)
	if err != nil {
		keys, readErr := readKeys(ctx, m.paths...)
		if readErr != nil || len(keys.Keys) > 0 { // or only the answer was lost
			return err
		}
	}
	o.state = state{}
	return o.save()
}
