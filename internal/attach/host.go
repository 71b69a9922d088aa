// Package attach composes the layers: it takes targets as users name them to open sessions and their disks.
package attach

import (
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/localport/trace"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// Machine is what a Host finds around it.
type Machine struct {
	// Driver also says where sys, dev and run are.
	ibsrp.Driver
	// OpenPort, Ports, Trace and Log are as in [localport.Env].
	OpenPort func(info umad.Info, source mad.GID) (localport.Device, error)
	Ports    *localport.Shared
	Trace    *trace.File
	Log      zerolog.Logger
	// Resident is set unless this is that service.
	Resident Resident
}

// Host is this machine as an initiator.
type Host struct {
	Resolver *resolve.Resolver

	cfg      config.Config
	log      zerolog.Logger
	driver   ibsrp.Driver
	ports    *localport.Ports
	resident Resident
	// flushes is what the logouts have flushed.
	flushes ibsrp.Flushes
	// maxImmediateData is read when first needed.
	maxImmediateData func() int
}

// NewHost checks what cfg says about the local port.
func NewHost(cfg config.Config, m Machine) (*Host, error) {
	env := localport.Env{Root: m.Root, OpenPort: m.OpenPort, Shared: m.Ports, Trace: m.Trace, Log: m.Log}
	if m.Kernel != nil {
		env.LoadModule = m.Load
	}
	ports, err := localport.New(cfg, env)
	if err != nil {
		return nil, err
	}
	return &Host{
		Resolver: resolve.New(cfg, ports, m.Log),
		cfg:      cfg, log: m.Log, driver: m.Driver, ports: ports, resident: m.Resident,
		maxImmediateData: sync.OnceValue(m.MaxImmediateData),
	}, nil
}

// HasFabric is [localport.Ports.HasFabric].
func (h *Host) HasFabric() bool { return h.ports.HasFabric() }

// PrepareLogins starts what a later login through the kernel needs, so that it is quick.
func (h *Host) PrepareLogins() { h.driver.PrepareLogins() }

// Close releases the local ports that no session uses.
func (h *Host) Close() error { return h.ports.Close() }

// Recovering returns cfg for sessions that recover, which give a silent channel up much sooner.
func Recovering(cfg config.Config) config.Config {
	cfg.PathTimeout = cfg.Service.Silence
	return cfg
}
