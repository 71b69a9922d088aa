package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/linux/flock"
)

// pollTime is our choice: how often Up looks for a disk that it waits for.
const pollTime = 250 * time.Millisecond

// Up attaches and mounts what the file names, and takes down what it no longer does.
// It waits for what is required until ctx ends, and ends with a diagnosis. Each step says how it went.
func (rc *Reconciler) Up(ctx context.Context) ([]Step, error) {
	leave, err := rc.lockState(ctx, flock.Shared)
	if err != nil {
		return explainInterruption(ctx, nil, err)
	}
	defer leave()
	r, err := rc.newRun(ctx, false)
	if err != nil {
		return nil, err
	}
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	logins, stop := context.WithCancelCause(ctx)
	err = r.bringUp(ctx, logins)
	if errors.Is(err, errInterrupted) {
		interrupt(err)
	}
	stop(errUnawaited)
	if ctx.Err() != nil {
		err = interruption(ctx)
	}
	finishErr := r.finish(ctx)
	r.narrateSkips()
	mapsErr := r.awaitMaps(ctx)
	err = cmp.Or(err, finishErr, mapsErr)
	steps := r.conclude(cmp.Or(r.unanswered, interruption(ctx), context.Cause(ctx), err, errUnawaited))
	if err == nil && r.unanswered == nil {
		r.diagnose(ctx, steps)
	}
	return explainInterruption(ctx, append(steps, rc.rootSteps()...), err)
}

// bringUp returns when there is nothing more to wait for, or ctx ends. The logins that it starts may outlast it.
func (r *run) bringUp(ctx, logins context.Context) error {
	for {
		if r.pruned.IsZero() || slices.ContainsFunc(r.mounts, r.mayMount) {
			if err := r.pass(ctx); err != nil {
				return err
			}
		}
		if ctx.Err() != nil || r.settled() && !r.awaitsPaths(ctx) {
			return nil
		}
		r.start(logins)
		r.narrate()
		r.showProgress(ctx)
		r.await(ctx, pollTime, nil, nil)
		if r.downWaits() {
			return errInterrupted
		}
	}
}

// mayMount reports whether a look at the machine could decide m.
func (r *run) mayMount(m *mount) bool {
	return m.Action == "" && (r.untried(m) == nil || time.Since(r.began) >= r.patience)
}

// settled reports whether there is nothing more to wait for. What is optional gets one attempt.
func (r *run) settled() bool {
	var doomed bool // a required target will not come, so its disks will not
	for _, t := range r.targets {
		switch {
		case !t.tried || t.busy && len(t.Errs) == 0: // a rescan may be in the middle of a login
			return false
		case t.denied() || t.drainedOff():
			doomed = true
		case t.Optional || len(t.Errs) == 0 || !t.failed() && !r.RequireAll:
		case t.permanent() && !r.Patient:
			doomed = true
		default:
			return false
		}
	}
	return !r.awaitsMount(doomed)
}

func (r *run) awaitsMount(doomed bool) bool {
	return slices.ContainsFunc(r.mounts, func(m *mount) bool {
		if m.Action != "" {
			return false
		}
		own := slices.IndexFunc(r.targets, func(t *target) bool {
			return m.entry.Source.Kind == "" && t.Name == m.entry.Source.Value
		})
		unreachable := doomed
		if own >= 0 {
			t := r.targets[own]
			unreachable = doomed || t.Action == Skip || t.failed() && t.permanent() && !r.Patient
		}
		return !m.found.IsZero() || r.needs(m) && !unreachable
	})
}

// needs reports whether m is required, or has a mount in it that is.
func (r *run) needs(m *mount) bool {
	return !m.Optional || slices.ContainsFunc(r.mounts, func(child *mount) bool {
		return parentOf(child, r.mounts) == m && r.needs(child)
	})
}

// conclude returns the steps, and fails what is still awaited.
func (r *run) conclude(cause error) []Step {
	steps := slices.Clone(r.dropped)
	for _, t := range r.targets {
		if t.Action == Keep && t.gainedPaths() {
			t.Action = LogIn
		}
		steps = append(steps, t.report(false)...)
	}
	for _, m := range r.mounts {
		steps = append(steps, m.Step)
	}
	for i, s := range steps {
		if s.Action != "" {
			continue
		}
		steps[i].Action = Fail
		if len(s.Errs) == 0 {
			steps[i].Errs = []error{fmt.Errorf("%s: %w", s.title(), cause)}
		}
	}
	return steps
}
