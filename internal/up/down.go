package up

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/volume"
)

// Down unmounts and logs out of all that the file names or has brought up, but for other programs' sessions.
// A daemon leaves the file down until the next Up.
func (rc *Reconciler) Down(ctx context.Context, force, dry bool) ([]Step, error) {
	steps, err := rc.bringDown(ctx, force, dry)
	for _, port := range rc.drainedPorts() {
		rc.log().Info().Msg(staysDrained(port))
	}
	return explainInterruption(ctx, steps, err)
}

func (rc *Reconciler) bringDown(ctx context.Context, force, dry bool) (steps []Step, err error) {
	if dry {
		err = rc.look(ctx, func(s *survey) error {
			s.dry = true
			steps = s.down(ctx, force)
			return nil
		})
		return steps, err
	}
	if err := SuppressedIn(rc.RunDir).Set(rc.id(), true); err != nil {
		return nil, err
	}
	leave, err := rc.lockStateForDown(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	if err := SuppressedIn(rc.RunDir).Set(rc.id(), true); err != nil { // an up that has given way may have released it
		return nil, err
	}
	if err := rc.withHost(func(h *attach.Host) error { h.Kernel.AwaitLogins(ctx); return nil }); err != nil {
		return nil, err
	}
	err = rc.change(ctx, func(s *survey) { steps = s.down(ctx, force) })
	return steps, err
}

func (s *survey) down(ctx context.Context, force bool) (steps []Step) {
	s.host.Kernel.CountReconnects(s.sessions)
	s.adoptInterrupted()
	named := s.named(ctx)
	for _, m := range s.mounts() { // such as one that was mounted by hand
		if present := s.table.At(m.Name); present != "" && s.record.Mounts[m.Name].Device != present {
			if v, _ := volume.FindMount(m.entry, s.disks(s.sessions, named)); v.Path == present {
				s.remember(m, v)
			}
		}
	}
	for _, e := range s.Desired.Targets {
		for _, a := range named[e.Name] {
			if _, known := s.record.Sessions[a.Key()]; a.Ours && !known {
				s.record.Sessions[a.Key()] = sessionRecord{Addresses: e.Addresses}
			} else if !a.Ours {
				steps = append(steps, Step{
					Name: e.Name, Action: Skip, Source: a.Address,
					Errs: []error{fmt.Errorf("another program has made %s", a.Name)},
				})
			}
		}
	}
	if s.partial != nil {
		steps = append(steps, Step{Name: "(sessions)", Action: Fail, Errs: []error{s.partial}})
	}
	done := s.takeDown(ctx, slices.Collect(maps.Keys(s.record.Mounts)), s.recorded(), named, force)
	s.forgetTakenDown()
	return slices.Concat(done, steps)
}

// adoptInterrupted records the sessions that the rules have led to, if an up was killed before it could.
func (s *survey) adoptInterrupted() {
	for _, a := range s.sessions {
		_, known := s.record.Sessions[a.Key()]
		if s.record.Scanning && !known && a.Ours && kernel.AllowedBy(a, s.Desired.Rules) {
			s.record.Sessions[a.Key()] = sessionRecord{}
		}
	}
	s.record.Scanning = false
}

func (s *survey) named(ctx context.Context) map[string][]backend.Attachment {
	named := make(map[string][]backend.Attachment)
	for _, e := range s.Desired.Targets {
		named[e.Name] = s.sessionsOf(ctx, e)
	}
	return named
}

// recorded returns the sessions that the file has brought up, and forgets those that have gone.
func (s *survey) recorded() []backend.Attachment {
	maps.DeleteFunc(s.record.Sessions, func(key string, _ sessionRecord) bool {
		return s.partial == nil && s.Config.Via == "" && !s.has(key)
	})
	return slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
		_, known := s.record.Sessions[a.Key()]
		return !known || !a.Ours
	})
}

// prune takes down what the file has brought up, and no longer has.
// A repeat is not thorough: it leaves the mounts in a busy one alone, as it would only interrupt them again.
func (s *survey) prune(ctx context.Context, thorough bool) []Step {
	var paths []string
	for path, made := range s.record.Mounts {
		if !slices.ContainsFunc(s.Desired.Mounts, func(m config.Mount) bool { return m.Path == path && made.isOf(m) }) {
			paths = append(paths, path)
		}
	}
	for _, m := range s.Desired.Mounts { // those in one that goes are mounted again later
		contains := func(dir string) bool { return volume.Below(volume.Canonical(m.Path), volume.Canonical(dir)) }
		_, ours := s.record.Mounts[m.Path]
		if thorough && ours && !slices.Contains(paths, m.Path) && slices.ContainsFunc(paths, contains) {
			paths = append(paths, m.Path)
		}
	}
	sessions := slices.DeleteFunc(s.recorded(), func(a backend.Attachment) bool {
		return kernel.AllowedBy(a, s.Desired.Rules) || s.byOtherRules(a)
	})
	if len(sessions) > 0 {
		for _, wanted := range s.named(ctx) {
			sessions = slices.DeleteFunc(sessions, func(a backend.Attachment) bool { return hasSession(wanted, a.Name) })
		}
	}
	// As a failed write leaves it.
	if s.Desired.isEmpty() && len(paths)+len(sessions) > 0 {
		err := fmt.Errorf("%s names no target or mount, but disks are still attached from it", s.Desired.Name)
		err = errcode.Wrap(errcode.BadInput, err, "To take them all down, run `srpinit down`, or write targets: [] in it.")
		return []Step{{Name: "(all)", Action: Fail, Errs: []error{err}}}
	}
	return s.takeDown(ctx, paths, sessions, nil, false)
}

// byOtherRules reports whether a scan has attached a under rules that this run does not have.
func (s *survey) byOtherRules(a backend.Attachment) bool {
	made := s.record.Sessions[a.Key()]
	return made.Rules != s.Desired.ForeignRules && (made.Rules != "" || len(made.Addresses) == 0)
}

// spare leaves to other files what they have brought up too, and returns the rest.
func (s *survey) spare(
	paths []string, sessions []backend.Attachment,
) (_ []string, _ []backend.Attachment, steps []Step) {
	if len(paths)+len(sessions) == 0 {
		return nil, nil, nil
	}
	for _, other := range s.otherRecords() {
		reason := []error{fmt.Errorf("the config file %s uses it too", other.File)}
		if other.isRoots() {
			reason = []error{errors.New("the root file system may need it")}
		}
		paths = slices.DeleteFunc(paths, func(path string) bool {
			made := s.record.Mounts[path]
			shared := other.Mounts[path].sameAs(made) && s.table.At(path) == made.Device
			if shared {
				delete(s.record.Mounts, path)
				steps = append(steps, Step{IsMount: true, Name: path, Action: Skip, Source: made.Source, Errs: reason})
			}
			return shared
		})
		sessions = slices.DeleteFunc(sessions, func(a backend.Attachment) bool {
			_, shared := other.Sessions[a.Key()]
			if shared {
				delete(s.record.Sessions, a.Key())
				steps = append(steps, Step{Name: a.Name, Action: Skip, Source: a.Address, Errs: reason, session: a.Name})
			}
			return shared
		})
	}
	return paths, sessions, steps
}

func hasSession(sessions []backend.Attachment, path string) bool {
	return slices.ContainsFunc(sessions, func(a backend.Attachment) bool { return a.Name == path })
}

func isRunning(a backend.Attachment) bool { return a.State == backend.Running }

// takeDown unmounts children before parents, and then logs out, which releases the layers between.
func (s *survey) takeDown(
	ctx context.Context, paths []string, sessions []backend.Attachment, named map[string][]backend.Attachment, force bool,
) (steps []Step) {
	paths, sessions, steps = s.spare(paths, sessions)
	slices.SortFunc(paths, childrenFirst)
	var early []Step
	for _, a := range s.beneath(s.table["/"]) {
		if hasSession(sessions, a.Name) {
			sessions = slices.DeleteFunc(sessions, func(b backend.Attachment) bool { return b.Name == a.Name })
			steps = append(steps, Step{
				Name: a.Name, Action: Skip, Source: a.Address, Errs: []error{errors.New("the root file system is on it")},
				session: a.Name,
			})
		}
	}
	if force { // or an unmount would wait for the path
		early = s.logOut(ctx, slices.DeleteFunc(slices.Clone(sessions), isRunning), named, true)
		sessions = slices.DeleteFunc(sessions, func(a backend.Attachment) bool { return !isRunning(a) })
	}
	var gone []mountRecord
	for _, path := range paths {
		made := s.record.Mounts[path]
		if s.table.At(path) != made.Device {
			delete(s.record.Mounts, path)
			gone = append(gone, made)
			continue
		}
		step := Step{IsMount: true, Name: path, Action: Unmount, Source: made.Source, Devices: []string{made.Device}}
		if err := s.unmount(ctx, path, made.Device, force); err != nil {
			step.Action, step.Errs = Fail, []error{fmt.Errorf("unmount %s: %w", path, err)}
		} else {
			s.forget(path)
			gone = append(gone, made)
		}
		steps = append(steps, step)
	}
	steps = slices.Concat(steps, early, s.logOut(ctx, sessions, named, force))
	for _, made := range gone { // on the disks that stay
		s.closeContainers(ctx, made)
	}
	return steps
}

func (s *survey) unmount(ctx context.Context, path, device string, force bool) error {
	const advice = " --force continues anyway, and loses what is not yet written."
	if s.dry {
		return nil
	}
	if !force && !s.worksBeneath(ctx, device) {
		return errcode.Wrap(errcode.InUse, errors.New("the path to its disk is down"), "Wait for it to return."+advice)
	}
	severed := s.severed(device)
	err := volume.Unmount(path, force)
	if err == nil {
		_ = volume.Discard(ctx, severed) // another mount may still be on them
	}
	if errors.Is(err, syscall.EBUSY) {
		return errcode.Wrap(errcode.InUse, errors.New("it is in use"),
			"`fuser -vm` on that directory shows which processes use it."+advice)
	}
	return err
}

// worksBeneath reports whether no I/O to a device would wait for a path.
func (s *survey) worksBeneath(ctx context.Context, device string) bool {
	works := func(d blockdev.Device) bool {
		beneath := s.beneath(d.Path)
		return len(beneath) == 0 || slices.ContainsFunc(beneath, func(a backend.Attachment) bool {
			return isRunning(s.host.Settle(ctx, a))
		})
	}
	if l, isLayer := devmapper.At(s.block(device)); isLayer { // which may need several disks
		return !l.Lacks(func(d blockdev.Device) bool { return !works(d) })
	}
	return works(s.block(device))
}

func (s *survey) logOut(
	ctx context.Context, sessions []backend.Attachment, named map[string][]backend.Attachment, force bool,
) (steps []Step) {
	if s.keepsOpened {
		sessions, steps = s.keepOpened(sessions, named)
	}
	var removed []backend.Attachment
	var failures []error
	if s.dry {
		removed, failures = s.planLogout(sessions, force)
	} else if len(sessions) > 0 {
		s.removeMaps(ctx, sessions, force)
		removed, failures = s.host.Logout(ctx, sessions, force)
	}
	for _, a := range sessions {
		step := Step{Action: LogOut, Source: a.Address, Sessions: []backend.Attachment{a}, session: a.Name}
		step.Name, _ = s.nameOf(a, named)
		step.Devices = devicesOf(step.Sessions)
		if hasSession(removed, a.Name) {
			delete(s.record.Sessions, a.Key())
			s.sessions = slices.DeleteFunc(s.sessions, func(b backend.Attachment) bool { return b.Name == a.Name })
		} else { // the failures are in the sessions' order
			step.Action, step.Errs, step.Sessions, failures = Fail, []error{s.explainMaps(a, failures[0])}, nil, failures[1:]
		}
		steps = append(steps, step)
	}
	return steps
}

// planLogout returns what a logout would, as far as that can be told without one.
func (s *survey) planLogout(
	sessions []backend.Attachment, force bool,
) (removed []backend.Attachment, failures []error) {
	for _, a := range sessions {
		err := s.held(a.Disks)
		if err == nil && !hasSession(s.unmapped, a.Name) && !s.mapsWithin(a, devicesOf(sessions)) {
			err = fmt.Errorf("its disk %w by a dm-multipath device that has other paths", blockdev.ErrHeld)
		}
		if err == nil || force {
			removed = append(removed, a)
		} else {
			failures = append(failures, fmt.Errorf("log out of %s: %w", a.Name, err))
		}
	}
	return removed, failures
}

// nameOf returns the name of the file's target that has a, or else a's own.
func (s *survey) nameOf(a backend.Attachment, named map[string][]backend.Attachment) (name string, isNamed bool) {
	for _, e := range s.Desired.Targets {
		if hasSession(named[e.Name], a.Name) {
			return e.Name, true
		}
	}
	return a.Name, false
}
