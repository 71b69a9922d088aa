package localport

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport/trace"
	"github.com/srpinit/srpinit/mad"
)

// sharedEndpoint is an open RoCE endpoint. Only one can be on an address, so all who need it share it,
// with the tunables of the first.
type sharedEndpoint struct {
	*roce.Endpoint
	cfg   roce.Config
	users int
	// endTurn lets other processes try to open it. They wait while only brief leases have it.
	endTurn func()
}

// Lease keeps the endpoints open that one command or one session uses.
type Lease struct {
	shared *Shared
	cfg    roce.Config
	trace  *trace.File
	log    zerolog.Logger
	brief  bool
	held   map[netip.Addr]*sharedEndpoint // guarded by shared.mu
}

// NewLease returns an empty lease, which may outlive p.
func (p *Ports) NewLease(log zerolog.Logger) *Lease {
	return &Lease{
		shared: p.env.Shared, cfg: endpointConfig(p.cfg), trace: p.env.Trace, log: log,
		held: make(map[netip.Addr]*sharedEndpoint),
	}
}

// Endpoint returns the RoCE endpoint on a local address. It stays open until p is closed.
func (p *Ports) Endpoint(local netip.Addr) (*roce.Endpoint, error) { return p.lease.Endpoint(local) }

// Endpoint returns the RoCE endpoint on a local address, and opens it if nobody in the process has.
func (l *Lease) Endpoint(local netip.Addr) (*roce.Endpoint, error) {
	l.shared.mu.Lock()
	defer l.shared.mu.Unlock()
	if p := l.held[local]; p != nil {
		return p.Endpoint, nil
	}
	p := l.shared.endpoints[local]
	if p == nil {
		endTurn := awaitTurn(local)
		e, err := openEndpoint(local, l.cfg, l.trace)
		if err != nil {
			endTurn()
			return nil, err
		}
		l.log.Debug().Stringer("local", local).Stringer("guid", e.GUID()).Msg("opened a RoCE port")
		p = &sharedEndpoint{Endpoint: e, cfg: l.cfg, endTurn: endTurn}
		if l.shared.endpoints == nil {
			l.shared.endpoints = make(map[netip.Addr]*sharedEndpoint)
		}
		l.shared.endpoints[local] = p
	}
	if !l.brief {
		p.endTurn()
	}
	p.users++
	l.held[local] = p
	return p.Endpoint, nil
}

// Differs reports whether an endpoint runs with another's tunables.
func (l *Lease) Differs(local netip.Addr) bool {
	l.shared.mu.Lock()
	defer l.shared.mu.Unlock()
	return l.held[local] != nil && l.held[local].cfg != l.cfg
}

// Counters returns those of an endpoint's management datagrams, or nil if it is not open.
func (l *Lease) Counters(local netip.Addr) *mad.Stats {
	l.shared.mu.Lock()
	defer l.shared.mu.Unlock()
	if p := l.held[local]; p != nil {
		return new(p.MAD().Stats())
	}
	return nil
}

// Close closes the endpoints that nobody else uses.
func (l *Lease) Close() (err error) {
	l.shared.mu.Lock()
	defer l.shared.mu.Unlock()
	for local, p := range l.held {
		delete(l.held, local)
		p.users--
		if p.users > 0 {
			continue
		}
		delete(l.shared.endpoints, local)
		err = errors.Join(err, p.Close())
		p.endTurn()
		stats := p.Stats()
		l.log.Debug().Stringer("local", local).Uint64("damaged", stats.Damaged).Uint64("dropped", stats.Dropped).
			Uint64("retransmitted", stats.Retransmitted).Msg("packet counters")
		logCounters(l.log, local.String(), p.MAD())
	}
	return err
}

func logCounters(log zerolog.Logger, port string, mads *mad.Engine) {
	s := mads.Stats()
	log.Debug().Str("local", port).Uint64("sent", s.Sent).Uint64("retried", s.Retried).Uint64("timed_out", s.TimedOut).
		Uint64("dropped", s.Dropped).Uint64("queued", s.Queued).Msg("MAD counters")
}

func endpointConfig(cfg config.Config) roce.Config {
	return roce.Config{
		MAD: cfg.MAD, CM: cfg.CM, MTU: cfg.MTU, PathTimeout: cfg.PathTimeout, NoECN: cfg.NoECN, NoGSO: cfg.NoGSO,
	}
}

// OpenEndpoint binds a RoCE port, for either role.
func OpenEndpoint(local netip.Addr, cfg config.Config, capture *trace.File) (*roce.Endpoint, error) {
	return openEndpoint(local, endpointConfig(cfg), capture)
}

func openEndpoint(local netip.Addr, cfg roce.Config, capture *trace.File) (*roce.Endpoint, error) {
	if lacksInterface(local) {
		return nil, errcode.Wrap(errcode.BadInput, fmt.Errorf("%v is link-local", local),
			"Add an interface of this machine, as in fe80::2%eth0.")
	}
	e, err := roce.Open(local, cfg)
	switch {
	case err == nil:
		capture.Record(e.MAD(), mad.Addr{GID: local.As16()})
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, errcode.Wrap(errcode.InUse, fmt.Errorf("UDP port 4791 is in use on %v", local),
			"Another srpinit or the kernel's rdma_rxe module holds it; `ss -ulpn sport = :4791` shows which "+
				"(rdma_rxe has no process). Stop it, or use another local address. With rdma_rxe, "+
				"log in through the kernel frontend.")
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return nil, NotOursError(local)
	}
	return e, err
}
