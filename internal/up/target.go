package up

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/ioc"
)

// fabricName stands for the services that the rules allow. No target can have it.
const fabricName = "(fabric)"

// target is an entry of the file, or the fabric, and how far it has come.
type target struct {
	Step
	entry config.Entry
	// log starts afresh with each login or loss, and denials never.
	log, denials *changes

	// leads is that of the last attempt.
	leads leads
	// ports is that of the last attempt too, for each session's key.
	ports map[string]portsByAddress
	// deletedSockets is those that were gone before the first attempt.
	deletedSockets []string
	// before is all sessions as they were before the first attempt. hadAllLUNs says that luns had not limited t's.
	before     []backend.Attachment
	hadAllLUNs bool
	// awaited is what a diagnosis has found of the paths that Up waits for.
	awaited []error

	busy, tried bool
	// cutShort says that the last attempt was ended from outside. interrupted says that this has cost Sessions a path.
	cutShort, interrupted bool
	// due is when to try again. It is zero while there is no cause.
	due   time.Time
	pause backoff.ExponentialBackOff
	// skipped is the services that it has left out, and suppressed the keys that were suppressed then.
	skipped    []error
	suppressed []string
	// known, if set, stands in for the next attempt's scan of the fabric.
	known []ioc.Target
	// continuous says that a daemon has it.
	continuous bool
	// barred says why it must not be logged in to now.
	barred error
	said   string
}

func (rc *Reconciler) targets(hasFabric bool) (targets []*target) {
	entries := rc.Desired.Targets
	if slices.ContainsFunc(rc.Desired.Rules, func(r config.Rule) bool { return r.Allow }) &&
		(hasFabric || len(entries) == 0) {
		entries = append(slices.Clip(entries), config.Entry{
			Name: fabricName, Paths: []config.Target{{Form: config.FormIOCGUID}}, Frontend: string(backend.Kernel),
			Optional: len(entries) > 0,
		})
	}
	for _, e := range entries {
		targets = append(targets, &target{
			Step: Step{Name: e.Name, Source: strings.Join(e.Addresses, " "), Optional: rc.Desired.Optional(e)}, entry: e,
			log: &changes{out: rc.Console}, denials: &changes{out: rc.Console}, due: time.Now(),
			pause: backoff.ExponentialBackOff{InitialInterval: rc.Config.Retry.Backoff, RandomizationFactor: 0.5, Multiplier: 2},
		})
	}
	return targets
}

// Our choices, for the longest pause between attempts. It bounds how late a target is noticed.
const (
	shortPause = 2 * time.Second
	longPause  = 30 * time.Second
)

// longestPause returns the longest pause between attempts. It is long in a daemon where attempts cost others:
// a refusal is a line in the target's log, and a scan is work for the subnet manager.
func (t *target) longestPause() time.Duration {
	refused := slices.ContainsFunc(t.Errs, func(err error) bool {
		return errcode.Of(err) == errcode.Refused
	})
	if t.continuous && (refused || t.onFabric()) {
		return longPause
	}
	return shortPause
}

// permanentPause is our choice, for a refusal that a person must mend. Each one is a line in the target's log.
const permanentPause = 15 * time.Second

// attempt is the outcome of one login to all of a target's paths.
type attempt struct {
	*target
	attached []backend.Attachment
	failures []error
	leads    leads
	ports    map[string]portsByAddress
	// cutShort says that it was ended from outside, and interrupted that this has cost it a path.
	cutShort, interrupted bool
	// lackedTime says that its failures are timeouts, shortly before the deadline.
	lackedTime bool
}

func (rc *Reconciler) options(e config.Entry, suppressed resolve.Suppressed) resolve.Options {
	o := resolve.Options{
		LUNs: e.LUNs, IDExt: e.IDExt, Class: e.Class, PKey: e.PKey, RequireAll: rc.RequireAll,
		Rules: rc.Desired.Rules, Suppressed: suppressed, Fabric: e.Name == fabricName,
	}
	for _, named := range rc.Desired.Targets { // a scan must not overrule what their entries say
		for _, p := range named.Paths {
			if o.Fabric {
				o.Except = append(o.Except, resolve.NamedGUIDs(p)...)
			}
		}
	}
	return o
}

// try logs in to t once. It uses only those fields of t that never change.
func (rc *Reconciler) try(ctx context.Context, t *target, o resolve.Options) attempt {
	host, err := rc.NewHost(t.log)
	if err != nil {
		return attempt{target: t, failures: []error{err}}
	}
	defer host.Close()
	attached, failures := host.Attach(ctx, t.entry.Paths, o, rc.AttachOptions(t.entry))
	return attempt{
		target: t, attached: attached, failures: failures,
		leads: leadsOf(ctx, host, t.entry, attached), ports: portsOfEach(ctx, host, t.entry, attached),
	}
}

// AttachOptions returns how a target of the config file presents its disks.
func (rc *Reconciler) AttachOptions(e config.Entry) backend.AttachOptions {
	w := backend.AttachOptions{
		Frontend: backend.Frontend(e.Frontend), Socket: e.Socket, ReadOnly: e.ReadOnly, Join: e.Join, Adopt: true,
	}
	if w.Frontend == backend.Socket && w.Socket == "" {
		w.Socket = filepath.Join(rc.RunDir, e.Name+".sock")
	}
	return w
}

func isSkip(err error) bool {
	return errcode.SkipOf(err) != errcode.NotSkipped
}

func isDenial(err error) bool { return errcode.SkipOf(err) == errcode.Denied }

func notDenied(err error) bool { return !isDenial(err) }

// allDenied reports whether the rules leave nothing of t.
func (t *target) allDenied() bool {
	return t.Action == Skip && t.Name != fabricName && len(t.skipped) > 0 && !slices.ContainsFunc(t.skipped, notDenied)
}

// denied reports whether t is required all the same.
func (t *target) denied() bool { return t.allDenied() && !t.Optional }

// step returns t as it is reported.
func (t *target) step() Step {
	step := t.Step
	switch {
	case t.denied():
		step.Action, step.Errs = Fail, []error{errcode.Wrap(errcode.NotFound, errors.Join(t.skipped...),
			"Change the rule, or make the target optional.")}
	case t.drainedOff():
		step.Action, step.Errs = Fail, []error{errcode.Wrap(errcode.NotFound, errors.Join(t.skipped...), "")}
	case t.Action == Skip:
		step.Errs = t.skipped
	}
	return step
}

// report returns t's steps for a result: its own, and then those of its sockets, new LUNs and drained paths.
func (t *target) report(planned bool) []Step {
	step := t.step()
	if step.Action != Skip && step.Name != step.Source && step.Name != fabricName {
		step.Errs = slices.Clone(step.Errs)
		for i, err := range step.Errs {
			step.Errs[i] = fmt.Errorf("target %s: %w", step.Name, err)
		}
	}
	return slices.Concat([]Step{step}, t.socketSteps(), t.addedLUNSteps(planned), t.drainSteps())
}

// gainedPaths reports whether a login has added an address to a userspace session that t already had.
func (t *target) gainedPaths() bool {
	return slices.ContainsFunc(t.earlier(), func(before backend.Attachment) bool {
		return slices.ContainsFunc(t.Sessions, func(a backend.Attachment) bool {
			return a.Key() == before.Key() && len(a.Paths) > len(before.Paths)
		})
	})
}

// note records the outcome of an attempt. One that the deadline has cut short does not replace the one before.
func (t *target) note(a attempt) {
	t.busy, t.cutShort = false, a.cutShort
	if a.cutShort && len(a.attached) == 0 && (t.tried || a.interrupted && len(a.failures) == 0) {
		return
	}
	if a.lackedTime && len(a.attached) == 0 && len(t.Sessions) > 0 {
		t.due = time.Now().Add(t.pause.InitialInterval)
		return
	}
	if a.interrupted && len(a.failures) == 0 && len(t.Errs) > 0 { // it has not shown that they are over
		a.failures = slices.Concat(t.Errs, t.skipped)
	}
	t.tried, t.Sessions, t.Devices = true, a.attached, devicesOf(a.attached)
	t.leads, t.ports, t.interrupted = a.leads, a.ports, a.interrupted
	t.skipped = slices.DeleteFunc(slices.Clone(a.failures), func(err error) bool { return !isSkip(err) })
	t.Errs = slices.DeleteFunc(a.failures, isSkip)
	switch {
	case slices.ContainsFunc(a.attached, func(a backend.Attachment) bool { return !a.Reused }):
		t.Action = LogIn
		t.log.reset()
	case len(a.attached) > 0 && t.Action != LogIn:
		t.Action = Keep
	case len(a.attached) > 0:
	case len(t.Errs) > 0:
		t.Action = Fail
	default:
		t.Action = Skip
	}
	switch {
	case len(t.Errs) == 0:
		t.pause.Reset()
	case t.permanent():
		t.due = time.Now().Add(permanentPause)
	default:
		t.pause.MaxInterval = max(t.pause.InitialInterval, t.longestPause())
		t.due = time.Now().Add(t.pause.NextBackOff())
	}
}

// permanent reports whether no failure of t can pass unless a person acts.
func (t *target) permanent() bool {
	return len(t.Errs) > 0 && !slices.ContainsFunc(t.Errs, errcode.Retryable)
}

// onFabric reports whether a change on InfiniBand may concern it.
func (t *target) onFabric() bool {
	return slices.ContainsFunc(t.entry.Paths, func(p config.Target) bool { return p.Port == 0 })
}
