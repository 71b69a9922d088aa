package reservation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices: how often a registration is tried while other hosts change theirs, and the longest pause between.
const (
	maxTries   = 6
	retryPause = 200 * time.Millisecond
)

const afterFencing = "Once the cluster has let this host back in, run `srpinit reservation register --force`."

// ErrFenced says that this host's key has been removed.
var ErrFenced = errcode.Wrap(errcode.Refused,
	errors.New("this host's key has been removed from the disk, as when a cluster fences it"), afterFencing)

var (
	errDoubt = errcode.Wrap(errcode.Refused, errors.New("a registration was cut short, and may have followed a fencing"),
		"Run `srpinit reservation register` while a registered path is up. "+afterFencing)
	errUnproven = errcode.Wrap(errcode.Refused,
		errors.New("the disk's registrations have changed, and no registered path is up to show that this host is not "+
			"fenced"),
		"Bring such a path back. "+afterFencing)
	// SCST lets a registration serve only the oldest channel of a nexus. To register through a later one is not safe:
	// after a fencing, the oldest would get that registration, and could write at once.
	errOtherChannel = errors.New("the target ties the registration of this port to an older connection")
	errBusy         = errcode.Wrap(errcode.InUse, errors.New("other hosts keep changing the disk's registrations"),
		"Try again.")
)

// Admit decides whether the path with an ID may carry I/O after a login, and registers it if that undoes no fencing.
// The path must be up, and carry no writes until Admit has returned nil.
//
// The paths of a fenced host are admitted, so that the target fails their writes.
// A disk that this host has never registered with costs no command.
func (s Store) Admit(ctx context.Context, d Disk, id string) error {
	if !s.used(d) {
		return nil
	}
	o, unlock, err := s.begin(ctx, d)
	if err != nil {
		return err
	}
	defer unlock()
	if o.Key == 0 {
		return nil
	}
	p := o.path(id)
	if !p.Up {
		return ErrNotSent
	}
	err = o.admit(ctx, p)
	if err != nil && !errors.Is(err, ErrFenced) {
		return fmt.Errorf("the path cannot use this host's reservation key: %w", err)
	}
	return nil
}

// Registered reports whether this host may have a registration with a disk.
func (s Store) Registered(d Disk) bool {
	if !s.used(d) {
		return false
	}
	o, err := s.look(d)
	return err != nil || o.Key != 0
}

// LeftOut reports whether this host is registered with a disk, but not through the path with an ID.
func (s Store) LeftOut(d Disk, id string) bool {
	o, err := s.look(d)
	return err == nil && o.Key != 0 && !o.Lost && !slices.Contains(o.Registered, id)
}

// KeyOn returns the key with which the path with an ID was last found registered, or zero.
func (s Store) KeyOn(d Disk, id string) scsi.ReservationKey {
	o, err := s.look(d)
	if err != nil || o.Lost || !slices.Contains(o.Registered, id) {
		return 0
	}
	return o.Key
}

// path returns the path with an ID. One that the disk no longer has is down.
func (o *operation) path(id string) Path {
	i := slices.IndexFunc(o.paths, func(p Path) bool { return p.ID() == id })
	if i < 0 {
		return Path{}
	}
	return o.paths[i]
}

func (o *operation) admit(ctx context.Context, p Path) error {
	err := o.settle(ctx, unknown)
	switch {
	case o.Doubt != "" && o.registered(p):
		return nil
	case err != nil: // the target may take p and the doubtful path for one
		return err
	case o.Lost:
		return nil
	}
	keys, err := o.readOwn(ctx, p)
	switch {
	case o.registered(p) && (err != nil || keys.count(o.Key) >= o.Count): // a registration survives a new login
		return nil
	case err != nil:
		return err
	}
	return o.extend(ctx, p)
}

// readOwn is readKeys that fails with [ErrFenced], and remembers that, if our key is not there.
func (o *operation) readOwn(ctx context.Context, paths ...Path) (keyList, error) {
	keys, err := readKeys(ctx, paths...)
	if err != nil || keys.count(o.Key) > 0 {
		return keys, err
	}
	if o.Count > 0 && !o.Lost {
		o.Lost = true
		_ = o.save() // without it, the generation still forbids a registration
	}
	return keys, ErrFenced
}

// note takes keys as the last that are known to precede any fencing. proven is paths that have just shown that.
func (o *operation) note(keys keyList, proven ...located) {
	if keys.count(o.Key) < o.Count { // nothing says which have gone
		o.Registered = nil
	}
	o.Count, o.Generation = keys.count(o.Key), keys.Generation
	for _, p := range proven {
		o.Registered = including(o.Registered, p.ID())
		o.setNexus(p)
	}
}

// confirm stores that a path has just proved to be registered.
func (o *operation) confirm(ctx context.Context, p Path) error {
	proven, err := p.locate(ctx)
	if err != nil {
		return err
	}
	keys, err := o.readOwn(ctx, p)
	if err != nil {
		return err
	}
	o.note(keys, proven)
	return o.save()
}

// extend gives p the registration that this host has on other paths. There must be no doubt.
func (o *operation) extend(ctx context.Context, p Path) error {
	for range maxTries {
		err := o.prove(ctx, p)
		if err == nil {
			return o.confirm(ctx, p)
		}
		if !isConflict(err) {
			return err
		}
		newcomer, err := p.locate(ctx)
		if err != nil {
			return err
		}
		if err := o.checkUnfenced(ctx, newcomer); err != nil {
			return err
		}
		if err := o.add(ctx, newcomer); err != nil || o.registered(p) {
			return err
		}
		ctxtime.Sleep(ctx, rand.N(retryPause))
	}
	return errBusy
}

// checkUnfenced fails unless READ KEYS lists our key, at a generation that is known to precede any fencing.
// That is the stored one, or the present one if another path is still registered: a fencing spares none.
//
// The second case is as safe as the first. With no doubt open, every registration of our key precedes any fencing, so
// the proof shows that there had been none. One after the proof would leave no key of ours for the second READ KEYS.
// From then on, [operation.add] allows no change but its own. This assumes that no other host registers our key.
func (o *operation) checkUnfenced(ctx context.Context, p located) error {
	keys, err := o.readOwn(ctx, p.Path)
	if err != nil {
		return err
	}
	if keys.count(o.Key) >= o.Count && o.hasNexus(p.nexus) {
		serves := func(other Path) bool { return other.Up && o.registered(other) && o.Nexuses[other.ID()] == p.nexus }
		if !slices.ContainsFunc(o.paths, serves) { // the older channel is one that this host has lost
			p.evictOlder()
		}
		return errOtherChannel
	}
	others := slices.DeleteFunc(slices.Clone(o.paths), func(other Path) bool { return other.ID() == p.ID() })
	proven, conflicting := o.proveEach(ctx, others)
	keys, err = o.readOwn(ctx, p.Path)
	if err != nil {
		return err
	}
	// Linux's target removes a preempted key's registrations before it raises the generation.
	unchanged := o.Count > 0 && keys.Generation == o.Generation && keys.count(o.Key) >= o.Count
	if len(proven) == 0 && !unchanged {
		for _, other := range conflicting {
			if o.registered(other) && keys.count(o.Key) >= o.Count { // so an older channel has its registration
				other.evictOlder()
			}
		}
		return errUnproven
	}
	o.note(keys, proven...)
	if o.hasNexus(p.nexus) {
		return cmp.Or(o.save(), errOtherChannel)
	}
	// Linux's target has one registration for all paths of an ACL. So that of p might let this one write at once.
	i := slices.IndexFunc(others, func(other Path) bool { return other.InUse && !o.registered(other) })
	if i >= 0 && !o.byOperator {
		err := fmt.Errorf("path %v is in use without a registration", others[i])
		return errcode.Wrap(errcode.Refused, err, "Run `srpinit reservation register`.")
	}
	return nil
}

// proveEach returns those of paths that are registered, and those that the target has answered with a conflict.
func (o *operation) proveEach(ctx context.Context, paths []Path) (proven []located, conflicting []Path) {
	for _, p := range paths {
		if !p.Up {
			continue
		}
		found, err := p.locate(ctx)
		if err != nil {
			continue
		}
		switch err := o.prove(ctx, p); {
		case err == nil:
			proven = append(proven, found)
		case isConflict(err):
			conflicting = append(conflicting, p)
		}
	}
	return proven, conflicting
}

// outcome is what is known of a command that registers a path.
type outcome int

const (
	// unknown is also that of a predecessor's command. The target may yet run it.
	unknown outcome = iota
	accepted
	refused
)

// add registers p, and takes that back unless it was the only change since the stored generation.
func (o *operation) add(ctx context.Context, p located) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	ctx = context.WithoutCancel(ctx) // to stop halfway would leave a doubt
	o.Registered = slices.DeleteFunc(o.Registered, func(id string) bool { return id == p.ID() })
	o.Doubt = p.ID()
	o.setNexus(p)
	if err := o.save(); err != nil {
		o.Doubt = ""
		return err
	}
	err := o.changeKey(ctx, p.Path, scsi.ActionRegisterAndIgnore, 0, o.Key)
	result := unknown
	switch {
	case errors.Is(err, ErrNotSent):
		return errors.Join(err, o.endDoubt())
	case err == nil:
		result = accepted
	case isRefusal(err):
		result = refused
	}
	if doubt := o.settle(ctx, result); doubt != nil {
		return doubt
	}
	if o.registered(p.Path) {
		return nil
	}
	return err
}

// settle keeps or removes a doubtful registration, if there is one. It fails if it can do neither.
func (o *operation) settle(ctx context.Context, result outcome) error {
	if o.Doubt == "" {
		return nil
	}
	p := o.path(o.Doubt)
	keys, readErr := readKeys(ctx, slices.Concat([]Path{p}, o.paths)...)
	// The generation alone is not enough: Linux's target raises it only after it has removed a preempted key.
	if readErr == nil && !o.Lost && keys.Generation == o.Generation+1 && keys.count(o.Key) == o.Count+1 {
		o.note(keys)
		o.Registered = including(o.Registered, o.Doubt)
		return o.endDoubt()
	}
	err := o.takeBack(ctx)
	if isConflict(err) && result == accepted {
		// A preemption may have removed it. But SCST also answers so while an older channel has the registration.
		keys, readErr = readKeys(ctx, o.paths...)
		if readErr == nil && keys.count(o.Key) == 0 {
			return o.endDoubt()
		}
	}
	if err == nil || isConflict(err) && result == refused {
		return o.endDoubt()
	}
	// On SCST, the channel of a dead process may have it. Once that is closed, the next admission takes it back.
	if isConflict(err) && keys.count(o.Key) > 0 {
		p.evictOlder()
	}
	return errDoubt
}

// takeBack removes the doubtful registration through any path that is the same nexus.
func (o *operation) takeBack(ctx context.Context) error {
	return onAny(o.paths, func(p Path) error {
		if p.ID() != o.Doubt {
			twin, err := p.locate(ctx)
			if err != nil || twin.nexus != o.Nexuses[o.Doubt] {
				return ErrNotSent
			}
		}
		return o.changeKey(ctx, p, scsi.ActionRegister, o.Key, 0)
	})
}

// endDoubt leaves the doubt as it is if it cannot store its end.
func (o *operation) endDoubt() error {
	doubt := o.Doubt
	o.Doubt = ""
	err := o.save()
	if err != nil {
		o.Doubt = doubt
	}
	return err
}
