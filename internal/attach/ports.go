package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rs/zerolog"
	"golang.org/x/sync/singleflight"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/trace"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// Ports is a process's RoCE endpoints. Only one can be on an address, so all who need it
// share it, with the tunables of the first. The zero value has none.
type Ports struct {
	mu   sync.Mutex
	open map[netip.Addr]*sharedPort

	scans singleflight.Group // of InfiniBand, by --via
	// watched is the kernel's ports as a running watch has them, or nil.
	watched atomic.Pointer[[]umad.Info]
}

type sharedPort struct {
	*roce.Endpoint
	cfg   roce.Config
	users int
}

// lease is the endpoints that one host or one session uses.
type lease struct {
	ports *Ports
	cfg   roce.Config
	trace *trace.File
	log   zerolog.Logger
	held  map[netip.Addr]*sharedPort // guarded by ports.mu
}

func (h *Host) newLease() *lease {
	return &lease{h.ports, endpointConfig(h.cfg), h.trace, h.log, make(map[netip.Addr]*sharedPort)}
}

func (l *lease) endpoint(local netip.Addr) (*roce.Endpoint, error) {
	l.ports.mu.Lock()
	defer l.ports.mu.Unlock()
	if p := l.held[local]; p != nil {
		return p.Endpoint, nil
	}
	p := l.ports.open[local]
	if p == nil {
		e, err := openEndpoint(local, l.cfg, l.trace)
		if err != nil {
			return nil, err
		}
		l.log.Debug().Stringer("local", local).Stringer("guid", e.GUID()).Msg("opened a RoCE port")
		if p = (&sharedPort{Endpoint: e, cfg: l.cfg}); l.ports.open == nil {
			l.ports.open = make(map[netip.Addr]*sharedPort)
		}
		l.ports.open[local] = p
	}
	p.users++
	l.held[local] = p
	return p.Endpoint, nil
}

// differs reports whether an endpoint runs with another's tunables.
func (l *lease) differs(local netip.Addr) bool {
	l.ports.mu.Lock()
	defer l.ports.mu.Unlock()
	return l.held[local] != nil && l.held[local].cfg != l.cfg
}

// counters returns those of an endpoint's management datagrams, or nil if it is not open.
func (l *lease) counters(local netip.Addr) *mad.Stats {
	l.ports.mu.Lock()
	defer l.ports.mu.Unlock()
	if p := l.held[local]; p != nil {
		return new(p.MAD().Stats())
	}
	return nil
}

// Close closes the endpoints that nobody else uses.
func (l *lease) Close() (err error) {
	l.ports.mu.Lock()
	defer l.ports.mu.Unlock()
	for local, p := range l.held {
		delete(l.held, local)
		if p.users--; p.users > 0 {
			continue
		}
		delete(l.ports.open, local)
		err = errors.Join(err, p.Close())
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
	return roce.Config{MAD: cfg.MAD, CM: cfg.CM, MTU: cfg.MTU, PathTimeout: cfg.PathTimeout}
}

// OpenEndpoint binds a RoCE port, for either role.
func OpenEndpoint(local netip.Addr, cfg config.Config, capture *trace.File) (*roce.Endpoint, error) {
	return openEndpoint(local, endpointConfig(cfg), capture)
}

func openEndpoint(local netip.Addr, cfg roce.Config, capture *trace.File) (*roce.Endpoint, error) {
	if lacksInterface(local) {
		return nil, Fail(BadInput, fmt.Errorf("%v is link-local", local), "Add an interface of this machine, as in fe80::2%eth0.")
	}
	e, err := roce.Open(local, cfg)
	switch {
	case err == nil:
		capture.Record(e.MAD(), mad.Addr{GID: local.As16()})
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, Fail(InUse, fmt.Errorf("UDP port 4791 is in use on %v", local),
			"Another srpinit or the kernel's rdma_rxe module holds it; `ss -ulpn sport = :4791` shows which "+
				"(rdma_rxe has no process). Stop it, or use another local address. With rdma_rxe, log in through the kernel frontend.")
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return nil, errNotOurs(local)
	}
	return e, err
}
