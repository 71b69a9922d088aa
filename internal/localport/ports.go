// Package localport finds and opens this machine's ends of the paths to targets.
//
// A local port is an RDMA adapter's port, which the kernel owns, or an IP address on which srpinit runs its own RoCE
// endpoint. Userspace sessions use the first kind through verbs.
// [Ports] applies --via to both kinds, and opens each port when it is first needed.
package localport

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/localport/trace"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// Env is what the ports need from the machine and the process.
type Env struct {
	// Root is the directory that holds sys and dev.
	Root string
	// LoadModule loads a kernel module. If it is nil, no module is loaded.
	LoadModule func(ctx context.Context, name string) error
	// OpenPort opens an adapter's port. If it is nil, [umad.Open] does.
	OpenPort func(info umad.Info, source mad.GID) (Device, error)
	// NewDialer opens adapters for userspace sessions. If it is nil, package verbs does, where that is built.
	NewDialer func(local netip.Addr, cfg verbs.Config) Dialer
	// CheckMemlock, if set, stands in for [verbs.CheckMemlock].
	CheckMemlock func(need int64) error
	// NoVerbs, if set, is why this process keeps its sessions off the adapters.
	NoVerbs error
	// Knock, if set, stands in for the hosts that [Ports.Knock] asks.
	Knock func(ctx context.Context, l Link, pkey mad.PKey) error
	// Reserved, if set, returns the local addresses of userspace sessions, even of those that wait for a daemon.
	Reserved func() []netip.Addr
	// Shared must be the same for all Ports of a process that may use one IP address. Nil shares nothing.
	Shared *Shared
	// Trace, if set, records the management datagrams of every port.
	Trace *trace.File
	Log   zerolog.Logger
}

// Device is an open [umad.Port].
type Device interface {
	mad.Port
	Claim(class mad.Class, version uint8, methods ...mad.Method) error
	SetPKeys(table []mad.PKey)
}

// Shared is what the [Ports] of one process have in common. The zero value is ready for use.
type Shared struct {
	mu        sync.Mutex
	endpoints map[netip.Addr]*sharedEndpoint

	scans sync.Map
	// watched is the adapters' ports as a running [Watcher] has read them, or nil.
	watched atomic.Pointer[[]umad.Info]
}

// Ports is the local ports as one command sees them. It reads the list of adapters once, unless it expects a new one.
type Ports struct {
	cfg   config.Config
	env   Env
	via   Via
	lease *Lease

	adapters atomic.Pointer[func() []Adapter]
	modules  *kmod.Index
	// ownEndpoints is read once, before this command opens one for a look.
	ownEndpoints func() []netip.Addr
	// loading is held while a driver is loaded.
	loading    sync.Mutex
	umadModule struct {
		sync.Once
		err error
	}

	mu       sync.Mutex
	loopback netip.Addr // the one source for all peers on loopback
	fabric   map[string]*fabricPort
	loads    map[string]driverLoad // by module
}

// New returns the ports that cfg allows. It fails if cfg.Via names no port of this machine.
func New(cfg config.Config, env Env) (*Ports, error) {
	if env.Shared == nil {
		env.Shared = new(Shared)
	}
	if env.OpenPort == nil {
		env.OpenPort = func(info umad.Info, source mad.GID) (Device, error) { return umad.Open(info, source) }
	}
	if env.CheckMemlock == nil {
		env.CheckMemlock = verbs.CheckMemlock
	}
	if env.NewDialer == nil && verbs.Built {
		env.NewDialer = newVerbsDialer
	}
	p := &Ports{cfg: cfg, env: env, fabric: make(map[string]*fabricPort), loads: make(map[string]driverLoad)}
	p.lease = p.NewLease(env.Log)
	p.modules = kmod.NewIndex(env.Root)
	p.ownEndpoints = sync.OnceValue(p.readOwnEndpoints)
	p.forgetAdapters()
	via, err := p.parseVia(cfg.Via)
	if err != nil {
		return nil, err
	}
	p.via = via
	return p, nil
}

// Close releases the ports that no other [Lease] uses.
func (p *Ports) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	errs := []error{p.lease.Close()}
	for name, port := range p.fabric {
		errs = append(errs, port.mads.Close())
		logCounters(p.env.Log, name, port.mads)
	}
	return errors.Join(errs...)
}

// Scans returns the table in which the process keeps its running scans of InfiniBand, so that callers can share one.
func (p *Ports) Scans() *sync.Map { return &p.env.Shared.scans }
