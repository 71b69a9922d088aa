package attach

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/backend/user"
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
	Names  []acl.Name
}

// Identities returns the identity of each local port that --via allows. There is at least one, or one failure.
func (h *Host) Identities(o resolve.Options) (ids []Identity, failures []error) {
	anyone := login.Target{Class: cmp.Or(o.Class, ioc.ClassSRP)}
	add := func(port string, byKernel bool, id login.Identity, from acl.Origin) {
		found := Identity{Port: port, Kernel: byKernel}
		if id.ExtSource == login.ExtFixed {
			found.Initiator, _, _ = id.PortIDs(anyone) // the flag takes no other classes
		}
		found.Names = acl.Names(found.Initiator, from)
		ids = append(ids, found)
	}
	if id, gid := h.Config.Identity, simport.GID(h.Ports.Via().Sim); h.Ports.Via().Sim != 0 {
		id.GUID = gid.GUID()
		add(h.Config.Via, true, id, acl.Origin{GID: gid, InfiniBand: true})
	}
	for _, a := range h.Ports.Adapters() {
		if !h.Ports.Allows(a.ID()) {
			continue
		}
		r, err := h.Kernel.Request(resolve.Route{Link: localport.Link{Adapter: &a}, Entry: anyone, Identity: h.Config.Identity})
		if err != nil {
			failures = append(failures, err)
		} else {
			add(a.String(), true, r.Identity, h.Kernel.Origin(r))
			ids[len(ids)-1].Varies = !a.RoCE && h.Resolver.ChoosesExt(config.Target{})
		}
	}
	for _, i := range h.Ports.Interfaces() {
		id := h.Config.Identity
		guid, err := roce.PortGUID(i.Addr)
		if id.GUID = cmp.Or(id.GUID, guid); id.GUID != 0 {
			add(i.Name, false, id, acl.Origin{})
		} else if err != nil || h.Ports.Via().Addr.IsValid() { // a tunnel is no failure until it is asked for
			failures = append(failures, fmt.Errorf("%s: %w", i.Name, cmp.Or(err, user.ErrNoGUID)))
		}
	}
	if len(ids) == 0 && len(failures) == 0 {
		failures = append(failures, h.Ports.NoPortError())
	}
	return ids, failures
}

// IdentitiesFor returns the identity that a login would use on each path to the targets. It discovers them, and does not log in.
func (h *Host) IdentitiesFor(ctx context.Context, targets []config.Target, o resolve.Options, f backend.Frontend) (ids []Identity, failures []error) {
	kernels, ours := h.Divide(ctx, targets, f)
	add := func(found Identity, id login.Identity, entry login.Target, from acl.Origin) {
		var err error
		if found.Initiator, _, err = id.PortIDs(entry); id.GUID == 0 {
			err = user.ErrNoGUID
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s (id_ext %v): %w", found.Address, entry.IDExt, err))
			return
		}
		found.IDExt, found.Names = entry.IDExt, acl.Names(found.Initiator, from)
		for _, name := range acl.Names(found.Other, from) {
			if found.Varies && !slices.Contains(found.Names, name) {
				name.Form = "other " + name.Form
				found.Names = append(found.Names, name)
			}
		}
		ids = append(ids, found)
	}
	if len(kernels) > 0 {
		var rounds [][]*kernel.Path
		rounds, failures = h.Kernel.Predict(ctx, kernels, o)
		for _, p := range slices.Concat(rounds...) {
			r := p.Requests[0] // the partition is no part of the ID
			found := Identity{Port: r.Port.String(), Kernel: true, Address: r.Address()}
			if p.ChoosesExt {
				found.Other, found.Varies = kernel.OtherID(r)
			}
			add(found, r.Identity, r.Target, h.Kernel.Origin(r))
		}
	}
	if len(ours) > 0 {
		services, errs := h.PlanUser(ctx, ours, o)
		failures = append(failures, errs...)
		for _, s := range services {
			for _, p := range s.Paths {
				add(Identity{Port: p.Local.String(), Address: p.Address}, p.Identity(), p.Entry(), user.Origin(p))
			}
		}
	}
	return ids, failures
}
