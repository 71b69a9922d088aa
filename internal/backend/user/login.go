package user

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// Login opens one session for each group of services that the targets lead to.
// Whatever could not be attached is in failures, and the rest is attached all the same.
func (b *Backend) Login(
	ctx context.Context, targets []config.Target, o resolve.Options, ro RecoveryOptions,
) ([]*Session, []error) {
	sessions, failures := b.loginAsPlanned(ctx, targets, o, ro)
	if len(sessions) == 0 && b.HasStartedOnRoCEv2(ctx, failures) {
		o.PreferUDP = true
		return b.loginAsPlanned(ctx, targets, o, ro)
	}
	return sessions, failures
}

func (b *Backend) loginAsPlanned(
	ctx context.Context, targets []config.Target, o resolve.Options, ro RecoveryOptions,
) (sessions []*Session, failures []error) {
	nexuses, failures := b.PlanLogin(ctx, targets, o)
	if o.Single && len(nexuses) > 1 {
		err := fmt.Errorf("the target has %d services", len(nexuses))
		const hint = "Choose one with --id-ext, or give its line from `srpinit list -c`."
		return nil, []error{errcode.Wrap(errcode.BadInput, err, hint)}
	}
	sessions, err := login.Each(ctx, b.cfg.Retry, nexuses, func(ctx context.Context, n *backend.Nexus) (*Session, error) {
		return b.Open(ctx, n, ro)
	})
	failures = append(failures, errcode.Split(err)...)
	for _, s := range sessions {
		failures = append(failures, s.Missing...)
	}
	b.WarnOfTwins(sessions)
	return sessions, failures
}

// Open makes one attempt to log in on n, and opens its disks. It fails if there is none.
func (b *Backend) Open(ctx context.Context, n *backend.Nexus, ro RecoveryOptions) (*Session, error) {
	s, err := b.connect(ctx, n, ro)
	if err != nil {
		return nil, err
	}
	if ro.OwnLog {
		s.loginLog.Store(&b.log)
		defer s.loginLog.Store(nil)
	}
	if err := s.openWanted(ctx); err != nil {
		_ = s.Close() // the scan's failure is the one to report
		return nil, err
	}
	b.warnOfPaths(s)
	s.startRecall()
	return s, nil
}

// connect returns a session without disks. It tries the paths in order until one works, but none that has refused an
// earlier attempt for good. The others then log in together, so that none evicts that one.
func (b *Backend) connect(ctx context.Context, n *backend.Nexus, ro RecoveryOptions) (*Session, error) {
	for _, p := range n.Paths {
		if err := b.checkPath(p); err != nil {
			return nil, err
		}
	}
	s, failures := b.newSession(n, ro), b.lastFailures(n)
	for _, p := range s.paths {
		if p.Adapter == "" {
			continue
		}
		if err := p.claimIDs(ctx); err != nil { // the other paths would give another process's disks a second device
			_ = s.Close() // it has not logged in
			return nil, err
		}
	}
	for i, p := range s.paths {
		if last := failures[i]; last != nil && !login.Transient(last) {
			continue
		}
		failures[i] = b.adviseVerbs(p.Path, p.logIn(ctx))
		if failures[i] == nil {
			s.update(func() { s.plan.Active = i })
			s.startOthers(ctx, i)
			return s, nil
		}
		b.log.Debug().Err(failures[i]).Str("address", p.Address).Msg("login attempt failed")
	}
	_ = s.Close() // the logins' failures are the ones to report
	return nil, errors.Join(failures...)
}

// startOthers logs in on all paths but the first that has worked, and waits a little for that.
func (s *Session) startOthers(ctx context.Context, first int) {
	if !s.options.Recover {
		ctx, cancel := patienceWithin(ctx, loginPatience)
		defer cancel()
		fanout.Map(len(s.paths), s.paths[first+1:], func(p *path) error { return p.logIn(ctx) }) // each keeps its failure
		return
	}
	for _, p := range s.paths {
		if p.index != first {
			p.start(nexus.Start, errUntried)
		}
	}
	s.AwaitPaths(ctx)
}

// openWanted opens the wanted disks of a new session, and fails if there is none.
func (s *Session) openWanted(ctx context.Context) error {
	// Channels that cannot even carry the scan are a failed login, not an outage.
	ctx, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)
	s.spawn(func() {
		s.await(ctx, func() bool {
			state, why := s.State()
			if state != session.Running && s.allTried() {
				abandon(why)
			}
			return ctx.Err() != nil
		})
	})
	infos, failures := s.Find(ctx, s.Nexus().LUNs)
	if len(failures) == 0 {
		failures = s.CheckWanted(infos)
	}
	disks, unopened := s.OpenDisks(ctx, infos)
	failures = slices.Concat(unopened, failures)
	if len(disks) == 0 {
		return errors.Join(failures...)
	}
	s.Disks = disks
	for _, err := range failures {
		s.Missing = append(s.Missing, fmt.Errorf("%s: %w", s.lastActive().Address, err))
	}
	return nil
}

// warnOfPaths tells the caller of a login what the new session's paths lack.
func (b *Backend) warnOfPaths(s *Session) {
	for _, p := range s.listPaths() {
		if !p.runs() {
			if described := p.describe(false); described.Reason != "" && !p.drained() {
				b.log.Warn().Str("error", described.Reason).Str("address", p.Address).Str("using", s.lastActive().Address).
					Msg("a path to the same disks does not work")
			}
			continue
		}
		if p.Adapter == "" && s.lease.Differs(p.Local) {
			b.log.Warn().Stringer("local", p.Local).
				Msg("this address keeps the mad, cm, path and recovery.silence tunables of an earlier login")
		}
		n := p.nexus.Load()
		if granted := n.Depth(); p.AskedDepth > granted {
			b.log.Warn().Str("address", p.Address).Int("asked", p.AskedDepth).Int("granted", granted).
				Msg("the target or queue_depth allows a lower queue depth")
		}
		if asked, granted := s.cfg.Service.Channels, n.Channels(); asked > granted {
			b.log.Warn().Str("address", p.Address).Int("asked", asked).Int("granted", granted).
				Msg("the target allows fewer channels")
		}
	}
}

// lastFailures returns the slice that holds the result of the last login on each of n's paths.
func (b *Backend) lastFailures(n *backend.Nexus) []error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.failures[n] == nil {
		b.failures[n] = make([]error, len(n.Paths))
	}
	return b.failures[n]
}

// checkPath fails if p has no port IDs, or if CheckIDs refuses them.
func (b *Backend) checkPath(p backend.Path) error {
	if LacksGUID(p) {
		return ErrNoGUID
	}
	_, _, err := p.PortIDs()
	if err != nil || b.CheckIDs == nil {
		return err
	}
	return b.CheckIDs(p)
}

// LacksGUID reports whether p needs a GUID to be stated. On iWARP, the extension tells machines apart.
func LacksGUID(p backend.Path) bool { return p.GUID == 0 && transportOf(p) != localport.IWARP }

// DialBeside logs in on p for a short look, which must not outlive the backend's ports. It asks the target to keep
// other channels with the same port IDs, and takes no claim, so it neither evicts a session nor holds a login up.
// windows says that the channel is on an adapter, and has memory windows.
func (b *Backend) DialBeside(ctx context.Context, p backend.Path) (conn *login.Conn, windows bool, err error) {
	if LacksGUID(p) {
		return nil, false, ErrNoGUID
	}
	dialer, err := newDialer(p, b.ports, verbsConfig(b.cfg, p, p.MaxTransfer), b.ports.Endpoint)
	if err != nil {
		return nil, false, err
	}
	cfg := b.cfg.Login
	cfg.MessageSize, cfg.Multichannel = p.MessageSize, true
	conn, err = dialOn(ctx, dialer, p, cfg)
	adapter, isAdapter := dialer.(localport.Dialer)
	return conn, isAdapter && adapter.Windows(), b.adviseVerbs(p, err)
}

// dialOn makes one attempt to log in on p.
func dialOn(ctx context.Context, dialer connection.Dialer, p backend.Path, cfg login.Config) (*login.Conn, error) {
	// TCP may deliver a write that carries its data long after its channel was closed.
	cfg.NoImmediateData = cfg.NoImmediateData || transportOf(p) == localport.IWARP
	conn, err := login.DialWith(ctx, dialer, p.Identity(), p.Entry(), cfg)
	return conn, explainLogin(p, err)
}

// Glance starts a session on a channel from [Backend.DialBeside]. Commands time out after patience at the latest.
func (b *Backend) Glance(conn *login.Conn, p backend.Path, patience time.Duration) *session.Session {
	cfg := b.cfg.Session
	cfg.QueueDepth, cfg.MaxTransfer = p.QueueDepth, p.MaxTransfer
	cfg.CommandTimeout = min(cfg.CommandTimeout, patience)
	return session.New(conn, cfg)
}

// explainLogin gives a failed login on p its hint.
func explainLogin(p backend.Path, err error) error {
	switch {
	case err == nil:
		return nil
	case p.OnFabric():
		err = explainOnFabric(err)
	case isInvalidService(err) && !ib.IsPortService(p.ServiceID):
		address := net.JoinHostPort(p.Address, "PORT")
		return errcode.Wrap(errcode.Refused, err,
			fmt.Sprintf("On RoCE, Linux's target listens on a port, not a service ID: name it as %s.", address))
	default:
		err = errcode.OnFabric(err, transportOf(p).CheckPeerHint())
	}
	err = errcode.WithChannels(err, 1)
	return acl.ExplainRefusal(err, Origin(p))
}

func isInvalidService(err error) bool {
	rej, ok := errors.AsType[*connection.RejectError](err)
	return ok && rej.Reason == ib.RejectInvalidServiceID
}
