package attach

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// UsesKernel reports whether a login to t with that frontend goes through the kernel backend. It changes nothing,
// and takes a driver that the login would load for one that provides an adapter.
func (h *Host) UsesKernel(ctx context.Context, t config.Target, f backend.Frontend) bool {
	if cmp.Or(f, backend.Auto) != backend.Auto {
		return f == backend.Kernel
	}
	return h.Resolver.NeedsAdapter(ctx, t) && !h.staysInUserspace(ctx, t)
}

// staysInUserspace reports whether the daemon has a session to t beside an iWARP or RoCE v1 port.
// Such a port does not disturb it, and a login through the kernel would attach its disks twice.
func (h *Host) staysInUserspace(ctx context.Context, t config.Target) bool {
	coexists := func(a localport.Adapter) bool { return a.RoCE && a.Transport() != localport.RoCE }
	if t.Port == 0 || h.Ports.Via().IsPort() || !slices.ContainsFunc(h.Ports.Adapters(), coexists) {
		return false
	}
	l, _ := h.Ports.Route(ctx, t.Source, t.Host) // the login reports that
	if l.Adapter == nil || !coexists(*l.Adapter) {
		return false
	}
	sessions, err := h.byDaemon.List(ctx)
	if err != nil {
		sessions = h.Daemon.Recorded()
	}
	stays := slices.ContainsFunc(sessions, func(a backend.Attachment) bool { return h.LeadsTo(a, t, l.Peer) })
	if stays {
		h.log.Warn().Msgf("the session to %v stays in userspace, but a new one would go through %v; "+
			"to keep it so after a logout or a reboot, choose the frontend ublk or nbd", l.Peer, l.Adapter)
	}
	return stays
}

// LoadAndChoose is [Host.UsesKernel] for a login. It first loads the RDMA drivers on the way to t,
// and waits to see whether they provide an adapter.
func (h *Host) LoadAndChoose(ctx context.Context, t config.Target, f backend.Frontend) (usesKernel bool) {
	var tried []string
	for h.UsesKernel(ctx, t, f) {
		if t.Port == 0 {
			return true
		}
		l, err := h.Ports.Route(ctx, t.Source, t.Host)
		switch {
		case err != nil || l.Adapter != nil: // the login reports an error
			return true
		case l.Missing == nil: // another target's login has loaded it meanwhile
			return h.UsesKernel(ctx, t, f)
		case slices.Contains(tried, l.Missing.Module):
			return true
		}
		tried = append(tried, l.Missing.Module)
		h.Ports.LoadDriver(ctx, *l.Missing)
	}
	return false
}

// AwaitedDriver returns the driver that a login to a discovered host would load to go through the kernel, or nil.
func (h *Host) AwaitedDriver(ctx context.Context, u resolve.Unit) *localport.Driver {
	if len(u.Controllers) == 0 || u.Port != "" {
		return nil
	}
	l, _ := h.Ports.Route(ctx, netip.Addr{}, u.Peer.String()) // the discovery has found it
	if l.Missing == nil || l.Missing.IWARP {
		return nil
	}
	return l.Missing
}

// Divide sorts targets by [Host.UsesKernel], and keeps their order.
func (h *Host) Divide(
	ctx context.Context, targets []config.Target, f backend.Frontend,
) (byKernel, byUser []config.Target) {
	return divide(targets, func(t config.Target) bool { return h.UsesKernel(ctx, t, f) })
}

func divide(targets []config.Target, usesKernel func(config.Target) bool) (byKernel, byUser []config.Target) {
	for i, kernel := range fanout.Map(resolve.ParallelHosts, targets, usesKernel) {
		if kernel {
			byKernel = append(byKernel, targets[i])
		} else {
			byUser = append(byUser, targets[i])
		}
	}
	return byKernel, byUser
}
