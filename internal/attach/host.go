// Package attach chooses the backend for each target and each session, so that commands never have to.
//
// A [Host] sends a target to the kernel or to the daemon, and lists, finds, rescans and logs out the sessions of both.
package attach

import (
	"context"
	"net/netip"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/localport/trace"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// Env is what a [Host] needs from the machine and the process.
type Env struct {
	// Driver also says where sys, dev and run are.
	ibsrp.Driver
	// OpenPort, NewDialer, CheckMemlock, Knock, Shared, Trace and Log are as in [localport.Env].
	OpenPort     func(info umad.Info, source mad.GID) (localport.Device, error)
	NewDialer    func(local netip.Addr, cfg verbs.Config) localport.Dialer
	CheckMemlock func(need int64) error
	Knock        func(ctx context.Context, l localport.Link, pkey mad.PKey) error
	Shared       *localport.Shared
	Trace        *trace.File
	Log          zerolog.Logger
	// Daemon calls the daemon.
	Daemon client.Client
}

// Ports returns the part of e that the local ports need.
func (e Env) Ports() localport.Env {
	return localport.Env{
		Root: e.Root, LoadModule: e.Load, OpenPort: e.OpenPort, Shared: e.Shared, Trace: e.Trace, Log: e.Log,
		Reserved: e.recordedAddresses, NewDialer: e.NewDialer, CheckMemlock: e.CheckMemlock, Knock: e.Knock,
	}
}

// recordedPaths returns those of the daemon's sessions.
func (e Env) recordedPaths() (paths []backend.Path) {
	for _, a := range e.Daemon.Recorded() {
		paths = append(paths, a.Paths...)
	}
	return paths
}

// recordedAddresses returns the local addresses on which the daemon's sessions have srpinit's own RoCE.
func (e Env) recordedAddresses() (addrs []netip.Addr) {
	for _, p := range e.recordedPaths() {
		if p.Adapter == "" {
			addrs = append(addrs, p.Local)
		}
	}
	return addrs
}

// CheckIDs keeps a userspace login from evicting one of the kernel's sessions. It fits [user.Backend.CheckIDs].
func (e Env) CheckIDs(p backend.Path) error { return kernel.CheckIDs(e.Driver, p) }

// Host is this machine as an initiator: its local ports, and the backends on them.
type Host struct {
	Config config.Config
	Driver ibsrp.Driver

	Ports    *localport.Ports
	Resolver *resolve.Resolver
	Kernel   *kernel.Backend
	// User opens sessions that end with this process.
	User *user.Backend
	// Daemon makes the calls that are no part of a backend.
	Daemon client.Client
	// Drains is the ports that are out of use.
	Drains resolve.Drains

	byDaemon *client.Backend
	log      zerolog.Logger
}

// NewHost returns a host, which the caller must close. It fails if cfg.Via names no local port.
func NewHost(cfg config.Config, env Env) (*Host, error) {
	ports, err := localport.New(cfg, env.Ports())
	if err != nil {
		return nil, err
	}
	h := &Host{
		Config: cfg, Driver: env.Driver, Ports: ports, Daemon: env.Daemon, log: env.Log,
		Drains:   resolve.DrainsIn(string(env.Daemon.Dir)),
		Resolver: resolve.New(cfg, ports, env.Log),
		Kernel:   kernel.New(cfg, env.Driver, ports, env.Log),
		User:     user.New(cfg, ports, env.Log),
		byDaemon: client.NewBackend(env.Daemon, env.Driver, env.Log),
	}
	h.User.CheckIDs, h.User.Live = env.CheckIDs, env.recordedPaths
	h.Kernel.Recorded = env.Daemon.Recorded
	h.Kernel.Drains = h.Drains
	h.User.Drains = h.Drains
	return h, nil
}

// Close releases the local ports that no session uses.
func (h *Host) Close() error { return h.Ports.Close() }

// Log returns the logger that the host was made with.
func (h *Host) Log() *zerolog.Logger { return &h.log }
