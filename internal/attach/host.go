// Package attach composes the layers: it takes targets as users name them to open sessions and their disks.
package attach

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/ibsrp"
	"github.com/srpinit/srpinit/internal/trace"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// Machine is what a Host finds around it.
type Machine struct {
	// Driver also says where sys, dev and run are.
	ibsrp.Driver
	// OpenPort is [OpenUmad], except in tests.
	OpenPort func(info umad.Info, source mad.GID) (PortDevice, error)
	// Trace, if set, records the management datagrams of every port.
	Trace *trace.File
	Log   zerolog.Logger
}

// PortDevice is an open [umad.Port].
type PortDevice interface {
	mad.Port
	Claim(class mad.Class, version uint8, methods ...mad.Method) error
	SetPKeys(table []mad.PKey)
}

// OpenUmad opens a port of the running kernel.
func OpenUmad(info umad.Info, source mad.GID) (PortDevice, error) { return umad.Open(info, source) }

// Host is this machine as an initiator. It opens each local port when first needed.
type Host struct {
	cfg      config.Config
	log      zerolog.Logger
	driver   ibsrp.Driver
	openPort func(umad.Info, mad.GID) (PortDevice, error)
	trace    *trace.File
	via      via

	// These are read when first needed.
	adapters         func() []adapter
	maxImmediateData func() int
	umadModule       struct {
		sync.Once
		err error
	}

	mu        sync.Mutex
	endpoints map[netip.Addr]*roce.Endpoint
	loopback  netip.Addr // the one source for all peers on loopback
	fabric    map[string]*fabricPort
}

// NewHost checks what cfg says about the local port.
func NewHost(cfg config.Config, m Machine) (h *Host, err error) {
	h = &Host{
		cfg: cfg, log: m.Log, driver: m.Driver, openPort: m.OpenPort, trace: m.Trace,
		endpoints: make(map[netip.Addr]*roce.Endpoint), fabric: make(map[string]*fabricPort),
	}
	h.adapters, h.maxImmediateData = sync.OnceValue(h.readAdapters), sync.OnceValue(h.driver.MaxImmediateData)
	if h.via, err = h.parseVia(cfg.Via); err != nil {
		return nil, err
	}
	return h, nil
}

// Close disconnects our own sessions, and releases the local ports. The kernel's sessions stay.
func (h *Host) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	var errs []error
	for local, e := range h.endpoints {
		errs = append(errs, e.Close())
		stats := e.Stats()
		h.log.Debug().Stringer("local", local).Uint64("damaged", stats.Damaged).Uint64("dropped", stats.Dropped).
			Uint64("retransmitted", stats.Retransmitted).Msg("packet counters")
		h.logCounters(local.String(), e.MAD())
	}
	for name, p := range h.fabric {
		errs = append(errs, p.mads.Close())
		h.logCounters(name, p.mads)
	}
	return errors.Join(errs...)
}

func (h *Host) logCounters(port string, mads *mad.Engine) {
	s := mads.Stats()
	h.log.Debug().Str("local", port).Uint64("sent", s.Sent).Uint64("retried", s.Retried).Uint64("timed_out", s.TimedOut).
		Uint64("dropped", s.Dropped).Uint64("queued", s.Queued).Msg("MAD counters")
}
