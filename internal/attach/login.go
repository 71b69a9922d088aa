package attach

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// Options narrows or overrides what the targets say. A zero field does neither.
type Options struct {
	LUNs  []uint64
	IDExt *ioc.Extension
	Class ioc.Class
	PKey  mad.PKey
	// Single refuses, before any login, targets that lead to more than one service entry.
	Single bool
}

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
	if joined, ok := err.(interface{ Unwrap() []error }); ok { // one for each entry
		failures = append(failures, joined.Unwrap()...)
	}
	for _, s := range sessions {
		failures = append(failures, s.missing...)
	}
	return sessions, failures
}

// attempt tries each path once, but for those that have refused for good.
func (h *Host) attempt(ctx context.Context, s *service) (*Session, error) {
	var errs []error
	for i := range s.paths {
		p := &s.paths[i]
		if p.failure == nil || login.Transient(p.failure) {
			var opened *Session
			if opened, p.failure = p.open(ctx, s.luns); p.failure == nil {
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

func (p *path) open(ctx context.Context, luns []uint64) (*Session, error) {
	if p.identity.GUID == 0 {
		return nil, errNoGUID
	}
	initiator, target, err := p.identity.PortIDs(p.target)
	if err != nil {
		return nil, err
	}
	s := &Session{Address: p.address, Entry: p.target, Initiator: initiator, Target: target}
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
	} else if absent := s.absent(numbers); len(absent) > 0 || len(s.Disks) == 0 {
		what := "no disk"
		if len(absent) > 0 {
			what += " at LUN " + strings.Trim(fmt.Sprint(absent), "[]")
		}
		err = Fail(NotFound, fmt.Errorf("the login worked, but the target shows %s", what),
			fmt.Sprintf("Check which LUNs the target maps to initiator %v.", s.Initiator))
	}
	if err != nil && len(s.Disks) > 0 {
		s.missing, err = []error{fmt.Errorf("%s: %w", s.Address, err)}, nil
	}
	return err
}

func (s *Session) absent(numbers []uint64) []uint64 {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(numbers))), func(n uint64) bool {
		return slices.ContainsFunc(s.Disks, func(l *session.LUN) bool { return l.Info().Number == n })
	})
}

// claim keeps a second process from evicting our session by logging in with the same port IDs.
// An abstract socket needs no privilege or clean-up, and has the scope of the network namespace.
func claim(ctx context.Context, initiator, target login.PortID) (io.Closer, error) {
	c, err := new(net.ListenConfig).ListenPacket(ctx, "unixgram", fmt.Sprintf("@srpinit/%v/%v", initiator, target))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, Fail(InUse, fmt.Errorf("another srpinit is logged in there as initiator %v, and a second login would evict it", initiator),
			"Stop it, or log in as another initiator with --initiator-ext HEX.")
	}
	return c, err
}
