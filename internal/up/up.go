package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/flock"
)

// pollTime is our choice: how often Up looks for a disk that it waits for.
const pollTime = 250 * time.Millisecond

// Up attaches and mounts what the file names, and takes down what it no longer does.
// It waits for what is required until ctx ends. Each step says how it went.
func (rc *Reconciler) Up(ctx context.Context) ([]Step, error) {
	leave, err := rc.lockState(ctx, flock.Shared)
	if err != nil {
		return nil, err
	}
	defer leave()
	r, err := rc.newRun(ctx, false)
	if err != nil {
		return nil, err
	}
	logins, stop := context.WithCancel(ctx)
	defer stop()
	for {
		if r.pruned.IsZero() || slices.ContainsFunc(r.mounts, r.mayMount) {
			err = r.pass(ctx)
		}
		if err != nil || r.settled() || ctx.Err() != nil {
			break
		}
		r.start(logins)
		r.narrate()
		r.await(ctx, pollTime, nil, nil)
		if rc.downWaits() {
			err = errInterrupted
			break
		}
	}
	stop()
	if ctx.Err() != nil {
		err = nil
	}
	finishErr := r.finish(ctx)
	r.narrateSkips()
	mapsErr := r.awaitMaps(ctx)
	err = cmp.Or(err, finishErr, mapsErr)
	ended := context.Cause(ctx)
	steps := r.conclude(cmp.Or(r.unanswered, ended, err, context.Canceled))
	return append(steps, rc.rootSteps()...), err
}

// mayMount reports whether a look at the machine could decide m.
func (r *run) mayMount(m *mount) bool {
	return m.Action == "" && (r.untried(m) == nil || time.Since(r.began) >= r.patience)
}

var errInterrupted = errors.New("`srpinit down` has interrupted it")

// settled reports whether there is nothing more to wait for. What is optional gets one attempt.
func (r *run) settled() bool {
	var doomed bool // a required target will not come, so its disks will not
	for _, t := range r.targets {
		switch {
		case !t.tried || t.busy && len(t.Errs) == 0: // a rescan may be in the middle of a login
			return false
		case t.denied():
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

// conclude fails what is still awaited.
func (r *run) conclude(cause error) []Step {
	steps := r.steps()
	for i := range steps {
		s := &steps[i]
		if s.Action == "" {
			s.Action = Fail
			if len(s.Errs) == 0 {
				s.Errs = []error{fmt.Errorf("%s: %w", s.Name, cause)}
			}
		}
		if s.IsMount || s.Name == s.Source || s.Name == fabricName {
			continue
		}
		s.Errs = slices.Clone(s.Errs)
		for j, err := range s.Errs {
			s.Errs[j] = fmt.Errorf("target %s: %w", s.Name, err)
		}
	}
	return steps
}

// Verdict returns the failure that decides the exit code, or nil.
func (rc *Reconciler) Verdict(steps []Step) error {
	for _, s := range steps {
		if s.failed() && !s.Optional {
			return s.Errs[0]
		}
	}
	for _, s := range steps {
		if rc.RequireAll && !s.Optional && s.Action != Skip && len(s.Errs) > 0 {
			return errcode.Wrap(errcode.Partial, s.Errs[0], "")
		}
	}
	return nil
}
