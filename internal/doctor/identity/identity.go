// Package identity predicts the names by which targets know this machine, without logging in.
package identity

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/attach"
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

// Local returns the identity of each local port that --via allows. There is at least one, or one failure.
// An adapter's is the kernel's, unless f asks for a userspace session and that can use the adapter.
func Local(h *attach.Host, o resolve.Options, f backend.Frontend) (ids []Identity, failures []error) {
	anyone := login.Target{Class: cmp.Or(o.Class, ioc.ClassSRP)}
	describe := func(port string, byKernel bool, id login.Identity, from acl.Origin) Identity {
		found := Identity{Port: port, Kernel: byKernel}
		if id.ExtSource == login.ExtFixed {
			found.Initiator, _, _ = id.PortIDs(anyone) // the flag takes no other classes
		}
		found.Names = acl.Names(found.Initiator, from)
		return found
	}
	via := h.Ports.Via()
	if via.Sim != 0 {
		id, gid := h.Config.Identity, simport.GID(via.Sim)
		id.GUID = gid.GUID()
		ids = append(ids, describe(h.Config.Via, true, id, acl.Origin{GID: gid, InfiniBand: true}))
	}
	for _, a := range h.Ports.Allowed() {
		var found Identity
		if f.IsAuto() || f == backend.Kernel || h.Ports.CheckVerbs() != nil {
			route := resolve.Route{Link: localport.Link{Adapter: &a}, Entry: anyone, Identity: h.Config.Identity}
			r, err := h.Kernel.Request(route)
			if err != nil {
				failures = append(failures, err)
				continue
			}
			found = describe(a.String(), true, r.Identity, h.Kernel.Origin(r))
		} else {
			p, from := h.User.PathOn(&a), acl.Origin{}
			if !a.RoCE {
				from = user.Origin(p)
			}
			id := p.Identity()
			id.ExtSource = h.Config.Identity.ExtSource
			found = describe(a.String(), false, id, from)
		}
		found.Varies = !a.RoCE && h.Resolver.ChoosesExt(config.Target{})
		ids = append(ids, found)
	}
	for _, i := range h.Ports.Interfaces() {
		if d := h.Ports.MissingDriver(i.Addr); d != nil {
			h.Log().Warn().Msgf("%v is not loaded; a login loads it, and then uses the names of the kernel's port", d)
		}
		id := h.Config.Identity
		guid, err := roce.PortGUID(i.Addr)
		id.GUID = cmp.Or(id.GUID, guid)
		if id.GUID != 0 {
			ids = append(ids, describe(i.Name, false, id, acl.Origin{}))
		} else if err != nil || via.Addr.IsValid() { // a tunnel is no failure until it is asked for
			failures = append(failures, fmt.Errorf("%s: %w", i.Name, cmp.Or(err, user.ErrNoGUID)))
		}
	}
	if len(ids) == 0 && len(failures) == 0 {
		failures = append(failures, h.Ports.NoPortError())
	}
	return ids, failures
}

// For returns the identity that a login would use on each path to the targets. It discovers them first.
func For(
	ctx context.Context, h *attach.Host, targets []config.Target, o resolve.Options, f backend.Frontend,
) (ids []Identity, failures []error) {
	add := func(found Identity, id login.Identity, entry login.Target, from acl.Origin) {
		if err := found.complete(id, entry, from); err != nil {
			failures = append(failures, fmt.Errorf("%s (id_ext %v): %w", found.Address, entry.IDExt, err))
			return
		}
		ids = append(ids, found)
	}
	byKernel, byUser := h.Divide(ctx, targets, f)
	if len(byKernel) > 0 {
		rounds, errs := h.Kernel.Predict(ctx, byKernel, o)
		failures = append(failures, errs...)
		for _, p := range slices.Concat(rounds...) {
			r := p.Requests[0] // the partition is no part of the ID
			found := Identity{Port: r.Port.String(), Kernel: true, Address: r.Address()}
			if p.ChoosesExt {
				found.Other, found.Varies = kernel.OtherID(r)
			}
			add(found, r.Identity, r.Target, h.Kernel.Origin(r))
		}
	}
	if len(byUser) > 0 {
		o.PreferUDP = f.IsAuto()
		nexuses, errs := h.PlanUser(ctx, byUser, o)
		failures = append(failures, errs...)
		for _, n := range nexuses {
			for _, p := range n.Paths {
				found := Identity{Port: p.LocalPort(), Address: p.Address}
				if p.OnFabric() && !slices.ContainsFunc(byUser, h.Resolver.StatesExt) {
					own, _, _ := p.PortIDs() // add reports a bad class
					found.Other, _, _ = user.OtherID(p).PortIDs()
					found.Varies = found.Other != own
				}
				if user.LacksGUID(p) {
					failures = append(failures, fmt.Errorf("%s (id_ext %v): %w", p.Address, p.IDExt, user.ErrNoGUID))
					continue
				}
				add(found, p.Identity(), p.Entry(), user.Origin(p))
			}
		}
	}
	return ids, failures
}

// complete fills in the port ID and the ACL names of a login to entry.
func (i *Identity) complete(id login.Identity, entry login.Target, from acl.Origin) error {
	initiator, _, err := id.PortIDs(entry)
	if err != nil {
		return err
	}
	i.Initiator, i.IDExt, i.Names = initiator, entry.IDExt, acl.Names(initiator, from)
	for _, name := range acl.Names(i.Other, from) {
		if i.Varies && !slices.Contains(i.Names, name) {
			name.Form = "other " + name.Form
			i.Names = append(i.Names, name)
		}
	}
	return nil
}
