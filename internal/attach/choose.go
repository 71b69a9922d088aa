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

// choice is the backend for a TARGET, and the reason for it.
type choice int

// The choices are in the order of their weight for the other addresses of a service.
const (
	// inKernel is for a TARGET that leaves no doubt. It has no bearing on other addresses.
	inKernel choice = iota
	// inKernelPortDown is for a silent address behind a port that is not active.
	inKernelPortDown
	// inUserspaceNoAdapter is for an address that no adapter leads to. Its interface may only be down.
	inUserspaceNoAdapter
	// inUserspaceSilent is for an address that answers neither over RoCE v1 nor over RoCEv2.
	inUserspaceSilent
	// inKernelOnTrial is for an address that is silent over RoCEv2, but has answered the adapter or may yet do so.
	inKernelOnTrial
	// inKernelBySession is for a service that the kernel has a session to.
	inKernelBySession
	// inUserspace is for a target that has answered over RoCEv2, or has such a session, or is the user's choice.
	inUserspace
)

func (c choice) usesKernel() bool {
	return c != inUserspace && c != inUserspaceSilent && c != inUserspaceNoAdapter
}

// staysInKernel reports whether an answer over RoCEv2 would change nothing.
func (c choice) staysInKernel() bool { return c == inKernel || c == inKernelBySession }

// UsesKernel reports whether a login to t with that frontend goes through the kernel backend. It changes nothing,
// and takes a driver that the login would load for one that provides an adapter.
func (h *Host) UsesKernel(ctx context.Context, t config.Target, f backend.Frontend) bool {
	return h.choose(ctx, t, f).usesKernel()
}

func (h *Host) choose(ctx context.Context, t config.Target, f backend.Frontend) choice {
	switch {
	case f == backend.Kernel:
		return inKernel
	case cmp.Or(f, backend.Auto) != backend.Auto:
		return inUserspace
	case !h.Resolver.NeedsAdapter(ctx, t):
		return inUserspaceNoAdapter
	}
	if l, beside := h.linkBeside(ctx, t); beside {
		return h.chooseBeside(ctx, t, l)
	}
	return inKernel
}

// mayUseKernel is [Host.UsesKernel] as far as this machine alone decides it.
func (h *Host) mayUseKernel(ctx context.Context, t config.Target, f backend.Frontend) bool {
	return f == backend.Kernel || cmp.Or(f, backend.Auto) == backend.Auto && h.Resolver.NeedsAdapter(ctx, t)
}

// LoadAndChoose is [Host.UsesKernel] for a login. It first loads the RDMA drivers on the way to t,
// and waits to see whether they provide an adapter.
func (h *Host) LoadAndChoose(ctx context.Context, t config.Target, f backend.Frontend) (usesKernel bool) {
	return h.loadAndChoose(ctx, t, f).usesKernel()
}

func (h *Host) loadAndChoose(ctx context.Context, t config.Target, f backend.Frontend) choice {
	var tried []string
	for t.Port != 0 && h.mayUseKernel(ctx, t, f) {
		l, err := h.Ports.Route(ctx, t.Source, t.Host) // the login reports that
		if err != nil || l.Missing == nil || slices.Contains(tried, l.Missing.Module) {
			break
		}
		tried = append(tried, l.Missing.Module)
		h.Ports.LoadDriver(ctx, *l.Missing)
	}
	return h.choose(ctx, t, f)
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
	return divide(targets, h.chooseEach(ctx, targets, func(t config.Target) choice { return h.choose(ctx, t, f) }))
}

func (h *Host) chooseEach(ctx context.Context, targets []config.Target, choose func(config.Target) choice) []choice {
	choices := fanout.Map(resolve.ParallelHosts, targets, choose)
	return keepServicesTogether(targets, h.askWithoutAdapter(ctx, targets, choices))
}

func divide(targets []config.Target, choices []choice) (byKernel, byUser []config.Target) {
	for i, t := range targets {
		if choices[i].usesKernel() {
			byKernel = append(byKernel, t)
		} else {
			byUser = append(byUser, t)
		}
	}
	return byKernel, byUser
}
