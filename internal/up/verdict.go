package up

import (
	"context"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/wire"
)

// Our choices.
const (
	// reviewTime is how often Up makes a diagnosis while it waits for a path.
	reviewTime = time.Second
	// reconnectTime is how long a session that has been down for longer than the timeout still gets. It covers
	// one reconnect, in case the target has just been mended.
	reconnectTime = 10 * time.Second
	// diagnosisTime bounds the last diagnosis, which may come after the deadline.
	diagnosisTime = 10 * time.Second
)

// review is the diagnosis that Up has last made while it waited.
type review struct {
	report health.Report
	at     time.Time
	// final says that it has ended the wait.
	final bool
}

// awaitsPaths reports whether the diagnosis lacks paths that Up must wait for. If so, it has their targets try again.
func (r *run) awaitsPaths(ctx context.Context) bool {
	doomed := slices.ContainsFunc(r.steps(), func(s Step) bool { return s.failed() && !s.Optional })
	if r.Patient || doomed || !slices.ContainsFunc(r.targets, r.mayLackPaths) {
		return false
	}
	if time.Since(r.review.at) < reviewTime {
		return true
	}
	_ = r.change(ctx, r.adoptAndForget) // finish meets the same failure
	report, _ := r.Health(probing(ctx, r.steps()))
	r.review = review{report: report, at: time.Now(), final: ctx.Err() == nil}
	for _, t := range r.targets {
		t.awaited = r.awaitedOf(t, report)
		if t.awaited == nil {
			continue
		}
		r.review.final = false
		if !t.busy && t.due.IsZero() {
			t.due = time.Now().Add(shortPause)
		}
	}
	return !r.review.final
}

// mayLackPaths reports whether a diagnosis could make Up wait for t. A session that it has just made is running.
func (r *run) mayLackPaths(t *target) bool {
	reused := slices.ContainsFunc(t.Sessions, func(a backend.Attachment) bool { return a.Reused })
	return !t.Optional && t.IsUp() && (reused || r.RequireAll || t.entry.MinPaths > 0)
}

// awaitedOf returns the findings about t if it lacks paths that are required, and that may come. Otherwise it is nil.
func (r *run) awaitedOf(t *target, report health.Report) (awaited []error) {
	if !r.mayLackPaths(t) {
		return nil
	}
	for _, found := range report.Targets {
		if !t.is(found) || !r.worthWaiting(t, found) {
			continue
		}
		for _, f := range report.Findings {
			if f.Target == found.Name && f.Cause != health.CauseDrained {
				awaited = append(awaited, f.Err())
			}
		}
	}
	return awaited
}

// worthWaiting reports whether found lacks paths that t needs, and could get them while the drains last.
func (r *run) worthWaiting(t *target, found health.Target) bool {
	var drained, stale int
	for _, p := range found.Paths {
		switch {
		case p.State == backend.Drained:
			drained++
		case p.State == health.Lost && !t.awaitsLogin():
			stale++
		case p.State == health.Stalled, !p.DownSince.IsZero() && r.began.Sub(p.DownSince) > r.Config.Timeout:
			stale++
		}
	}
	switch {
	case found.Running == 0 && len(found.Paths) > drained+stale:
		return true
	case found.Running == 0:
		return stale > 0 && time.Since(r.began) < reconnectTime
	case r.RequireAll && found.Running+drained < len(found.Paths):
		return !t.permanent()
	}
	return found.Running < t.entry.MinPaths && (drained == 0 || len(found.Paths)-drained >= t.entry.MinPaths)
}

// awaitsLogin reports whether a login to t has failed, and may work later.
func (t *target) awaitsLogin() bool { return len(t.Errs) > 0 && !t.permanent() }

// is reports whether a target of a diagnosis is s, or one of the services that s stands for.
func (s Step) is(found health.Target) bool {
	if s.Name != fabricName {
		return !s.IsMount && found.Configured && found.Name == s.Name
	}
	return !found.Configured && slices.ContainsFunc(found.Paths, func(p health.Path) bool {
		return hasSession(s.Sessions, p.Session)
	})
}

// diagnose ends an Up with the diagnosis of the machine. A boot needs only its root, and goes without.
func (r *run) diagnose(ctx context.Context, steps []Step) {
	if r.Patient {
		return
	}
	report := r.review.report
	addsDisks := func(s Step) bool { return s.Action == LogIn || s.Action == Attach }
	if !r.review.final || slices.ContainsFunc(steps, addsDisks) {
		limit := min(diagnosisTime, max(r.Config.Timeout, time.Second))
		ctx, cancel := errcode.WithTimeout(context.WithoutCancel(ctx), limit)
		defer cancel()
		report, _ = r.Health(probing(ctx, steps))
	}
	r.judge(steps, report, nil)
}

// probing returns the context for a diagnosis of the steps. It allows trial logins, which a target logs, only if
// a session has several paths: nothing else shows at once that one refuses.
func probing(ctx context.Context, steps []Step) context.Context {
	hasSeveral := func(a backend.Attachment) bool { return len(a.Paths) > 1 }
	if slices.ContainsFunc(steps, func(s Step) bool { return slices.ContainsFunc(s.Sessions, hasSeveral) }) {
		return ctx
	}
	return attach.WithRecentProbes(ctx)
}

// judge gives the steps what a diagnosis has found of them, and logs the rest as warnings.
// It drops the findings for which mended, if set, is true.
func (rc *Reconciler) judge(steps []Step, report health.Report, mended func(Step, health.Finding) bool) {
	explained := make(map[int]bool)
	for i, s := range steps {
		explained[i] = s.failed()
	}
	for _, f := range report.Findings {
		i := stepAbout(steps, report, f)
		if i >= 0 && (explained[i] || mended != nil && mended(steps[i], f)) {
			continue
		}
		if i < 0 || !rc.charge(&steps[i], f, report) {
			text := f.Level.String() + ": " + f.Text + ". " + rc.command().Fit(f.Next)
			rc.log().Warn().Str("cause", string(f.Cause)).Msg(wire.Line(text))
		}
	}
	if rc.Diagnosed != nil {
		rc.Diagnosed(report)
	}
}

// stepAbout returns the index of the file's target or mount that f is about, or -1.
func stepAbout(steps []Step, report health.Report, f health.Finding) int {
	return slices.IndexFunc(steps, func(s Step) bool {
		if s.aside {
			return false
		}
		if f.Mount != "" {
			return s.IsMount && s.Name == f.Mount
		}
		return slices.ContainsFunc(report.Targets, func(t health.Target) bool { return t.Name == f.Target && s.is(t) })
	})
}

// charge notes a finding in its step, and reports whether it has become one of the step's errors.
// The findings of a report come worst first.
func (rc *Reconciler) charge(s *Step, f health.Finding, report health.Report) bool {
	err := errcode.Wrap(codeOf(f, report), f.Err(), f.Next)
	switch {
	case f.Level == health.Failed && !s.failed():
		s.Action, s.diagnosed = Fail, true
		s.Errs = slices.Insert(slices.Clone(s.Errs), 0, err)
		return true
	case s.failed():
	case f.Cause == health.CauseTooFewPaths || rc.RequireAll && !s.Optional:
		s.Degraded, s.short = true, true
	default:
		s.Degraded = true
		return false
	}
	if s.Action == Skip {
		return false
	}
	s.Errs = append(slices.Clip(s.Errs), err)
	return true
}

// codeOf returns the code that a login or a mount has when it meets the same cause.
func codeOf(f health.Finding, report health.Report) errcode.Code {
	refused := slices.ContainsFunc(report.Findings, func(other health.Finding) bool {
		return other.Target == f.Target && other.Cause == health.CauseRefused
	})
	switch {
	case f.Cause == health.CauseRefused, f.Cause == health.CauseNoPath && refused:
		return errcode.Refused
	case f.Cause == health.CauseNoPath, f.Cause == health.CauseStalled:
		return errcode.TimedOut
	case f.Cause == health.CauseNotAttached, f.Cause == health.CauseNoAdapter, f.Cause == health.CauseNoDisk:
		return errcode.NotFound
	}
	return errcode.Failed
}

// Verdict returns the failure that decides the exit code, or nil.
func (rc *Reconciler) Verdict(steps []Step) error {
	for _, diagnosed := range []bool{false, true} { // what up could not do says more than what follows from it
		for _, s := range steps {
			if s.failed() && !s.Optional && s.diagnosed == diagnosed {
				return s.Errs[0]
			}
		}
	}
	for _, s := range steps {
		if (rc.RequireAll || s.short) && !s.Optional && s.Action != Skip && len(s.Errs) > 0 {
			return errcode.Wrap(errcode.Partial, s.Errs[0], "")
		}
	}
	return nil
}
