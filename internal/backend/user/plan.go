package user

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/mad"
)

// Plan resolves targets, and groups their paths by their port IDs. It logs in to none.
func (b *Backend) Plan(ctx context.Context, targets []config.Target, o resolve.Options) ([]*backend.Nexus, []error) {
	nexuses, _, failures := b.plan(ctx, targets, o)
	return slices.DeleteFunc(nexuses, b.isDrained(o)), failures
}

// PlanLogin is Plan with one nexus for all services that have the same disks, which it may log in to briefly.
// Each nexus awaits the targets that are silent, and the drained services that may have its disks.
func (b *Backend) PlanLogin(
	ctx context.Context, targets []config.Target, o resolve.Options,
) ([]*backend.Nexus, []error) {
	planned, origins, failures := b.plan(ctx, targets, o)
	var usable, drained []*backend.Nexus
	isDrained := b.isDrained(o)
	for _, n := range planned {
		if isDrained(n) {
			drained = append(drained, n)
		} else {
			usable = append(usable, n)
		}
	}
	nexuses, unseen := b.join(ctx, b.candidates(usable, nil), b.Join)
	for _, n := range nexuses {
		for _, other := range drained {
			if b.mayGain(n, other) {
				n.Merge(&backend.Nexus{Awaited: origins[other.Key()]})
			}
		}
	}
	awaited := origins[""]
	for _, c := range unseen {
		if mayAnswerLater(c.failure) {
			awaited = append(awaited, origins[c.Key()]...)
			c.failure = markSilent(c.failure, origins[c.Key()][0])
		}
		failures = append(failures, c.failure)
	}
	if o.Suppressed != "" { // the daemon of a config file repeats the whole login
		return nexuses, failures
	}
	for _, n := range nexuses {
		n.Merge(&backend.Nexus{Awaited: awaited})
	}
	return nexuses, failures
}

// mayGain reports whether a nexus could be joined by a service that no session has.
func (b *Backend) mayGain(n, other *backend.Nexus) bool {
	attached := b.Attached != nil && b.Attached(other.Key()) != nil
	return !attached && (b.Join || n.Paths[0].IOCGUID == other.Paths[0].IOCGUID) && !twoInitiators(n, other)
}

// isDrained returns a test for a nexus whose paths are all drained. The plan's failures have a skip for each.
func (b *Backend) isDrained(o resolve.Options) func(*backend.Nexus) bool {
	drains := cmp.Or(b.Drains, o.Drains).List()
	return func(n *backend.Nexus) bool {
		return !slices.ContainsFunc(n.Paths, func(p backend.Path) bool {
			_, drained := drainOf(drains, p)
			return !drained
		})
	}
}

// plan keeps the nexuses that are drained.
// It also returns the targets that lead to each key. The silent ones have the empty key.
func (b *Backend) plan(
	ctx context.Context, targets []config.Target, o resolve.Options,
) (nexuses []*backend.Nexus, origins map[string][]backend.Awaited, failures []error) {
	o.Drains = cmp.Or(b.Drains, o.Drains)
	results := b.resolver.Resolve(ctx, targets, o, resolve.OwnRoCE)
	var links []localport.Link
	for _, found := range results {
		links = append(links, found.Link)
	}
	guid := b.FirstGUID(links)
	named := make(map[string]*backend.Nexus)
	origins = make(map[string][]backend.Awaited)
	for i, found := range results {
		origin := b.awaitedOf(found, o, guid)
		if len(found.Routes) == 0 && slices.ContainsFunc(found.Failures(), mayAnswerLater) {
			origins[""] = append(origins[""], origin)
			found.Err = markSilent(found.Err, origin)
		}
		failures = append(failures, found.Failures()...)
		for j, route := range found.Routes {
			p := b.newPath(route)
			if route.Peer.IsLoopback() && p.GUID == 0 {
				p.GUID = route.Endpoint.GUID()
			} else if p.GUID == 0 {
				p.GUID = guid
			}
			name, key := p.Names()
			if named[key] == nil {
				if found.Target.InitiatorGUID != 0 || found.Target.InitiatorExt != nil {
					name = key
				}
				first := i == 0 && j == 0 && !slices.ContainsFunc(found.Failures(), hidesService)
				named[key] = &backend.Nexus{Name: name, LUNs: found.LUNs, First: first}
				nexuses = append(nexuses, named[key])
			}
			named[key].Add(p, found.LUNs)
			origins[key] = append(origins[key], origin)
		}
	}
	isDrained := b.isDrained(o)
	nexuses = slices.DeleteFunc(nexuses, func(n *backend.Nexus) bool {
		if isDrained(n) {
			return false
		}
		err := o.Suppressed.Check(n.Key(), n)
		if err != nil {
			failures = append(failures, err)
		}
		return err != nil
	})
	return nexuses, origins, failures
}

// hidesService reports whether a failure of the planner may have left a service out. A drained one stays in the plan.
func hidesService(err error) bool { return errcode.SkipOf(err) != errcode.Drained }

// FirstGUID returns the GUID of the local port towards the first target off loopback.
// Whether that target can be reached makes no difference, or the initiator ID would change with it.
func (b *Backend) FirstGUID(links []localport.Link) mad.GUID {
	unrouted := false
	for _, l := range links {
		unrouted = unrouted || !l.Local.IsValid()
		if !l.Local.IsValid() || l.Peer.IsLoopback() {
			continue
		}
		if b.cfg.Identity.GUID == 0 && unrouted {
			b.log.Warn().Stringer("local", l.Local).
				Msg("the first target has no route, so the initiator ID is that of this port; " +
					"--initiator-guid sets a fixed one")
		}
		guid, _ := roce.PortGUID(l.Local) // the login refuses a zero GUID
		return guid
	}
	return 0
}

// newPath combines a route with the limits of the tunables, the TARGET and the controller.
func (b *Backend) newPath(route resolve.Route) backend.Path {
	l, entry, t := route.Link, route.Entry, route.Target
	id, size, depth := route.Identity, b.cfg.Login.MessageSize, b.cfg.Session.QueueDepth
	p := backend.Path{
		Address: l.Peer.String(), Local: l.Local, Peer: l.Peer, PKey: entry.Addr.PKey, ServiceID: entry.Service,
		IOCGUID: entry.IOCGUID, IDExt: entry.IDExt, Class: entry.Class, GUID: id.GUID, Ext: id.Extension(entry),
		MessageSize: min(size, cmp.Or(entry.MessageSize, size)),
		QueueDepth:  min(depth, cmp.Or(entry.QueueDepth, depth)), MaxTransfer: b.cfg.Session.MaxTransfer,
	}
	if depth != defaults.QueueDepth {
		p.AskedDepth = depth
	}
	if t.Port != 0 {
		p.Address, p.ServiceID = netip.AddrPortFrom(l.Peer, t.Port).String(), connection.PortService(t.Port)
	}
	for _, key := range slices.Sorted(maps.Keys(t.Options)) {
		switch n := t.Options[key]; key {
		case "queue_size", "max_cmd_per_lun", "target_can_queue":
			p.QueueDepth, p.AskedDepth = min(p.QueueDepth, n), min(cmp.Or(p.AskedDepth, n), n)
		case "max_sect":
			p.MaxTransfer = 512 * min(p.MaxTransfer/512, n)
		case "max_it_iu_size":
			p.MessageSize = min(p.MessageSize, cmp.Or(n, p.MessageSize))
		default:
			b.log.Warn().Str("key", key).Msg("ignoring a key that only the kernel's initiator has")
		}
	}
	return p
}
