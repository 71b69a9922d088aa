package attach

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// Session is a service entry that has been logged in to, with its disks.
type Session struct {
	*session.Session
	Address   string
	Entry     login.Target
	Initiator login.PortID
	Target    login.PortID
	Disks     []*session.LUN

	service *service
	missing []error
	claim   io.Closer
}

// Close logs out, without flushing.
func (s *Session) Close() error { return errors.Join(s.Session.Close(), s.claim.Close()) }

// Login opens one session for each service entry that the targets lead to. Whatever could
// not be attached is in failures, and the rest is attached all the same.
func (h *Host) Login(ctx context.Context, targets []config.Target, o Options) (sessions []*Session, failures []error) {
	services, failures := h.plan(ctx, targets, o)
	if o.Single && len(services) > 1 {
		return nil, []error{Fail(BadInput, fmt.Errorf("the target has %d services", len(services)),
			"Choose one with --id-ext, or give its line from `srpinit list -c`.")}
	}
	sessions, err := login.Each(ctx, h.cfg.Retry, services, h.attempt)
	failures = append(failures, split(err)...)
	for _, s := range sessions {
		failures = append(failures, s.missing...)
	}
	return sessions, failures
}

// split returns the failure of each entry in an error of [login.Each] or [fanout.Collect].
func split(err error) []error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()
	}
	return nil
}

// attempt tries each path once, but for those that have refused for good.
func (h *Host) attempt(ctx context.Context, s *service) (*Session, error) {
	var errs []error
	for i := range s.paths {
		p := &s.paths[i]
		if p.failure == nil || login.Transient(p.failure) {
			var opened *Session
			if opened, p.failure = h.open(ctx, p, s.luns); p.failure == nil {
				opened.service = s
				h.logPaths(s, opened)
				return opened, nil
			}
			h.log.Debug().Err(p.failure).Str("address", p.address).Msg("login attempt failed")
		}
		errs = append(errs, p.failure)
	}
	return nil, errors.Join(errs...)
}

func (h *Host) logPaths(s *service, opened *Session) {
	for _, p := range s.paths {
		if p.address != opened.Address {
			h.log.Warn().Err(p.failure).Str("address", p.address).Str("using", opened.Address).Msg("not using another path to the same target port")
		}
	}
}

func (h *Host) open(ctx context.Context, p *path, luns []uint64) (*Session, error) {
	if p.identity.GUID == 0 {
		return nil, errNoGUID
	}
	initiator, target, err := p.identity.PortIDs(p.target)
	if err != nil {
		return nil, err
	}
	s := &Session{Address: p.address, Entry: p.target, Initiator: initiator, Target: target}
	if err := h.checkKernelSessions(initiator, target); err != nil {
		return nil, err
	}
	if s.claim, err = claim(ctx, initiator, target); err != nil {
		return nil, err
	}
	conn, err := login.Dial(ctx, p.endpoint.CM(), p.identity, p.target, p.login)
	if err != nil {
		_ = s.claim.Close()
		return nil, p.explain(err)
	}
	s.Session = session.New(conn, p.session)
	if err := s.scan(ctx, luns); err != nil {
		_ = s.Close() // the scan's failure is the one to report
		return nil, err
	}
	return s, nil
}

// scan fails only if it finds no disk. Other gaps go to s.missing.
func (s *Session) scan(ctx context.Context, numbers []uint64) (err error) {
	s.Disks, err = s.LUNs(ctx, numbers...)
	if err != nil {
		err = explainScan(fmt.Errorf("scan for disks: %w", err))
	} else {
		err = checkLUNs(numbers, s.Disks, func(l *session.LUN) uint64 { return l.Info().Number }, s.Initiator.String())
	}
	if err != nil && len(s.Disks) > 0 {
		s.missing, err = []error{fmt.Errorf("%s: %w", s.Address, err)}, nil
	}
	return err
}
