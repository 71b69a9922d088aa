// Package resolve turns TARGETs and rules into routes: which service entries to log in to, and from which local ports.
//
// It discovers targets, but never logs in. [Resolver.Resolve] is the planner of both backends.
package resolve

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
)

// ParallelHosts is our choice: up to that many silent hosts cost one timeout together.
const ParallelHosts = 256

// Resolver finds targets through the local ports.
type Resolver struct {
	cfg   config.Config
	ports *localport.Ports
	log   zerolog.Logger
}

// New returns a resolver. The caller closes ports after its last use.
func New(cfg config.Config, ports *localport.Ports, log zerolog.Logger) *Resolver {
	return &Resolver{cfg: cfg, ports: ports, log: log}
}

// PortKind is the kind of local port that a backend can use.
type PortKind int

// The kinds of port.
const (
	// Userspace is srpinit's RoCE endpoint on an IP address and, with verbs, the kernel's RDMA ports.
	Userspace PortKind = iota
	// Adapters is the kernel's RDMA ports.
	Adapters
)

// Route is one service entry, as one local port reaches it.
type Route struct {
	// Link has only its Adapter if the TARGET has no IP address. It has none on srpinit's own RoCE.
	localport.Link
	Entry login.Target
	// Target is the TARGET, with the options of the rule that allows the entry.
	Target config.Target
	// Identity is what the TARGET and the tunables state of the initiator. Its GUID may be zero.
	Identity login.Identity
}

// Ports returns the local port and the target port, as status prints them.
func (r Route) Ports() (local, target string) {
	local, target = r.Local.String(), r.Entry.Addr.GID.String()
	if r.Adapter != nil {
		local = r.Adapter.String()
	}
	switch {
	case r.Target.Port != 0:
		target = netip.AddrPortFrom(r.Peer, r.Target.Port).String()
	case r.Peer.IsValid():
		target = r.Peer.String()
	}
	return local, target
}

// Result is what one TARGET leads to. It may have both routes and an error.
type Result struct {
	Target config.Target
	// Link is as much as was found of the way to a TARGET that has an IP address.
	Link   localport.Link
	Routes []Route
	// OnFabric says that the TARGET is on InfiniBand, and has no IP address.
	OnFabric bool
	// BySilence says that it is on an adapter only because it has not answered srpinit's own RoCE.
	BySilence bool
	// LUNs is those that are wanted. None means all.
	LUNs []uint64
	// Skipped has an error of [errcode.Denied] for each entry that the rules leave out, and one of
	// [errcode.Drained] for each drained path. On [Userspace] that stays in Routes, for its session to keep unused.
	Skipped []error
	Err     error
}

// Failures returns Skipped and then Err.
func (r Result) Failures() []error {
	if r.Err == nil {
		return r.Skipped
	}
	return append(slices.Clip(r.Skipped), r.Err)
}

// Resolve finds the routes to all targets at once. The results are in the same order.
func (r *Resolver) Resolve(ctx context.Context, targets []config.Target, o Options, kind PortKind) []Result {
	ctx, cancel := limitDiscovery(ctx, targets)
	defer cancel()
	scan := sync.OnceValues(func() ([]ioc.Target, []error) {
		if len(o.Known) > 0 {
			return o.Known, nil
		}
		return r.SharedScan(ctx)
	})
	drains, err := o.Drains.Read()
	if err != nil {
		r.log.Warn().Err(err).Msg("no port counts as drained")
	}
	if o.IgnoreDrains {
		drains = nil
	}
	planners := make([]*planner, len(targets))
	for i, t := range targets {
		planners[i] = &planner{
			Resolver: r, options: o, kind: kind, scan: scan, drains: drains, result: Result{Target: t, LUNs: o.WantedLUNs(t)},
		}
	}
	if kind == Userspace {
		chooseTransports(ctx, planners)
	}
	return fanout.Map(ParallelHosts, planners, func(p *planner) Result {
		p.result.Err = p.plan(ctx, p.result.Target)
		return p.result
	})
}

// limitDiscovery halves the time that is left if there may be several target ports to ask,
// because a silent one must leave time to log in to the others.
func limitDiscovery(ctx context.Context, targets []config.Target) (context.Context, context.CancelFunc) {
	several := len(targets) > 1 || len(targets) == 1 && targets[0].Form == config.FormIOCGUID
	if several {
		return errcode.WithShare(ctx, 2)
	}
	return ctx, func() {}
}

// NeedsAdapter reports whether the way to t leads through a port of the kernel's, or would have to.
// An iWARP port can discover nothing, so it leaves a TARGET without IDs to srpinit's own RoCE.
func (r *Resolver) NeedsAdapter(ctx context.Context, t config.Target) bool {
	via, dgid := r.ports.Via(), netip.AddrFrom16(t.DGID)
	switch {
	case via.IsPort() || t.Form == config.FormIOCGUID:
		return true
	case t.Port != 0:
		l, _ := r.ports.Route(ctx, t.Source, t.Host) // Resolve reports that error for either kind of port
		if l.Adapter.IsIWARP() || l.Missing != nil && l.Missing.IWARP {
			return t.Form != config.FormHost
		}
		return l.Adapter != nil || l.Missing != nil
	case dgid.Is4In6():
		return false
	}
	return dgid.IsLinkLocalUnicast() && !via.Addr.IsValid() || r.ports.HasInfiniBand()
}

// Identity returns what t and the tunables state of the initiator. t wins.
func (r *Resolver) Identity(t config.Target) login.Identity {
	id := r.cfg.Identity
	id.GUID = cmp.Or(t.InitiatorGUID, id.GUID)
	if t.InitiatorExt != nil {
		id.ExtSource, id.Ext = login.ExtFixed, *t.InitiatorExt
	}
	return id
}

// ChoosesExt reports whether srpinit may choose the initiator extension for each target port of t.
// That needs a login by IB CM, where the target port's GUID is known, and no stated extension.
func (r *Resolver) ChoosesExt(t config.Target) bool {
	return !r.StatesExt(t) && t.Port == 0
}

// StatesExt reports whether t or the tunables state the initiator extension.
func (r *Resolver) StatesExt(t config.Target) bool {
	return t.InitiatorExt != nil ||
		slices.ContainsFunc(r.cfg.Settings, func(s string) bool { return strings.HasPrefix(s, "initiator_ext=") })
}
