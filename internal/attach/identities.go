package attach

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/localport/simport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
)

// Identity is how one local port appears to targets.
type Identity struct {
	Port string
	// Kernel says that the port is the kernel's.
	Kernel bool
	// Address and IDExt are the target's, if one was named.
	Address string
	IDExt   ioc.Extension
	// Initiator is the port ID. It is zero if it depends on a target, and none was named.
	Initiator login.PortID
	// Other is the port ID that the path has instead if the target's ports come up in another order.
	// Varies says that there is such an ID. Without a target, Other is zero.
	Other  login.PortID
	Varies bool
	Names  []ACLName
}

// Identities returns the identity of each local port that --via allows. There is at least one, or one failure.
func (h *Host) Identities(o resolve.Options) (ids []Identity, failures []error) {
	anyone := login.Target{Class: cmp.Or(o.Class, ioc.ClassSRP)}
	add := func(port string, kernel bool, id login.Identity, from origin) {
		found := Identity{Port: port, Kernel: kernel}
		if id.ExtSource == login.ExtFixed {
			found.Initiator, _, _ = id.PortIDs(anyone) // the flag takes no other classes
		}
		found.Names = aclNames(found.Initiator, from)
		ids = append(ids, found)
	}
	if id, gid := h.cfg.Identity, simport.GID(h.ports.Via().Sim); h.ports.Via().Sim != 0 {
		id.GUID = gid.GUID()
		add(h.cfg.Via, true, id, origin{gid: gid, infiniBand: true})
	}
	for _, a := range h.ports.Adapters() {
		if !h.ports.Allows(a.ID()) {
			continue
		}
		r, err := h.request(resolve.Route{Link: localport.Link{Adapter: &a}, Entry: anyone, Identity: h.cfg.Identity})
		if err != nil {
			failures = append(failures, err)
		} else {
			add(a.String(), true, r.Identity, h.origin(r))
			ids[len(ids)-1].Varies = !a.RoCE && h.Resolver.ChoosesExt(config.Target{})
		}
	}
	for _, i := range h.ports.Interfaces() {
		id := h.cfg.Identity
		guid, err := roce.PortGUID(i.Addr)
		if id.GUID = cmp.Or(id.GUID, guid); id.GUID != 0 {
			add(i.Name, false, id, origin{})
		} else if err != nil || h.ports.Via().Addr.IsValid() { // a tunnel is no failure until it is asked for
			failures = append(failures, fmt.Errorf("%s: %w", i.Name, cmp.Or(err, errNoGUID)))
		}
	}
	if len(ids) == 0 && len(failures) == 0 {
		failures = append(failures, h.ports.NoPortError())
	}
	return ids, failures
}

// IdentitiesFor returns the identity that a login would use on each path to the targets. It discovers them, and does not log in.
func (h *Host) IdentitiesFor(ctx context.Context, targets []config.Target, o resolve.Options, f Frontend) (ids []Identity, failures []error) {
	var kernels, ours []config.Target
	for _, t := range targets {
		if h.byKernel(ctx, t, f) {
			kernels = append(kernels, t)
		} else {
			ours = append(ours, t)
		}
	}
	add := func(found Identity, id login.Identity, entry login.Target, from origin) {
		var err error
		if found.Initiator, _, err = id.PortIDs(entry); id.GUID == 0 {
			err = errNoGUID
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s (id_ext %v): %w", found.Address, entry.IDExt, err))
			return
		}
		found.IDExt, found.Names = entry.IDExt, aclNames(found.Initiator, from)
		for _, name := range aclNames(found.Other, from) {
			if found.Varies && !slices.Contains(found.Names, name) {
				name.Form = "other " + name.Form
				found.Names = append(found.Names, name)
			}
		}
		ids = append(ids, found)
	}
	if len(kernels) > 0 {
		var rounds [][]*kernelPath
		rounds, failures = h.planKernel(ctx, kernels, o)
		h.predictExts(rounds)
		for _, p := range slices.Concat(rounds...) {
			r := p.requests[0] // the partition is no part of the ID
			found := Identity{Port: r.Port.String(), Kernel: true, Address: r.Address()}
			if p.choosesExt {
				found.Other, found.Varies = otherID(r)
			}
			add(found, r.Identity, r.Target, h.origin(r))
		}
	}
	if len(ours) > 0 {
		services, errs := h.planOwn(ctx, ours, o)
		failures = append(failures, errs...)
		for _, s := range services {
			for _, p := range s.Paths {
				add(Identity{Port: p.Local.String(), Address: p.Address}, p.identity(), p.entry(), p.origin())
			}
		}
	}
	return ids, failures
}

func (h *Host) byKernel(ctx context.Context, t config.Target, f Frontend) bool {
	return f == Kernel || cmp.Or(f, Auto) == Auto && h.Resolver.NeedsAdapter(ctx, t)
}

// planOwn asks the resident service if that runs: it may hold the port, and its own tunables would shape a login.
func (h *Host) planOwn(ctx context.Context, targets []config.Target, o resolve.Options) ([]*Service, []error) {
	if h.resident != nil {
		if services, failures, ok := h.resident.Plan(ctx, targets, o); ok {
			return services, failures
		}
	}
	return h.Plan(ctx, targets, o)
}
