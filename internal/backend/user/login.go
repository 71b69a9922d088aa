package user

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// Login opens one session for each service entry that the targets lead to.
// Whatever could not be attached is in failures, and the rest is attached all the same.
func (b *Backend) Login(
	ctx context.Context, targets []config.Target, o resolve.Options, ro RecoveryOptions,
) (sessions []*Session, failures []error) {
	nexuses, failures := b.Plan(ctx, targets, o)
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
	return sessions, failures
}

// Open makes one attempt to log in on n. It tries the paths in order, but none that has refused
// an earlier attempt for good.
func (b *Backend) Open(ctx context.Context, n *backend.Nexus, ro RecoveryOptions) (*Session, error) {
	failures := b.lastFailures(n)
	for n.Active = 0; n.Active < len(n.Paths); n.Active++ {
		if last := failures[n.Active]; last != nil && !login.Transient(last) {
			continue
		}
		address := n.Paths[n.Active].Address
		s, err := b.openActive(ctx, n, ro)
		failures[n.Active] = err
		if err != nil {
			b.log.Debug().Err(err).Str("address", address).Msg("login attempt failed")
			continue
		}
		for i, err := range failures[:n.Active] {
			if errors.Is(err, errDrained) {
				continue
			}
			s.dialer.conditions.seed(i, err)
			b.log.Warn().Err(err).Str("address", n.Paths[i].Address).Str("using", address).
				Msg("a path to the same target port does not work")
		}
		return s, nil
	}
	return nil, errors.Join(failures...)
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

// openActive logs in on n's active path, and scans for disks.
func (b *Backend) openActive(ctx context.Context, n *backend.Nexus, ro RecoveryOptions) (*Session, error) {
	p := n.Paths[n.Active]
	if err := b.checkPath(p); err != nil {
		return nil, err
	}
	s := b.newSession(n, ro)
	conn, err := s.dialer.dial(ctx, n.Active, b.cfg.Login.Multichannel)
	if err != nil {
		_ = s.dialer.Close() // the login's failure is the one to report
		return nil, err
	}
	if s.dialer.lease.Differs(p.Local) {
		b.log.Warn().Stringer("local", p.Local).
			Msg("this address keeps the mad, cm, path and recovery.silence tunables of an earlier login")
	}
	// A channel that cannot even carry the scan is a failed login, not an outage.
	ctx, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)
	if ro.Recover {
		recovery := b.recovery(s, ro, abandon)
		recovery.NotifyFence = func(e session.FenceEvent) {
			logFence(&ro.Log, s.dialer.address(), e)
			if ro.OwnLog && ctx.Err() == nil { // the caller is still waiting
				logFence(&b.log, s.dialer.address(), e)
			}
		}
		s.start(session.NewRecovering(conn, b.sessionConfig(p, n.Paths), recovery), ro)
	} else {
		s.start(session.New(conn, b.sessionConfig(p, n.Paths)), ro)
	}
	disks, failures := s.scan(ctx)
	if len(disks) == 0 {
		_ = s.Close() // the scan's failure is the one to report
		return nil, failures[0]
	}
	s.Disks = disks
	for _, err := range failures {
		s.Missing = append(s.Missing, fmt.Errorf("%s: %w", p.Address, err))
	}
	if granted := s.Depth(); p.AskedDepth > granted {
		b.log.Warn().Str("address", p.Address).Int("asked", p.AskedDepth).Int("granted", granted).
			Msg("the target or queue_depth allows a lower queue depth")
	}
	return s, nil
}

// checkPath fails if p has no port IDs, or if CheckIDs refuses them.
func (b *Backend) checkPath(p backend.Path) error {
	if p.GUID == 0 {
		return ErrNoGUID
	}
	initiator, target, err := p.PortIDs()
	if err != nil || b.CheckIDs == nil {
		return err
	}
	return b.CheckIDs(initiator, target)
}

// DialBeside logs in on p for a short look, which must not outlive the backend's ports. It asks the target to keep
// other channels with the same port IDs, and takes no claim, so it neither evicts a session nor holds a login up.
func (b *Backend) DialBeside(ctx context.Context, p backend.Path) (*login.Conn, error) {
	if p.GUID == 0 {
		return nil, ErrNoGUID
	}
	endpoint, err := b.ports.Endpoint(p.Local)
	if err != nil {
		return nil, err
	}
	cfg := b.cfg.Login
	cfg.MessageSize, cfg.Multichannel = p.MessageSize, true
	conn, err := login.Dial(ctx, endpoint.CM(), p.Identity(), p.Entry(), cfg)
	return conn, explainLogin(p, err)
}

// Glance starts a session on a channel from [Backend.DialBeside]. Commands time out after patience at the latest.
func (b *Backend) Glance(conn *login.Conn, p backend.Path, patience time.Duration) *session.Session {
	cfg := b.sessionConfig(p, nil)
	cfg.CommandTimeout = min(cfg.CommandTimeout, patience)
	return session.New(conn, cfg)
}

// explainLogin gives a failed login on p its hint.
func explainLogin(p backend.Path, err error) error {
	rej, ok := errors.AsType[*connection.RejectError](err)
	if ok && rej.Reason == ib.RejectInvalidServiceID && !ib.IsPortService(p.ServiceID) {
		address := net.JoinHostPort(p.Address, "PORT")
		return errcode.Wrap(errcode.Refused, err,
			fmt.Sprintf("On RoCE, Linux's target listens on a port, not a service ID: name it as %s.", address))
	}
	err = errcode.OnRoCE(err)
	err = errcode.WithChannels(err, 1)
	return acl.ExplainRefusal(err, Origin(p))
}
