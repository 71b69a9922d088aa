package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// run brings a file up. One goroutine owns it, and starts another for each login.
type run struct {
	*Reconciler
	// continuous never gives up, and respects what an operator has taken away.
	continuous bool
	digest     string
	began      time.Time
	// patience is how long after that a mount waits for the targets' first answers.
	patience time.Duration

	targets []*target
	mounts  []*mount
	// dropped is what the file no longer names.
	dropped []Step
	// pruned and rescanned are when those were last done.
	pruned, rescanned time.Time

	// attempts counts the logins that have ended.
	// daemonSessions says that the daemon had sessions at the last pass.
	attempts       int
	daemonSessions bool

	// unanswered is set if the last pass has timed out on the list of sessions.
	unanswered error

	// review and progressDue are Up's. drained is the ports that a daemon last saw drained.
	review      review
	progressDue time.Time
	drained     []string

	results chan attempt
	logins  sync.WaitGroup
}

// answerShare is our choice: a silent target holds the mounts up for a third of the time at most, and leaves them
// the rest.
const answerShare = 3

func (rc *Reconciler) newRun(ctx context.Context, continuous bool) (r *run, err error) {
	r = &run{
		Reconciler: rc, continuous: continuous, digest: rc.digest(), began: time.Now(),
		patience: rc.Config.Timeout / answerShare, mounts: rc.mounts(), progressDue: time.Now().Add(firstProgress),
	}
	if deadline, ok := ctx.Deadline(); ok {
		r.patience = min(r.patience, time.Until(deadline)/answerShare)
	}
	err = rc.withHost(func(h *attach.Host) error {
		r.targets = rc.targets(h.Ports.HasFabric())
		return nil
	})
	for _, t := range r.targets {
		t.continuous = continuous
	}
	r.results = make(chan attempt, len(r.targets))
	return r, err
}

// start logs in to the targets that are due.
func (r *run) start(ctx context.Context) {
	var suppressed resolve.Suppressed
	if r.continuous {
		suppressed = SuppressedIn(r.RunDir)
	}
	for _, t := range r.targets {
		if t.busy || t.due.IsZero() || time.Now().Before(t.due) {
			continue
		}
		t.busy, t.due, t.suppressed = true, time.Time{}, suppressed.Keys()
		if t.barred != nil {
			r.results <- attempt{target: t, failures: []error{t.barred}}
			continue
		}
		o := r.options(t.entry, suppressed)
		o.Known, t.known = t.known, nil
		r.logins.Go(func() {
			limited, cancel := errcode.WithTimeout(ctx, r.Config.Timeout)
			defer cancel()
			began := time.Now()
			a := r.try(limited, t, o)
			a.lackedTime = lackedTime(ctx, began, a.failures)
			failed := len(a.failures)
			a.failures = slices.DeleteFunc(a.failures, func(err error) bool { return echoes(ctx, err) })
			a.cutShort, a.interrupted = ctx.Err() != nil, len(a.failures) < failed
			r.results <- a
		})
	}
}

// lackedTime reports whether an attempt may have failed only because ctx's deadline is near.
// Its discovery gets half of the time that is left, so it can time out before that deadline.
func lackedTime(ctx context.Context, began time.Time, failures []error) bool {
	deadline, limited := ctx.Deadline()
	other := func(err error) bool { return errcode.Of(err) != errcode.TimedOut }
	return limited && time.Until(deadline) < 2*time.Since(began) && len(failures) > 0 &&
		!slices.ContainsFunc(failures, other)
}

// await returns when logins have ended or something is due, or else after longest or at the bell.
func (r *run) await(ctx context.Context, longest time.Duration, bell, wake <-chan struct{}) (woken bool) {
	for _, t := range r.targets {
		if !t.busy && !t.due.IsZero() {
			longest = min(longest, time.Until(t.due))
		}
	}
	select {
	case a := <-r.results:
		r.note(a)
	case <-wake:
		woken = true
	case <-bell:
	case <-time.After(longest):
	case <-ctx.Done():
	}
	r.drain()
	return woken
}

func (r *run) drain() {
	for len(r.results) > 0 {
		r.note(<-r.results)
	}
}

func (r *run) note(a attempt) {
	woken := a.due
	a.note(a)
	if !woken.IsZero() { // while it was busy
		a.due = woken
	}
	r.attempts++
}

// finish waits for the logins, whose context has ended, and records what they have made.
func (r *run) finish(ctx context.Context) error {
	r.logins.Wait()
	r.drain()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	return r.change(ctx, func(s *survey) {
		r.adoptAndForget(s)
		// A login that was cut short may still end in the kernel.
		s.record.Scanning = s.record.Scanning && slices.ContainsFunc(r.targets, func(t *target) bool { return t.cutShort })
	})
}

// adopt records the sessions that the logins have found.
func (r *run) adopt(s *survey) {
	identity := r.identity()
	for _, t := range r.targets {
		for _, a := range t.Sessions {
			key := a.Key()
			if a.Ours && s.has(key) {
				made := s.record.Sessions[key]
				made.Addresses, made.Identity = slices.Compact(slices.Sorted(slices.Values(slices.Concat(made.Addresses,
					t.entry.Addresses)))), identity
				if t.Name == fabricName && !kernel.AllowedBy(a, r.Desired.Rules[:len(r.Desired.Rules)-len(r.Desired.FileRules)]) {
					made.Rules = r.Desired.ForeignRules
				}
				s.record.Sessions[key] = made
			}
			if !r.continuous {
				for _, key := range a.Keys() {
					_ = SuppressedIn(r.RunDir).Set(key, false) // at worst, a daemon would not bring it back
				}
			}
		}
	}
	if s.record.Digest == r.digest && !r.Desired.isEmpty() {
		s.rememberTargets(r.targets)
	}
}

// adoptAndForget is adopt for the end of Up. If asked to, it forgets the paths that no login has brought back.
func (r *run) adoptAndForget(s *survey) {
	r.adopt(s)
	if !r.ForgetLost || slices.ContainsFunc(r.targets, func(t *target) bool { return !t.tried }) {
		return
	}
	for _, e := range s.forgetLost() {
		r.log().Info().Msg(wire.Line(fmt.Sprintf("no longer expecting the path to %s from %s", e.Target, e.Local)))
	}
}

// prepare does what comes before the first login: it takes down what the file no longer has.
func (s *survey) prepare(ctx context.Context, targets []*target) []Step {
	s.noteBefore(targets)
	sockets := deletedSockets(s.sessions)
	for _, t := range targets {
		t.deletedSockets = sockets
	}
	return s.dropUnwanted(ctx, targets, true)
}

// dropUnwanted takes down the mounts, sessions and LUNs that the file has had, and no longer has or now denies.
func (s *survey) dropUnwanted(ctx context.Context, targets []*target, thorough bool) []Step {
	s.keepsOpened = true
	steps := s.prune(ctx, thorough)
	if !s.Desired.isEmpty() { // which is a mistake, and must not cost the record
		steps = append(steps, s.takeDownDenied(ctx, steps)...)
		s.rememberTargets(targets)
		steps = slices.Concat(steps, s.retireDropped(ctx), s.removedSteps(ctx))
	}
	for i := range steps {
		steps[i].aside = true
	}
	return steps
}

// pass does all that needs no login.
func (r *run) pass(ctx context.Context) error {
	var failure error
	err := r.change(ctx, func(s *survey) {
		r.unanswered = s.unanswered()
		failure = r.checkDigest(s)
		if failure != nil {
			return
		}
		if r.pruned.IsZero() {
			r.noteDropped(s.prepare(ctx, r.targets))
			r.pruned = time.Now()
		}
		r.adopt(s)
		if r.continuous && time.Since(r.pruned) > permanentPause &&
			(slices.ContainsFunc(r.dropped, Step.failed) || s.record.hasDroppedLUNs(s.sessions)) {
			r.noteDropped(s.dropUnwanted(ctx, r.targets, false))
			r.pruned = time.Now()
		}
		s.record.Scanning = slices.ContainsFunc(r.targets, func(t *target) bool { return t.Name == fabricName })
		r.daemonSessions = s.partial != nil ||
			slices.ContainsFunc(s.sessions, func(a backend.Attachment) bool { return a.Frontend != backend.Kernel })
		old := s.withOldIdentity()
		for _, t := range r.targets {
			t.barred = s.checkIdentity(ctx, t, old)
		}
		if r.continuous {
			r.notice(s)
			r.noticeDrains()
		}
		r.mountAll(ctx, s)
		if r.rescan(ctx, s) {
			r.mountAll(ctx, s)
		}
	})
	return cmp.Or(err, failure)
}

// checkDigest keeps a daemon from undoing an up with an older copy of the file, and has an up record its digest.
// Up ends a down only here, so that the daemon sees the digest before it resumes.
func (r *run) checkDigest(s *survey) error {
	switch {
	case r.continuous && s.record.Digest != "" && s.record.Digest != r.digest:
		return outdatedError(s.record.Digest)
	case !r.continuous && r.pruned.IsZero():
		s.record.Digest = r.digest
		return SuppressedIn(r.RunDir).Set(r.id(), false)
	}
	return nil
}

func (r *run) mountAll(ctx context.Context, s *survey) {
	named := make(map[string][]backend.Attachment)
	for _, t := range r.targets {
		if t.Name != fabricName { // which stands for unrelated targets
			named[t.Name] = t.Sessions
		}
	}
	for _, m := range r.mounts {
		ctx, cancel := s.afterCheck(ctx)
		r.mountIfDue(ctx, s, m, named)
		cancel()
	}
}

func (r *run) mountIfDue(ctx context.Context, s *survey, m *mount, named map[string][]backend.Attachment) {
	if ctx.Err() != nil || !r.continuous && m.Action != "" || r.continuous && r.leftAlone(s, m) {
		return
	}
	s.mountIfPossible(ctx, m, parentOf(m, r.mounts), func() (volume.Volume, error) {
		t := r.untried(m)
		if t == nil || time.Since(r.began) >= r.patience {
			if v, err := s.find(ctx, m, named); t == nil || !errors.Is(err, volume.ErrMissing) {
				return v, err
			}
		}
		return volume.Volume{}, errcode.Wrap(errcode.TimedOut, fmt.Errorf("%w %s", errUntried, t.title()), "")
	})
	if m.failed() {
		m.retry = time.Now().Add(pauseAfter(m.Errs))
	}
}

var errUntried = errors.New("it has waited for the login to")

// untried returns a target that may have another disk or path for m, so that the order of their answers decides
// nothing.
func (r *run) untried(m *mount) *target {
	for _, t := range r.targets {
		if !t.tried && t.entry.Frontend != string(backend.Socket) &&
			(m.entry.Source.Kind != "" || m.entry.Source.Value == t.Name) {
			return t
		}
	}
	return nil
}

// rescan looks for LUNs that were mapped after the login, if a disk is missing. It does so more and more rarely.
func (r *run) rescan(ctx context.Context, s *survey) bool {
	if !slices.ContainsFunc(r.mounts, (*mount).missing) ||
		time.Since(r.rescanned) < min(max(time.Since(r.began)/4, time.Second), r.Config.Discovery.Rescan) {
		return false
	}
	ctx, cancel := errcode.WithTimeout(ctx, r.Config.Timeout)
	defer cancel()
	_, failures := s.host.Refresh(ctx, slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
		return !s.record.remembers(a) || a.State != backend.Running || a.Frontend == backend.Socket ||
			slices.ContainsFunc(a.Disks, func(d backend.Disk) bool { return d.Problem != "" })
	}))
	if len(failures) > 0 {
		r.log().Debug().Err(errors.Join(failures...)).Msg("a rescan has failed")
	}
	r.rescanned = time.Now()
	s.readSessions(ctx)
	r.rescanFabric()
	return true
}

// rescanFabric looks for a service that was not there at the last scan, if a required disk is missing.
// A daemon watches for those.
func (r *run) rescanFabric() {
	if r.continuous || !slices.ContainsFunc(r.mounts, func(m *mount) bool {
		return m.missing() && m.entry.Source.Kind != "" && r.needs(m)
	}) {
		return
	}
	for _, t := range r.targets {
		if t.Name == fabricName && !t.busy && t.due.IsZero() {
			t.due = time.Now()
		}
	}
}

// steps returns the state of everything, in the order in which it is done.
func (r *run) steps() []Step {
	steps := slices.Clone(r.dropped)
	for _, t := range r.targets {
		steps = append(steps, t.step())
	}
	for _, m := range r.mounts {
		steps = append(steps, m.Step)
	}
	return steps
}
