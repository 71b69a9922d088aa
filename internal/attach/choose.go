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

// choice is the backend for a TARGET.
type choice int

const (
	inUserspace choice = iota
	inKernel
	// inKernelOnTrial is for a target that srpinit's own RoCE could reach too, but that has not answered it.
	inKernelOnTrial
)

// UsesKernel reports whether a login to t with that frontend goes through the kernel backend. It changes nothing,
// and takes a driver that the login would load for one that provides an adapter.
func (h *Host) UsesKernel(ctx context.Context, t config.Target, f backend.Frontend) bool {
	return h.choose(ctx, t, f) != inUserspace
}

func (h *Host) choose(ctx context.Context, t config.Target, f backend.Frontend) choice {
	if !h.mayUseKernel(ctx, t, f) {
		return inUserspace
	}
	if f == backend.Kernel {
		return inKernel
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
	return h.loadAndChoose(ctx, t, f) != inUserspace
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
	return divide(targets, chooseEach(targets, func(t config.Target) choice { return h.choose(ctx, t, f) }))
}

func chooseEach(targets []config.Target, choose func(config.Target) choice) []choice {
	choices := fanout.Map(resolve.ParallelHosts, targets, choose)
	keepServicesTogether(targets, choices)
	return choices
}

func divide(targets []config.Target, choices []choice) (byKernel, byUser []config.Target) {
	for i, t := range targets {
		if choices[i] == inUserspace {
			byUser = append(byUser, t)
		} else {
			byKernel = append(byKernel, t)
		}
	}
	return byKernel, byUser
}
