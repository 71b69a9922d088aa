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
	"time"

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

	missing []error
	claim   io.Closer
}

// Close logs out, without flushing.
func (s *Session) Close() error { return errors.Join(s.Session.Close(), s.claim.Close()) }

// service is the paths to one service entry, in the order in which they were named.
// Only one is used, because a second login would evict the first.
type service []path

func (s service) String() string {
	var addresses []string
	for _, p := range s {
		addresses = append(addresses, p.address)
	}
	return fmt.Sprintf("%s (id_ext %v)", strings.Join(addresses, " or "), s[0].target.IDExt)
}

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

func (h *Host) plan(ctx context.Context, targets []config.Target, o Options) (services []service, failures []error) {
	if deadline, ok := ctx.Deadline(); ok && len(targets) > 1 { // a silent host must leave time for the others
		var cancel context.CancelFunc
		ctx, cancel = WithTimeout(ctx, (time.Until(deadline) / 2).Round(time.Millisecond))
		defer cancel()
	}
	for _, r := range concurrently(targets, func(t config.Target) route { return h.route(ctx, t, o) }) {
		if r.err != nil {
			failures = append(failures, r.err)
		}
		for _, p := range r.paths {
			i := slices.IndexFunc(services, func(s service) bool {
				return s[0].target.IOCGUID == p.target.IOCGUID && s[0].target.IDExt == p.target.IDExt
			})
			if i < 0 {
				services = append(services, service{p})
				continue
			}
			first := &services[i][0]
			if len(first.luns) > 0 && len(p.luns) > 0 { // two root paths may name two LUNs of one service
				first.luns = slices.Concat(first.luns, p.luns)
			} else {
				first.luns = nil
			}
			services[i] = append(services[i], p)
		}
	}
	return services, failures
}

// attempt tries each path once, always as the first path's initiator.
func (h *Host) attempt(ctx context.Context, s service) (*Session, error) {
	var errs []error
	for _, p := range s {
		p.identity, p.luns = s[0].identity, s[0].luns
		opened, err := p.open(ctx)
		if err == nil {
			h.log.Debug().Str("address", p.address).Stringer("initiator", opened.Initiator).Int("depth", opened.Depth()).Msg("logged in")
			return opened, nil
		}
		h.log.Debug().Err(err).Str("address", p.address).Msg("login attempt failed")
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

func (p *path) open(ctx context.Context) (*Session, error) {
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
		return nil, err
	}
	s.Session = session.New(conn, p.session)
	if err := s.scan(ctx, p.luns); err != nil {
		_ = s.Close() // the scan's failure is the one to report
		return nil, err
	}
	return s, nil
}

// scan fails only if it finds no disk. Other gaps go to s.missing.
func (s *Session) scan(ctx context.Context, numbers []uint64) (err error) {
	s.Disks, err = s.LUNs(ctx, numbers...)
	if err != nil {
		err = fmt.Errorf("scan for disks: %w", err)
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
