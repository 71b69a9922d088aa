package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/login"
)

// smTrust is our choice: how long after its last answer the subnet manager need not be asked before a login.
const smTrust = 200 * time.Millisecond

// tidyTime is our choice: it bounds what must be done even when the deadline has passed.
const tidyTime = 30 * time.Second

func tidying(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), tidyTime)
}

// attachKernel has the kernel log in on every path to the targets.
func (h *Host) attachKernel(ctx context.Context, targets []config.Target, o resolve.Options, w Wish) (attached []Attachment, failures []error) {
	rounds, failures := h.planKernel(ctx, targets, o)
	type result struct {
		Attachment
		path *kernelPath
		gap  error
	}
	results := make(map[*kernelPath]result)
	ordered := h.newPathsFirst(rounds)
	for n, paths := range ordered {
		othersWait := len(slices.Concat(ordered[n+1:]...)) > 0
		connected, err := login.Each(ctx, h.cfg.Retry, paths, func(ctx context.Context, p *kernelPath) (result, error) {
			began := time.Now()
			a, err := h.attachPath(ctx, p, w)
			if othersWait && errors.Is(err, connection.ErrTimeout) && time.Since(began) >= h.cfg.Kernel.LoginTimeout {
				err = withoutRetry(err) // each such attempt may hold the local port for a minute
			}
			if len(a.Disks) > 0 && err != nil {
				return result{a, p, fmt.Errorf("%v: %w", p, err)}, nil
			}
			return result{a, p, nil}, err
		})
		for _, failure := range errcode.Split(err) {
			if errors.Is(failure, ibsrp.ErrNoSM) { // a deadline has put its own advice in front
				failure = onInfiniBand(failure, errcode.CheckSM)
			}
			failures = append(failures, failure)
		}
		for _, r := range connected {
			results[r.path] = r
		}
	}
	for _, p := range slices.Concat(rounds...) {
		if r, ok := results[p]; ok {
			attached = append(attached, r.Attachment)
			failures = append(failures, errcode.Split(r.gap)...)
		}
	}
	failures = append(failures, h.tune(ctx, attached)...)
	for _, r := range results {
		h.warnOfDeviations(r.kernel, r.path.requests[0])
	}
	return attached, failures
}

// withoutRetry keeps a failure's text, kind and advice, but not its cause, which [login.Transient] goes by.
func withoutRetry(err error) error {
	kind, next := errcode.Classify(err)
	return errcode.Wrap(kind, errors.New(err.Error()), next)
}

// newPathsFirst moves the paths that are attached to a last round, so that no new one waits for their scans.
func (h *Host) newPathsFirst(rounds [][]*kernelPath) (reordered [][]*kernelPath) {
	if len(rounds) < 2 {
		return rounds
	}
	sessions, _ := h.driver.Sessions() // the logins report that
	isAttached := func(p *kernelPath) bool {
		r := p.requests[0]
		return slices.ContainsFunc(sessions, func(s ibsrp.Session) bool { return s.IsRival(r) && s.Serves(r) })
	}
	for _, paths := range rounds {
		reordered = append(reordered, slices.DeleteFunc(slices.Clone(paths), isAttached))
	}
	return append(reordered, filter(slices.Concat(rounds...), isAttached))
}

// attachPath tries each partition once. An error that comes with disks is about other disks.
func (h *Host) attachPath(ctx context.Context, p *kernelPath, w Wish) (Attachment, error) {
	var errs []error
	for _, r := range p.requests {
		r.ReadOnly, r.LUNs = w.ReadOnly, p.luns
		s, reused, err := h.handOver(ctx, r, p)
		if s.Name == "" {
			h.log.Debug().Err(err).Stringer("path", p).Msg("login attempt failed")
			errs = append(errs, err)
			continue
		}
		var disks []ibsrp.Disk
		if err == nil && reused {
			err = h.reuse(ctx, s, r, w)
		}
		if err == nil {
			disks, err = h.kernelDisks(ctx, s, reused, p.luns)
			initiator, _, _ := r.Identity.PortIDs(r.Target) // they have logged in
			err = withMappedNames(err, initiator, h.origin(r))
		}
		if len(disks) == 0 && !reused {
			ctx, cancel := tidying(ctx)
			defer cancel()
			if failure := h.driver.Logout(ctx, s, true, &h.flushes); failure != nil {
				h.log.Warn().Err(failure).Str("path", s.Name).Msg("cannot remove a session that has no disks")
			}
		}
		a := kernelAttachment(s, disks)
		a.Reused = reused
		return a, err
	}
	return Attachment{}, errors.Join(errs...)
}

// handOver may return both a session and an error.
func (h *Host) handOver(ctx context.Context, r ibsrp.Request, p *kernelPath) (s ibsrp.Session, reused bool, err error) {
	s, reused, err = h.logInOnce(ctx, r, p)
	switch {
	case err == nil && !reused:
		h.warnOfTwin(s)
	case err == nil && s.State != Running:
		h.log.Warn().Str("path", s.Name).Str("state", s.State).Msg("the path is attached but down; the kernel keeps reconnecting")
		err = h.driver.Hasten(ctx, s)
	case !r.Dest.IsValid():
		err = explainIBLogin(err)
	default:
		err = h.explainRDMACMLogin(r, err)
	}
	return s, reused, errcode.NeedsRoot(withACLNames(withChannels(err, h.channels(r)), h.origin(r)))
}

func (h *Host) logInOnce(ctx context.Context, r ibsrp.Request, p *kernelPath) (s ibsrp.Session, reused bool, err error) {
	rivals, err := h.driver.Rivals(r)
	if err != nil {
		return s, false, err
	}
	if theirs, found := othersPath(r, rivals); p.choosesExt && found {
		return theirs, true, nil
	}
	if !r.Dest.IsValid() && time.Since(p.heardOf) > smTrust && !slices.ContainsFunc(rivals, func(s ibsrp.Session) bool { return s.Serves(r) }) {
		if err := h.askSM(ctx, &r); err != nil {
			return s, false, err
		}
	}
	if p.choosesExt && needsOwnExt(r, rivals) && !hasZero(r, rivals) {
		return h.logInAs(ctx, asFurther(r))
	}
	s, reused, err = h.logInAs(ctx, r)
	if p.choosesExt && takenByAnotherPort(r, err) {
		return h.logInAs(ctx, asFurther(r))
	}
	return s, reused, err
}

func (h *Host) logInAs(ctx context.Context, r ibsrp.Request) (s ibsrp.Session, reused bool, err error) {
	initiator, target, err := r.Identity.PortIDs(r.Target)
	if err == nil {
		err = localport.CheckClaim(ctx, initiator, target)
	}
	if err != nil {
		return s, false, err
	}
	return h.driver.Login(ctx, r)
}

// channels returns the most channels that the kernel opens for r. Left to itself, it takes no more than one a CPU.
func (h *Host) channels(r ibsrp.Request) int {
	return cmp.Or(r.Options["ch_count"], int(sysfs.At(h.driver.Root, "sys/module/ib_srp/parameters").Number("ch_count")), runtime.NumCPU())
}

func explainIBLogin(err error) error {
	if rej, ok := errors.AsType[*connection.RejectError](err); ok && rej.Reason == ib.RejectInvalidServiceID {
		return errcode.Wrap(errcode.Refused, err, "Compare service_id with `srpinit list -c`, or wait if the target is starting.")
	}
	if errors.Is(err, ibsrp.ErrNoSM) {
		return onInfiniBand(err, errcode.CheckSM)
	}
	return onInfiniBand(err, "`srpinit list` shows whether the subnet manager and the target's software answer.")
}

// warnOfDeviations names each stated value that the session does not have. The kernel changes them without a word.
func (h *Host) warnOfDeviations(s ibsrp.Session, r ibsrp.Request) {
	for _, d := range h.driver.Deviations(s, r) {
		event := h.log.Warn().Str("path", s.Name)
		event = numberOrWord(event, "asked", d.Asked)
		event = numberOrWord(event, "granted", d.Granted)
		event.Msg("the session does not have the stated " + d.Key)
	}
}

func numberOrWord(event *zerolog.Event, key, value string) *zerolog.Event {
	if n, err := strconv.Atoi(value); err == nil {
		return event.Int(key, n)
	}
	return event.Str(key, value)
}

func (h *Host) warnOfTwin(s ibsrp.Session) {
	others, _ := h.driver.Sessions() // only for a warning
	for _, other := range others {
		if other.Name != s.Name && other.Port == s.Port && other.IOCGUID == s.IOCGUID && other.IDExt == s.IDExt && other.Address() == s.Address() {
			h.log.Warn().Str("path", s.Name).Str("other", other.Name).
				Msg("this path is now attached twice, once under another initiator ID; that of srp_daemon -n is --initiator-ext target-guid")
		}
	}
}

// ErrAttached refuses a login that must have a path to itself.
var ErrAttached = errcode.Wrap(errcode.InUse, errors.New("it is already attached, and --foreground would log it out"), "Leave --foreground out.")

// reuse refuses, before anything is changed, a session that is not what the login wants.
func (h *Host) reuse(ctx context.Context, s ibsrp.Session, r ibsrp.Request, w Wish) error {
	disks, _ := h.driver.Disks(s)
	switch {
	case w.Exclusive:
		return ErrAttached
	case w.ReadOnly && !s.ReadOnly() && slices.ContainsFunc(disks, func(d ibsrp.Disk) bool { return !d.ReadOnly }):
		return errcode.Wrap(errcode.InUse, errors.New("it is already attached for writing"), "Log "+s.Name+" out first, or leave --read-only out.")
	case len(r.Options) > 0:
		h.log.Info().Str("path", s.Name).Msg("the session keeps the tuning keys that it was made with")
	}
	if !s.Ours() {
		return nil
	}
	return h.driver.Retime(ctx, s, r.Timers)
}

// kernelDisks returns the wanted disks that a session has. Only a session of ours is changed.
func (h *Host) kernelDisks(ctx context.Context, s ibsrp.Session, reused bool, luns []uint64) ([]ibsrp.Disk, error) {
	var err error
	if reused && s.Ours() && s.State == Running {
		err = h.driver.Want(ctx, s, luns)
	}
	disks, late := h.driver.AwaitDisks(ctx, s)
	if late != nil {
		late = errcode.Wrap(errcode.TimedOut, late, "dmesg says why the kernel has made no disk of a LUN.")
	}
	failure := h.driver.Protect(s, disks)
	disks = slices.DeleteFunc(disks, func(d ibsrp.Disk) bool { return len(luns) > 0 && !slices.Contains(luns, d.Number) })
	return disks, cmp.Or(err, late, failure, CheckLUNs(luns, disks, func(d ibsrp.Disk) uint64 { return d.Number }, cmp.Or(s.Initiator, "ID of "+s.Name)))
}
