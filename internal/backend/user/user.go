// Package user runs SRP sessions in this process, over srpinit's own RoCE or, with verbs, on an RDMA adapter.
//
// [Backend.PlanLogin] groups the paths that lead to the same disks, and [Backend.Open] logs in on one such group. Each
// disk of a [Session] uses all its paths. The daemon, the foreground commands and the library all use it.
package user

import (
	"errors"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Backend opens userspace sessions. They stay open when its ports are closed.
type Backend struct {
	// CheckIDs, if set, may refuse a login, because a session that holds no claim has the path's port IDs.
	CheckIDs func(backend.Path) error
	// Live, if set, returns the paths that sessions have. A login keeps their transports and their initiator IDs.
	Live func() []backend.Path
	// Drains, if set, keeps every login and probe of a session off the drained ports.
	Drains resolve.Drains
	// Join is [backend.AttachOptions.Join].
	Join bool
	// Attached, if set, returns the session that has a path with a key, or nil.
	Attached func(key string) *Session

	cfg      config.Config
	ports    *localport.Ports
	resolver *resolve.Resolver
	log      zerolog.Logger

	mu       sync.Mutex
	failures map[*backend.Nexus][]error
	// silent is the TARGETs that the last plan for a login has given to an adapter for their silence.
	silent []resolve.Result
}

// New returns a backend on ports. For sessions that recover, both take a cfg from [Recovering].
func New(cfg config.Config, ports *localport.Ports, log zerolog.Logger) *Backend {
	return &Backend{
		cfg: cfg, ports: ports, resolver: resolve.New(cfg, ports, log), log: log,
		failures: make(map[*backend.Nexus][]error),
	}
}

// Recovering returns cfg as sessions that recover need it: they give a silent channel up much sooner.
func Recovering(cfg config.Config) config.Config {
	cfg.PathTimeout = cfg.Service.Silence
	return cfg
}

// Origin returns what a target learns of a login on p from its connection.
func Origin(p backend.Path) acl.Origin {
	if ib.IsPortService(p.ServiceID) {
		return acl.Origin{Dialled: p.Peer}
	}
	return acl.Origin{GID: p.Local.As16(), InfiniBand: p.OnFabric()}
}

// ErrNoGUID refuses a login from an interface that gives no GUID.
var ErrNoGUID = errcode.Wrap(errcode.BadInput,
	errors.New("the local interface has no MAC address to derive a GUID from"),
	"Choose one with --initiator-guid HEX, and keep it: the target's ACL will name it.")
