package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/login"
)

// smTrust is our choice: how long after its last answer the subnet manager need not be asked before a login.
const smTrust = 200 * time.Millisecond

// Attach has the kernel log in on every path to the targets.
func (b *Backend) Attach(
	ctx context.Context, targets []config.Target, o resolve.Options, w backend.AttachOptions,
) (attached []backend.Attachment, failures []error) {
	rounds, failures := b.plan(ctx, targets, o)
	rounds, refusals := b.withoutClaimed(ctx, rounds)
	failures = append(failures, refusals...)
	type result struct {
		backend.Attachment
		path *Path
		gap  error
	}
	results := make(map[*Path]result)
	ordered := b.newPathsFirst(rounds)
	for n, paths := range ordered {
		othersWait := len(slices.Concat(ordered[n+1:]...)) > 0
		connected, err := login.Each(ctx, b.cfg.Retry, paths, func(ctx context.Context, p *Path) (result, error) {
			began := time.Now()
			if err := b.bringBack(ctx, p, o); err != nil {
				return result{}, err
			}
			a, err := b.attachPath(ctx, p, w)
			if othersWait && errors.Is(err, connection.ErrTimeout) && time.Since(began) >= b.cfg.Kernel.LoginTimeout {
				err = withoutRetry(err) // each such attempt may hold the local port for a minute
			}
			if len(a.Disks) > 0 && err != nil {
				return result{a, p, fmt.Errorf("%v: %w", p, err)}, nil
			}
			return result{a, p, nil}, err
		})
		for _, failure := range errcode.Split(err) {
			if errors.Is(failure, ibsrp.ErrNoSM) { // a deadline has put its own advice in front
				failure = explainTimeout(failure, errcode.CheckSM)
			}
			failures = append(failures, failure)
		}
		for _, r := range connected {
			results[r.path] = r
		}
	}
	for _, p := range slices.Concat(rounds...) {
		r, ok := results[p]
		if !ok {
			continue
		}
		attached = append(attached, r.Attachment)
		if r.gap != nil {
			failures = append(failures, r.gap)
		}
	}
	failures = append(failures, b.TuneAfter(ctx, attached)...)
	for _, r := range results {
		b.warnOfDeviations(SessionOf(r.Attachment), r.path.Requests[0])
	}
	return attached, failures
}

// bringBack ends the retirement of the LUNs that a login names, unless that login is the daemon's.
func (b *Backend) bringBack(ctx context.Context, p *Path, o resolve.Options) error {
	target := p.Requests[0].Target
	service := ibsrp.Session{IOCGUID: target.IOCGUID, IDExt: target.IDExt}
	if o.Suppressed != "" || len(p.LUNs) == 0 || len(b.driver.Retired(service)) == 0 {
		return nil
	}
	return errcode.NeedsRoot(b.driver.SetRetired(ctx, service, p.LUNs, false))
}

// newPathsFirst moves the paths that are attached to a last round, so that no new one waits for their scans.
func (b *Backend) newPathsFirst(rounds [][]*Path) (reordered [][]*Path) {
	if len(rounds) < 2 {
		return rounds
	}
	sessions, _ := b.driver.Sessions() // the logins report that
	isAttached := func(p *Path) bool {
		r := p.Requests[0]
		return slices.ContainsFunc(sessions, func(s ibsrp.Session) bool { return s.IsRival(r) && s.Serves(r) })
	}
	for _, paths := range rounds {
		reordered = append(reordered, slices.DeleteFunc(slices.Clone(paths), isAttached))
	}
	return append(reordered, slices.DeleteFunc(slices.Concat(rounds...), func(p *Path) bool { return !isAttached(p) }))
}

// attachPath logs in on a path and waits for its disks. It tries each partition once.
// An error that comes with disks is about other disks.
func (b *Backend) attachPath(ctx context.Context, p *Path, w backend.AttachOptions) (backend.Attachment, error) {
	var errs []error
	for _, r := range p.Requests {
		r.ReadOnly, r.LUNs = w.ReadOnly, p.LUNs
		s, reused, err := b.handOver(ctx, r, p)
		if s.Name == "" {
			b.log.Debug().Err(err).Stringer("path", p).Msg("login attempt failed")
			errs = append(errs, err)
			continue
		}
		var disks []ibsrp.Disk
		if err == nil && reused {
			err = b.reuse(ctx, s, r, w)
		}
		if err == nil && w.Adopt && !s.Ours() {
			err = b.driver.Adopt(ctx, &s, r.LUNs, r.ReadOnly)
		}
		emptied := w.Adopt && allRetired(p.LUNs, b.driver.Retired(s))
		if err == nil {
			disks, err = b.wantedDisks(ctx, s, reused, p.LUNs, emptied)
			initiator, _, _ := r.Identity.PortIDs(r.Target) // they have logged in
			err = acl.ExplainNoDisk(err, initiator, b.Origin(r))
		}
		if len(disks) == 0 && !reused && (err != nil || !emptied) {
			ctx, cancel := backend.CleanupContext(ctx)
			defer cancel()
			if failure := b.driver.Logout(ctx, s, true, &b.flushes); failure != nil {
				b.log.Warn().Err(failure).Str("path", s.Name).Msg("cannot remove a session that has no disks")
			}
		}
		a := b.newAttachment(s, disks)
		a.Reused = reused
		return a, err
	}
	return backend.Attachment{}, errors.Join(errs...)
}

// handOver has the kernel log in, and gives a failure its hint. It may return both a session and an error.
func (b *Backend) handOver(ctx context.Context, r ibsrp.Request, p *Path) (s ibsrp.Session, reused bool, err error) {
	s, reused, err = b.logInOnce(ctx, r, p)
	switch {
	case err == nil && !reused:
		b.warnOfTwin(s)
	case err == nil && s.State != backend.Running:
		b.log.Warn().Str("path", s.Name).Str("state",
			s.State).Msg("the path is attached but down; the kernel keeps reconnecting")
		err = b.driver.Hasten(ctx, s)
	case !r.Dest.IsValid():
		err = explainIBLogin(err)
	default:
		err = b.explainRDMACMLogin(r, err)
	}
	err = errcode.WithChannels(err, b.channels(r))
	err = acl.ExplainRefusal(err, b.Origin(r))
	return s, reused, errcode.NeedsRoot(err)
}

// logInOnce chooses the initiator extension for r and logs in, unless another program has attached the path.
func (b *Backend) logInOnce(ctx context.Context, r ibsrp.Request, p *Path) (s ibsrp.Session, reused bool, err error) {
	rivals, err := b.driver.Rivals(r)
	if err != nil {
		return s, false, err
	}
	if theirs, found := othersPath(r, rivals, p.drainedRivals); p.ChoosesExt && found {
		return theirs, true, nil
	}
	own := slices.IndexFunc(rivals, func(s ibsrp.Session) bool { return s.Serves(r) })
	attached := own >= 0
	if p.extFromMAC && attached && !rivals[own].Ours() {
		return rivals[own], true, nil
	}
	r.Pinged = !attached && b.answersPings(ctx, r)
	if !r.Dest.IsValid() && time.Since(p.heardOf) > smTrust && !attached {
		if err := b.askSM(ctx, &r); err != nil {
			return s, false, err
		}
	}
	if p.ChoosesExt && needsOwnExt(r, rivals) && !hasZero(r, rivals) {
		return b.logInAs(ctx, asFurther(r))
	}
	s, reused, err = b.logInAs(ctx, r)
	if p.ChoosesExt && takenByAnotherPort(r, err) {
		return b.logInAs(ctx, asFurther(r))
	}
	return s, reused, err
}

// logInAs logs in with r's IDs, unless a userspace session has claimed them.
func (b *Backend) logInAs(ctx context.Context, r ibsrp.Request) (s ibsrp.Session, reused bool, err error) {
	if err := b.checkUnclaimed(ctx, r); err != nil {
		return s, false, err
	}
	return b.loginUnlessDrained(ctx, r)
}

// reuse applies a login to a session that is already there.
// It refuses, before anything is changed, a session that is not what the login wants.
func (b *Backend) reuse(ctx context.Context, s ibsrp.Session, r ibsrp.Request, w backend.AttachOptions) error {
	disks, _ := b.driver.Disks(s)
	switch {
	case w.Exclusive:
		return backend.ErrAttached
	case w.ReadOnly && !s.ReadOnly() && slices.ContainsFunc(disks, func(d ibsrp.Disk) bool { return !d.ReadOnly }):
		return errcode.Wrap(errcode.InUse, errors.New("it is already attached for writing"),
			"Log "+s.Name+" out first, or leave --read-only out.")
	case len(r.Options) > 0:
		b.log.Info().Str("path", s.Name).Msg("the session keeps the tuning keys that it was made with")
	}
	if !s.Ours() {
		return nil
	}
	return b.driver.Retime(ctx, s, r.Timers)
}

// wantedDisks returns the wanted disks that a session has. Only a session of ours, or an adopted one, is changed.
// mayBeEmpty says that it is no failure if there is none.
func (b *Backend) wantedDisks(
	ctx context.Context, s ibsrp.Session, reused bool, luns []uint64, mayBeEmpty bool,
) ([]ibsrp.Disk, error) {
	var err error
	if reused && s.Ours() && s.State == backend.Running {
		err = b.driver.Want(ctx, s, luns)
	}
	if err == nil && reused && (s.Ours() || s.Tended()) && s.State == backend.Running {
		err = b.driver.Scan(ctx, s, luns)
	}
	disks, late := b.driver.AwaitDisks(ctx, s)
	if late != nil {
		late = errcode.Wrap(errcode.TimedOut, late, "dmesg says why the kernel created no block device for a LUN.")
	}
	failure := b.driver.Protect(s, disks)
	disks = slices.DeleteFunc(disks, func(d ibsrp.Disk) bool { return len(luns) > 0 && !slices.Contains(luns, d.Number) })
	if mayBeEmpty {
		return disks, cmp.Or(err, late, failure)
	}
	initiator := cmp.Or(s.Initiator, "ID of "+s.Name)
	retired := b.driver.Retired(s)
	expected := slices.DeleteFunc(slices.Clone(luns), func(n uint64) bool { return slices.Contains(retired, n) })
	missing := backend.CheckLUNs(expected, disks, func(d ibsrp.Disk) uint64 { return d.Number }, initiator)
	return disks, cmp.Or(err, late, failure, missing)
}

// allRetired reports whether retirements account for a session that has no disk at any of luns, or none at all.
func allRetired(luns, retired []uint64) bool {
	return len(retired) > 0 && !slices.ContainsFunc(luns, func(n uint64) bool { return !slices.Contains(retired, n) })
}

// TryLogin logs in on a path from [Backend.Predict] only to look, and fails if the path is attached.
// It leaves the timers of other sessions alone. If the result has disks and is not reused, call [Backend.EndTrial].
func (b *Backend) TryLogin(ctx context.Context, p *Path) (backend.Attachment, error) {
	trial := &Path{Requests: slices.Clone(p.Requests), LUNs: p.LUNs} // with the predicted IDs
	for i := range trial.Requests {
		trial.Requests[i].Trial = true
	}
	a, err := b.attachPath(ctx, trial, backend.AttachOptions{Exclusive: true})
	if a.Name == "" || a.Reused {
		unfinished := b.driver.AwaitLogin(ctx, p.Requests[0].Port)
		if unfinished != nil && ctx.Err() != nil {
			err = fmt.Errorf("%w; the kernel is still trying, and any session that it makes will be logged out", err)
		}
	}
	return a, err
}

// EndTrial logs out of what [Backend.TryLogin] has made, even if ctx has ended. It leaves a disk that is in use.
func (b *Backend) EndTrial(ctx context.Context, a backend.Attachment) error {
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	err := b.driver.Logout(ctx, SessionOf(a), false, &b.flushes)
	if err != nil && !errors.Is(err, blockdev.ErrHeld) {
		err = b.driver.Logout(ctx, SessionOf(a), true, &b.flushes)
	}
	return err
}
