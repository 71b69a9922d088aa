// Package attach composes the layers: it takes targets as users name them to open sessions and their disks.
package attach

import (
	"cmp"
	"errors"
	"net/netip"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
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
	// Ports is set if several hosts share them, and Resident unless this is that service.
	Ports    *Ports
	Resident Resident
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
	ports    *Ports
	lease    *lease
	resident Resident
	via      via
	// flushes is what the logouts have flushed.
	flushes ibsrp.Flushes

	// These are read when first needed.
	adapters         func() []adapter
	maxImmediateData func() int
	umadModule       struct {
		sync.Once
		err error
	}

	mu       sync.Mutex
	loopback netip.Addr // the one source for all peers on loopback
	fabric   map[string]*fabricPort
}

// NewHost checks what cfg says about the local port.
func NewHost(cfg config.Config, m Machine) (h *Host, err error) {
	h = &Host{
		cfg: cfg, log: m.Log, driver: m.Driver, openPort: m.OpenPort, trace: m.Trace,
		ports: cmp.Or(m.Ports, new(Ports)), resident: m.Resident, fabric: make(map[string]*fabricPort),
	}
	h.lease = h.newLease()
	h.adapters, h.maxImmediateData = sync.OnceValue(h.readAdapters), sync.OnceValue(h.driver.MaxImmediateData)
	if h.via, err = h.parseVia(cfg.Via); err != nil {
		return nil, err
	}
	return h, nil
}

// Close releases the local ports that no session uses.
func (h *Host) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	err := h.lease.Close()
	for name, p := range h.fabric {
		err = errors.Join(err, p.mads.Close())
		logCounters(h.log, name, p.mads)
	}
	return err
}

// Recovering returns cfg for sessions that recover, which give a silent channel up much sooner.
func Recovering(cfg config.Config) config.Config {
	cfg.PathTimeout = cfg.Service.Silence
	return cfg
}
