package reservation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

var errNoKey = errcode.Wrap(errcode.BadInput, errors.New("srpinit has registered no key with the disk since the boot"),
	"Give this host's key with --key.")

// register gives every path that is up our key. It takes back a fencing only with Force.
func (o *operation) register(ctx context.Context, r Request) error {
	key := cmp.Or(r.Key, o.Key)
	if key == 0 {
		return errNoKey
	}
	if o.Key != 0 && key != o.Key {
		// A path that is down would keep the old key, and so outlast a fencing of the new one.
		_, err := o.readOwn(ctx, o.paths...)
		if err == nil {
			return o.errOtherKey()
		}
		if !errors.Is(err, ErrFenced) {
			return err
		}
	}
	var err error
	if o.Count == 0 || r.Force {
		err = o.registerFirst(ctx, key)
	} else {
		err = o.resume(ctx)
	}
	if err != nil {
		return err
	}
	return o.spread(ctx)
}

func (o *operation) errOtherKey() error {
	return errcode.Wrap(errcode.BadInput, fmt.Errorf("this host has registered the key %#x", o.Key),
		"Leave --key out. To change the key, run `srpinit reservation unregister` first.")
}

// registerFirst registers one path, whatever has happened before.
func (o *operation) registerFirst(ctx context.Context, key scsi.ReservationKey) error {
	before := o.state
	o.state = state{Key: key, Units: before.Units}
	if err := o.save(); err != nil {
		return err
	}
	var first Path
	mayHaveRun := false
	err := onAny(o.paths, func(p Path) error {
		first = p
		err := o.changeKey(ctx, p, scsi.ActionRegisterAndIgnore, 0, key)
		mayHaveRun = mayHaveRun || !isRefusal(err) && !errors.Is(err, ErrNotSent)
		return err
	})
	if err == nil {
		return o.confirm(ctx, first)
	}
	if mayHaveRun {
		return err
	}
	o.state = before
	if o.persist && refusal(err).Sense.Key == scsi.IllegalRequest {
		err = errcode.Wrap(errcode.Refused, err, "The target may be unable to keep registrations: leave --aptpl out.")
	}
	return errors.Join(err, o.save())
}

// resume fails if this host has been fenced since it registered. It ends a doubt if a registered path disproves it.
func (o *operation) resume(ctx context.Context) error {
	doubt := o.settle(ctx, unknown)
	if o.Lost {
		return ErrFenced
	}
	if _, err := o.readOwn(ctx, o.paths...); err != nil || doubt == nil {
		return err
	}
	if onAny(o.trusted(), func(p Path) error { return o.prove(ctx, p) }) != nil {
		return doubt
	}
	return o.endDoubt()
}

// trusted returns the paths that cannot owe their registration to a doubtful one.
func (o *operation) trusted() []Path {
	return slices.DeleteFunc(slices.Clone(o.paths), func(p Path) bool { return o.Doubt != "" && !o.registered(p) })
}

// spread extends the registration to every path that can take it now.
func (o *operation) spread(ctx context.Context) error {
	var failures []error
	for _, p := range o.paths {
		if !p.Up {
			continue
		}
		if o.Doubt != "" {
			return errDoubt
		}
		err := o.extend(ctx, p)
		if errors.Is(err, ErrFenced) {
			return err
		}
		if err != nil && !isAbsence(err) {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

// unregister removes our key from all paths, also from those that are down.
// A fenced host stays so, or the restart of a service that unregisters and registers would undo that.
func (o *operation) unregister(ctx context.Context, r Request) error {
	key, err := o.keyFor(r)
	if err != nil {
		return err
	}
	keys, err := readKeys(ctx, o.paths...)
	if err != nil {
		return err
	}
	fenced := o.Count > 0 && keys.count(key) == 0 || o.Doubt != ""
	o.Lost = true // so that no path is registered again, however this ends
	if err := o.save(); err != nil {
		return err
	}
	if keys.count(key) > 0 {
		err = onAny(o.paths, func(p Path) error { return o.leave(ctx, p, key) })
	}
	keys, readErr := readKeys(ctx, o.paths...)
	if readErr != nil {
		return readErr
	}
	if n := keys.count(key); n > 0 {
		left := fmt.Errorf("the key %#x is still registered on %d paths that this host cannot use now", key, n)
		return errcode.Wrap(errcode.Failed, errors.Join(left, err),
			"Run `srpinit reservation register --force`, and then this again. Or preempt the key from another host.")
	}
	if fenced {
		return nil
	}
	o.state = state{}
	return o.save()
}

// leave removes the registrations with a key through p, if p has one of them.
// It preempts the others, since only that reaches paths that are down.
func (o *operation) leave(ctx context.Context, p Path, key scsi.ReservationKey) error {
	keys, err := readKeys(ctx, p)
	if err != nil {
		return err
	}
	if keys.count(key) > 1 {
		held, err := readReservation(ctx, p)
		if err != nil {
			return err
		}
		list := scsi.ReserveParameters{Key: key, ActionKey: key}
		if err := p.out(ctx, scsi.ActionPreempt, cmp.Or(held.Type, DefaultType), list); err != nil {
			return err
		}
	}
	return o.changeKey(ctx, p, scsi.ActionRegister, key, 0)
}

// keyFor returns this host's key for a request that registers nothing.
func (o *operation) keyFor(r Request) (scsi.ReservationKey, error) {
	key := cmp.Or(r.Key, o.Key)
	switch {
	case key == 0:
		return 0, errNoKey
	case o.Key != 0 && key != o.Key:
		return 0, o.errOtherKey()
	}
	return key, nil
}
