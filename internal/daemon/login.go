package daemon

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/driver"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// loginRequest is what the logins of one request share.
type loginRequest struct {
	*registry
	host *initiator
	cfg  config.Config
	how  backend.AttachOptions
	// unattended says that the daemon of a config file asks, and no person. It brings no retired LUN back,
	// and replaces no pruned disk by another.
	unattended bool
	// recordedSettings is the tunables that a new session keeps.
	recordedSettings []string
	// loadFrontend loads the driver once, and returns the frontend for new sessions.
	loadFrontend func() (backend.Frontend, error)
}

// loginResult is a session that a login has made or reused.
type loginResult struct {
	session    *user.Session
	attachment backend.Attachment
	// missing says why some disks are not attached. Its errors may be nil.
	missing []error
}

// attach logs in to every service entry that a request's targets lead to. One that fails holds up no other.
func (r *registry) attach(ctx context.Context, req *api.Request, log io.Writer) ([]backend.Attachment, []error) {
	host, cfg, err := r.newInitiator(req.Settings, log)
	if err != nil {
		return nil, []error{err}
	}
	defer host.Close()
	how := convert.DecodeAttachOptions(req.AttachOptions)
	if how.Frontend != backend.Auto && r.frontends[how.Frontend] == nil {
		return nil, []error{fmt.Errorf("the running daemon has no frontend %q", how.Frontend)}
	}
	l := &loginRequest{
		registry: r, host: host, cfg: cfg, how: how, unattended: req.Options.Suppressed != "",
		recordedSettings: withoutVia(slices.Concat(r.settings, req.Settings)),
		loadFrontend:     sync.OnceValues(func() (backend.Frontend, error) { return driver.Load(ctx, how.Frontend, r.log) }),
	}

	host.Join = how.Join
	options := convert.DecodeOptions(req.Options)
	options.PreferUDP = how.Frontend.IsAuto()
	results, failures := l.run(ctx, req.Targets, options)
	if len(results) == 0 && host.HasStartedOnRoCEv2(ctx, failures) {
		options.PreferUDP = true
		results, failures = l.run(ctx, req.Targets, options)
	}
	var attached []backend.Attachment
	var sessions []*user.Session
	for _, result := range results {
		attached, sessions = append(attached, result.attachment), append(sessions, result.session)
		failures = append(failures, result.missing...)
	}
	host.WarnOfTwins(sessions)
	return attached, failures
}

// run plans the login, and makes its attempts.
func (l *loginRequest) run(ctx context.Context, targets []config.Target, o resolve.Options) ([]loginResult, []error) {
	nexuses, failures := l.host.PlanLogin(ctx, targets, o)
	results, err := login.Each(ctx, l.cfg.Retry, nexuses, l.attempt)
	return results, append(failures, errcode.Split(err)...)
}

// withoutVia removes the choice of a local port. The recorded paths have that, and a takeover must not depend on it.
func withoutVia(settings []string) []string {
	return slices.DeleteFunc(settings, func(s string) bool { return strings.HasPrefix(s, "via=") })
}

// attempt logs in to a nexus once, or reuses the session that it has.
func (l *loginRequest) attempt(ctx context.Context, nexus *backend.Nexus) (loginResult, error) {
	key := nexus.Key()
	if m := l.byKey(key); m != nil { // it may have joined that service
		key = m.Nexus().Key()
	}
	unlock, err := l.lockKey(ctx, key)
	if err != nil {
		return loginResult{}, err
	}
	defer unlock()
	if err := l.retryTakeOver(ctx, key); err != nil {
		return loginResult{}, err
	}
	if m := l.byKey(key); m != nil {
		return l.reuse(ctx, m, nexus)
	}
	return l.open(ctx, nexus)
}

// reuse serves a login from a session that is already attached.
func (l *loginRequest) reuse(ctx context.Context, m *managedSession, asked *backend.Nexus) (loginResult, error) {
	if err := m.checkReuse(l.how); err != nil {
		return loginResult{}, err
	}
	if err := m.restoreExports(ctx); err != nil {
		return loginResult{}, err
	}
	m.logFaults()
	l.avoidExportNames(m.record.Socket, asked) // for the services that it joins
	if !l.unattended {
		return m.reuse(ctx, asked, false)
	}
	retired := m.listRetired()
	narrowed := *asked
	narrowed.LUNs = without(asked.LUNs, retired)
	allRetired := len(narrowed.LUNs) == 0 && len(retired) > 0 && (len(asked.LUNs) > 0 || len(m.listDisks()) == 0)
	if !allRetired {
		return m.reuse(ctx, &narrowed, true)
	}
	a := m.attachment()
	a.Disks, a.Reused = nil, true
	return loginResult{session: m.Session, attachment: a}, nil
}

// open makes a new session. If that gets no disk, it leaves nothing behind.
func (l *loginRequest) open(ctx context.Context, nexus *backend.Nexus) (loginResult, error) {
	frontend, err := l.loadFrontend()
	if err != nil {
		return loginResult{}, err
	}
	const tokenLen = 10
	rec := api.Record{
		Version: api.RecordVersion, Token: rand.Text()[:tokenLen], Settings: l.recordedSettings,
		Frontend: string(frontend), Socket: l.how.Socket, ReadOnly: l.how.ReadOnly,
	}
	m := l.reserve(rec, nexus, l.cfg)
	opened, err := l.host.Open(ctx, nexus, m.recoveryOptions())
	if err != nil {
		l.drop(m)
		return loginResult{}, err
	}
	m.withLock(func() { m.Session = opened })

	failures := m.addDisks(ctx, opened.Disks)
	if len(m.listDisks()) == 0 {
		removeErr := m.remove()
		l.drop(m)
		return loginResult{}, errors.Join(failures[0], removeErr)
	}
	l.add(m)
	m.log.Info().Stringer("service", nexus).Msg("logged in")
	return loginResult{opened, m.attachment(), append(failures, opened.Missing...)}, nil
}

// reuse serves a login to what is already attached. The login may name further addresses and LUNs,
// which the session keeps only if the login gets a disk.
func (m *managedSession) reuse(ctx context.Context, asked *backend.Nexus, unattended bool) (loginResult, error) {
	var failures []error
	if m.lacksServiceOf(asked) || m.lacksLUNsOf(asked) || m.lacksDisksOf(asked, unattended) {
		failures = m.extend(ctx, asked, unattended)
	}
	a := m.attachment()
	disks := slices.DeleteFunc(a.Disks, func(d backend.Disk) bool {
		return len(asked.LUNs) > 0 && !slices.Contains(asked.LUNs, d.Number)
	})
	disks, unserved := splitUnserved(disks)
	failures = append(failures, unserved...)
	missing := errors.Join(failures...)
	// Whether a session without disks will do is for the client to say.
	emptied := missing == nil && len(disks) == 0 && len(asked.LUNs) == 0 && len(a.Retired) > 0
	if missing == nil && !emptied { // otherwise the failures say better why a disk is absent
		missing = backend.CheckLUNs(asked.LUNs, disks, func(d backend.Disk) uint64 { return d.Number }, a.Initiator)
		failures = []error{missing}
	}
	if len(disks) == 0 && !emptied {
		return loginResult{}, missing
	}

	m.withLock(func() { m.reviveLocked(asked.LUNs...) })
	if err := m.merge(asked); err != nil {
		return loginResult{}, err
	}
	if !unattended { // the command waits for partitions only on a session that runs
		m.settle(ctx)
	}
	m.AwaitPaths(ctx)
	a = m.attachment()
	a.Disks = slices.DeleteFunc(a.Disks, func(d backend.Disk) bool {
		return !slices.ContainsFunc(disks, func(served backend.Disk) bool { return served.Number == d.Number })
	})
	a.Reused = true
	return loginResult{m.Session, a, failures}, nil
}

// splitUnserved returns the disks that can be opened, and a failure for each of the others.
func splitUnserved(disks []backend.Disk) (served []backend.Disk, failures []error) {
	for _, d := range disks {
		if d.Fault != backend.FaultExport {
			served = append(served, d)
			continue
		}
		err := fmt.Errorf("LUN %d: %s", d.Number, d.Problem)
		failures = append(failures, errcode.Wrap(errcode.Failed, err, "`srpinit rescan` gives it a new device."))
	}
	return served, failures
}

// checkReuse fails unless the session presents its disks as a login asks.
func (m *managedSession) checkReuse(how backend.AttachOptions) error {
	if how.Exclusive {
		return backend.ErrAttached
	}
	r := &m.record
	otherFrontend := how.Frontend != backend.Auto && string(how.Frontend) != r.Frontend
	if otherFrontend || how.Socket != r.Socket || how.ReadOnly && !r.ReadOnly {
		err := fmt.Errorf("it is already attached as %s, with another frontend or socket, or for writing", r.Name)
		hint := "Log " + r.Name + " out first, or log in as another initiator with --initiator-ext HEX."
		return errcode.Wrap(errcode.InUse, err, hint)
	}
	return nil
}

// lacksServiceOf reports whether a login joins another service to the session. That may have further disks.
func (m *managedSession) lacksServiceOf(asked *backend.Nexus) bool {
	own := m.Nexus()
	return slices.ContainsFunc(asked.Paths, func(p backend.Path) bool { return !own.HasKey(p.Key()) })
}

// lacksLUNsOf reports whether a login asks for LUNs that the session does not want yet.
func (m *managedSession) lacksLUNsOf(asked *backend.Nexus) bool {
	merged := m.Nexus()
	wanted := merged.LUNs
	merged.Merge(asked)
	return len(wanted) > 0 && !slices.Equal(wanted, merged.LUNs)
}

// lacksDisksOf reports whether a scan may now find a disk that a login asks for, and that an earlier scan left out.
func (m *managedSession) lacksDisksOf(asked *backend.Nexus, unattended bool) bool {
	if m.state() != session.Running {
		return false
	}
	if len(asked.LUNs) == 0 {
		return m.Incomplete() || !unattended && m.hasPruned()
	}
	return slices.ContainsFunc(asked.LUNs, func(number uint64) bool { return m.diskAt(number) == nil })
}

// extend adds those LUNs of a login that have no disk yet, and touches no other.
// It does not make the session want them: the caller does that with merge, if the login succeeds.
func (m *managedSession) extend(ctx context.Context, asked *backend.Nexus, unattended bool) []error {
	if m.state() != session.Running || m.lacksServiceOf(asked) {
		// A new address may be the only way to a disk, so the session needs it before the scan.
		onlyPaths := m.Nexus()
		onlyPaths.Paths, onlyPaths.Aliases = asked.Paths, asked.Aliases
		if err := m.merge(onlyPaths); err != nil {
			return []error{err}
		}
		m.AwaitPaths(ctx)
	}
	m.settle(ctx)
	if m.state() != session.Running {
		return []error{backend.ErrNoPath}
	}
	luns, failures := m.Find(ctx, asked.LUNs)
	retired := without(m.listRetired(), asked.LUNs)
	luns = slices.DeleteFunc(luns, func(l session.Info) bool {
		return m.diskAt(l.Number) != nil || slices.Contains(retired, l.Number)
	})
	if unattended {
		allowed, refusals := m.splitReplacements(luns)
		luns, failures = allowed, append(failures, refusals...)
	}
	if len(luns) == 0 {
		return failures
	}
	return append(m.addRequested(ctx, luns, asked), failures...)
}

// addRequested is openDisks for LUNs that the session does not want yet. The record includes asked while they are
// added, so that it never has a disk that it does not want. If none can be added, the record is as before.
func (m *managedSession) addRequested(ctx context.Context, luns []session.Info, asked *backend.Nexus) []error {
	m.withLock(func() { m.requested = asked })
	failures := m.openDisks(ctx, luns)
	m.withLock(func() { m.requested = nil })
	if len(failures) < len(luns) {
		return failures
	}
	if err := m.save(); err != nil {
		m.log.Warn().Err(err).Msg("cannot record that a login has failed")
	}
	return failures
}
