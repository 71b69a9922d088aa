// Package attach chooses the backend for each target and each session, so that commands never have to.
//
// A [Host] sends a target to the kernel or to the daemon, and lists, finds, rescans and logs out the sessions of both.
package attach

import (
	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/backend/user"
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

// Host is this machine as an initiator: its local ports, and the backends on them.
type Host struct {
	Config config.Config
	Driver ibsrp.Driver

	Ports    *localport.Ports
	Resolver *resolve.Resolver
	Kernel   *kernel.Backend
	// User opens sessions that end with this process.
	User *user.Backend

	Daemon Resident
	log    zerolog.Logger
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
	h := &Host{
		Config: cfg, Driver: m.Driver, Ports: ports, Daemon: m.Resident, log: m.Log,
		Resolver: resolve.New(cfg, ports, m.Log),
		Kernel:   kernel.New(cfg, m.Driver, ports, m.Log),
		User:     user.New(cfg, ports, m.Log),
	}
	h.User.CheckIDs = h.Kernel.CheckIDs
	return h, nil
}

// Close releases the local ports that no session uses.
func (h *Host) Close() error { return h.Ports.Close() }
