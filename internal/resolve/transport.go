package resolve

import (
	"context"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// A userspace session uses verbs where srpinit's own RoCE cannot work: on InfiniBand, and on a port with RoCEv2.
// Beside any other port both work, and reach different targets. A target that has both stays on srpinit's own RoCE,
// where it has the same initiator ID in either build.

// transport is how a userspace session reaches a TARGET.
type transport int

const (
	overUDP transport = iota
	// overUDPByAnswer is for a target that has shown RoCEv2 beside a port that lacks it.
	overUDPByAnswer
	overVerbs
	// overVerbsBySilence is for a target that has not shown it, and may only be down.
	overVerbsBySilence
)

func (t transport) isVerbs() bool { return t == overVerbs || t == overVerbsBySilence }

// UsesVerbs reports whether a userspace login to t alone goes through an adapter.
func (r *Resolver) UsesVerbs(ctx context.Context, t config.Target, o Options) bool {
	return (&planner{Resolver: r, options: o, result: Result{Target: t}}).chooseTransport(ctx).isVerbs()
}

// chooseTransports gives each planner its transport. A silent address goes with an address of its service that answers.
func chooseTransports(ctx context.Context, planners []*planner) {
	chosen := fanout.Map(ParallelHosts, planners, func(p *planner) transport { return p.chooseTransport(ctx) })
	for i, p := range planners {
		p.byVerbs = chosen[i].isVerbs()
		for j, other := range planners {
			answers := chosen[j] == overUDPByAnswer && mayShare(p.result.Target, other.result.Target)
			if chosen[i] == overVerbsBySilence && answers {
				p.byVerbs = false
			}
		}
		p.result.BySilence = p.byVerbs && chosen[i] == overVerbsBySilence
	}
}

// mayShare reports whether two TARGETs may lead to one service.
func mayShare(a, b config.Target) bool {
	return a.Form == config.FormHost || b.Form == config.FormHost || a.IOCGUID == b.IOCGUID && a.IDExt == b.IDExt
}

func (p *planner) chooseTransport(ctx context.Context) transport {
	t := p.result.Target
	switch {
	case p.ports.CheckVerbs() != nil:
		return overUDP
	case p.ports.Via().IsPort() || t.Form == config.FormIOCGUID || p.statesFabricGID(t):
		return overVerbs
	case t.Port == 0: // on Ethernet, verbs cannot dial a service ID
		return overUDP
	}
	l, _ := p.ports.Route(ctx, t.Source, t.Host) // the plan reports that
	byVerbs, attached := p.options.ByVerbs[l.Peer]
	switch {
	case l.Adapter == nil:
		return overUDP
	case attached && !byVerbs:
		return overUDPByAnswer
	case attached || l.Adapter.Transport() == localport.RoCE:
		return overVerbs
	case p.options.PreferUDP:
		return overUDP
	case t.Form == config.FormHost && l.Adapter.Transport() != localport.RoCEv1: // the adapter can discover nothing
		return overUDPByAnswer
	}
	switch err := p.ports.Knock(ctx, l, t.PKey); {
	case err == nil || errcode.Of(err) == errcode.Refused:
		return overUDPByAnswer
	case errcode.Of(err) == errcode.InUse: // the initiator ID must not depend on what else runs
		return overUDP
	}
	return overVerbsBySilence
}

// statesFabricGID reports whether t's dgid is on InfiniBand. On RoCE it would be an IP address.
func (r *Resolver) statesFabricGID(t config.Target) bool {
	if t.Port != 0 || t.Form == config.FormHost {
		return false
	}
	return slices.ContainsFunc(r.ports.Allowed(), func(a localport.Adapter) bool {
		return !a.RoCE && (netip.AddrFrom16(t.DGID).IsLinkLocalUnicast() || [8]byte(a.GID[:]) == [8]byte(t.DGID[:]))
	})
}

// MayUseVerbs reports whether the way to t leads through an adapter that a userspace session of this program can use.
func (r *Resolver) MayUseVerbs(ctx context.Context, t config.Target) bool {
	if r.ports.CheckVerbs() != nil {
		return false
	}
	if t.Port == 0 {
		return t.Form == config.FormIOCGUID && r.ports.HasInfiniBand() || r.statesFabricGID(t)
	}
	l, _ := r.ports.Route(ctx, t.Source, t.Host) // without a route, there is no adapter
	return l.Adapter != nil
}
