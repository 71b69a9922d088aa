package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// Login opens one session for each service entry that the targets lead to. Whatever could
// not be attached is in failures, and the rest is attached all the same.
func (h *Host) Login(ctx context.Context, targets []config.Target, o resolve.Options, k Keeping) (sessions []*Session, failures []error) {
	services, failures := h.Plan(ctx, targets, o)
	if o.Single && len(services) > 1 {
		return nil, []error{errcode.Wrap(errcode.BadInput, fmt.Errorf("the target has %d services", len(services)),
			"Choose one with --id-ext, or give its line from `srpinit list -c`.")}
	}
	sessions, err := login.Each(ctx, h.cfg.Retry, services, func(ctx context.Context, s *Service) (*Session, error) { return h.Open(ctx, s, k) })
	failures = append(failures, errcode.Split(err)...)
	for _, s := range sessions {
		failures = append(failures, s.Missing...)
	}
	return sessions, failures
}

// Open is one attempt. It tries each path once, but for those that have refused for good.
func (h *Host) Open(ctx context.Context, s *Service, k Keeping) (*Session, error) {
	if s.failures == nil {
		s.failures = make([]error, len(s.Paths))
	}
	for s.Active = 0; s.Active < len(s.Paths); s.Active++ {
		failure, address := &s.failures[s.Active], s.Paths[s.Active].Address
		if *failure != nil && !login.Transient(*failure) {
			continue
		}
		var opened *Session
		if opened, *failure = h.open(ctx, s, k); *failure != nil {
			h.log.Debug().Err(*failure).Str("address", address).Msg("login attempt failed")
			continue
		}
		for i, err := range s.failures[:s.Active] {
			h.log.Warn().Err(err).Str("address", s.Paths[i].Address).Str("using", address).Msg("a path to the same target port does not work")
		}
		return opened, nil
	}
	return nil, errors.Join(s.failures...)
}

func (h *Host) open(ctx context.Context, service *Service, k Keeping) (*Session, error) {
	p := service.Paths[service.Active]
	if p.GUID == 0 {
		return nil, errNoGUID
	}
	initiator, target, err := p.identity().PortIDs(p.entry())
	if err = cmp.Or(err, h.checkKernelSessions(initiator, target)); err != nil {
		return nil, err
	}
	s := h.newSession(service, k)
	conn, err := s.dialer.dial(ctx, service.Active)
	if err != nil {
		_ = s.dialer.Close() // the login's failure is the one to report
		return nil, err
	}
	if s.dialer.lease.Differs(p.Local) {
		h.log.Warn().Stringer("local", p.Local).Msg("this address keeps the mad, cm, path and recovery.silence tunables of an earlier login")
	}
	// A channel that cannot even carry the scan is a failed login, not an outage.
	ctx, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)
	if k.Recover {
		recovery := h.recovery(s.dialer, k, abandon)
		recovery.NotifyFence = func(e session.FenceEvent) {
			logFence(&k.Log, s.dialer.address(), e)
			if k.OwnLog && ctx.Err() == nil { // the caller is still waiting
				logFence(&h.log, s.dialer.address(), e)
			}
		}
		s.Session = session.NewRecovering(conn, h.sessionConfig(p), recovery)
	} else {
		s.Session = session.New(conn, h.sessionConfig(p))
	}
	if s.Disks, err = s.Scan(ctx); err != nil && len(s.Disks) == 0 {
		_ = s.Close()
		return nil, err
	} else if err != nil {
		s.Missing = []error{fmt.Errorf("%s: %w", p.Address, err)}
	}
	if granted := s.Depth(); p.AskedDepth > granted {
		h.log.Warn().Str("address", p.Address).Int("asked", p.AskedDepth).Int("granted", granted).Msg("the target or queue_depth allows a lower queue depth")
	}
	return s, nil
}

// Scan returns the wanted disks. It may return some, and an error about others.
func (s *Session) Scan(ctx context.Context) ([]*session.LUN, error) {
	service := s.Service()
	disks, err := s.LUNs(ctx, service.LUNs...)
	if err != nil {
		return disks, errcode.SuspectMTU(fmt.Errorf("scan for disks: %w", err))
	}
	p := service.Paths[service.Active]
	initiator, _, _ := p.identity().PortIDs(p.entry()) // they have logged in
	err = CheckLUNs(service.LUNs, disks, func(l *session.LUN) uint64 { return l.Info().Number }, initiator.String())
	return disks, withMappedNames(err, initiator, p.origin())
}
