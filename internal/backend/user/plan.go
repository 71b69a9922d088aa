package user

import (
	"cmp"
	"context"
	"fmt"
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
	nexuses, _, failures := b.plan(ctx, targets, o, purpose{})
	return slices.DeleteFunc(nexuses, b.isDrained(o)), failures
}

// PlanLogin is Plan with one nexus for all services that have the same disks, which it may log in to briefly.
// Each nexus awaits the targets that are silent, and the drained services that may have its disks.
func (b *Backend) PlanLogin(
	ctx context.Context, targets []config.Target, o resolve.Options,
) ([]*backend.Nexus, []error) {
	planned, origins, failures := b.plan(ctx, targets, o, purpose{login: true})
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
			if b.mayGain(n, other) && !other.Paths[0].OnFabric() { // there, the session follows the TARGET
				n.Merge(&backend.Nexus{Awaited: origins.byKey[other.Key()]})
			}
		}
	}
	awaited := origins.byKey[""]
	for _, c := range unseen {
		reached := isReachedOtherwise(c.Nexus, nexuses)
		switch origin := origins.byKey[c.Key()]; {
		case reached && errcode.Of(c.failure) == errcode.TimedOut && !o.RequireAll:
			b.log.Warn().Err(c.failure).Msg("a path may be missing")
			continue
		case !reached && mayAnswerLater(c.failure) && isAwaitable(origin[0]):
			awaited = append(awaited, origin...)
			c.failure = markSilent(c.failure, origin[0])
		}
		failures = append(failures, c.failure)
	}
	if o.Suppressed != "" { // the daemon of a config file repeats the whole login
		return nexuses, failures
	}
	for _, n := range nexuses {
		n.Merge(&backend.Nexus{Awaited: awaited})
		if n.UsesVerbs() {
			n.Merge(&backend.Nexus{Followed: origins.followedBy(n, nexuses)})
		}
	}
	return nexuses, failures
}

// isReachedOtherwise reports whether another local port leads to n's target port on InfiniBand.
// Only root can ask the subnet manager which local ports are on a target's subnet.
func isReachedOtherwise(n *backend.Nexus, others []*backend.Nexus) bool {
	own := n.Paths[0]
	return own.OnFabric() && slices.ContainsFunc(others, func(other *backend.Nexus) bool {
		return slices.ContainsFunc(other.Paths, func(p backend.Path) bool {
			return p.Address == own.Address && serviceOf(p) == serviceOf(own)
		})
	})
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

// way is a planned path, with its place among the results of the TARGETs.
type way struct {
	backend.Path
	result int
	// first says that it is the first route of the first TARGET, and choosesExt that no extension is stated for IB CM.
	first, choosesExt bool
}

// purpose says what a plan is for. Its zero value is a look.
type purpose struct {
	// login lets it load modules and log in briefly.
	login bool
	// session, if set, is the paths of a session that wants further ones.
	session *backend.Nexus
	// join is [backend.AttachOptions.Join] for those.
	join bool
}

// wants reports whether a path to t serves the purpose. A session leaves the fabric's other services alone.
func (why purpose) wants(p backend.Path, t config.Target) bool {
	if why.session == nil || why.join || !p.OnFabric() {
		return true
	}
	return slices.ContainsFunc(why.session.Paths, func(own backend.Path) bool {
		return serviceOf(own) == serviceOf(p) || own.IOCGUID == p.IOCGUID && t.Form != config.FormIOCGUID
	})
}

// plan keeps the nexuses that are drained.
func (b *Backend) plan(
	ctx context.Context, targets []config.Target, o resolve.Options, why purpose,
) (nexuses []*backend.Nexus, origins origins, failures []error) {
	live := b.livePaths()
	if why.session != nil {
		live = slices.Concat(why.session.Paths, live)
		o.PreferUDP = !why.session.UsesVerbs()
	}
	o.Drains, o.ByVerbs = cmp.Or(b.Drains, o.Drains), transportsOf(live)
	results := b.resolver.Resolve(ctx, targets, o, resolve.Userspace)
	if why.login && why.session == nil {
		b.noteSilent(results)
	}
	guid := b.ownGUID(results, why.session)
	origins.byKey = make(map[string][]backend.Awaited)
	var ways []way
	var awaited []backend.Awaited
	for i, found := range results {
		origin := b.awaitedOf(found, o, guid)
		awaited = append(awaited, origin)
		if len(found.Routes) == 0 && slices.ContainsFunc(found.Failures(), mayAnswerLater) && isAwaitable(origin) {
			origins.byKey[""] = append(origins.byKey[""], origin)
			found.Err = markSilent(found.Err, origin)
		}
		failures = append(failures, found.Failures()...)
		own := slices.DeleteFunc(b.waysOf(found, i, guid), func(w way) bool { return !why.wants(w.Path, found.Target) })
		if found.OnFabric {
			origins.follow(origin, own)
		}
		ways = append(ways, own...)
	}
	accepts := func(backend.Path) bool { return true }
	if why.login {
		var err error
		if ways, err = b.prepareVerbs(ctx, ways, live); err != nil {
			failures = append(failures, err)
		}
		limited, cancel := errcode.WithShare(ctx, 3)
		defer cancel()
		accepts = func(p backend.Path) bool { return b.acceptsLogin(limited, p) }
	}
	chooseExts(ways, live, accepts)
	nexuses = group(ways, results)
	for _, w := range ways {
		origins.byKey[w.Key()] = append(origins.byKey[w.Key()], awaited[w.result])
	}
	if why.login {
		var refusals []error
		nexuses, refusals = b.admit(nexuses)
		failures = append(failures, refusals...)
	}
	nexuses, skips := b.withoutSuppressed(nexuses, o)
	return nexuses, origins, append(failures, skips...)
}

// origins is the TARGETs of a plan, as a session would ask them again.
type origins struct {
	// byKey has those that lead to each key. The silent ones have the empty key.
	byKey map[string][]backend.Awaited
	// onFabric is those on InfiniBand.
	onFabric []fabricTarget
}

// fabricTarget is a TARGET on InfiniBand, and the services that it has led to.
type fabricTarget struct {
	backend.Awaited
	services []serviceID
}

// followedBy returns the TARGETs that may give n a path: those that lead to it, and those that lead to none of all.
func (o *origins) followedBy(n *backend.Nexus, all []*backend.Nexus) (followed []backend.Awaited) {
	for _, t := range o.onFabric {
		leadsTo := func(n *backend.Nexus) bool {
			return slices.ContainsFunc(n.Paths, func(p backend.Path) bool { return slices.Contains(t.services, serviceOf(p)) })
		}
		mayJoin := t.Join || t.Target.Form == config.FormIOCGUID || t.Target.IOCGUID == n.Paths[0].IOCGUID
		if leadsTo(n) || mayJoin && !slices.ContainsFunc(all, leadsTo) {
			followed = append(followed, t.Awaited)
		}
	}
	return followed
}

func (o *origins) follow(a backend.Awaited, ways []way) {
	if a.Target.Form != config.FormIOCGUID { // several services may be at one GID
		a.Address = fmt.Sprintf("%v-%v-%s", a.Target.IOCGUID, a.Target.IDExt, a.Address)
	}
	t := fabricTarget{Awaited: a}
	for _, w := range ways {
		t.services = append(t.services, serviceOf(w.Path))
	}
	o.onFabric = append(o.onFabric, t)
}

func (b *Backend) livePaths() []backend.Path {
	if b.Live == nil {
		return nil
	}
	return b.Live()
}

// UsesVerbs reports whether a login to t alone goes through an adapter.
func (b *Backend) UsesVerbs(ctx context.Context, t config.Target, o resolve.Options) bool {
	o.ByVerbs = transportsOf(b.livePaths())
	return b.resolver.UsesVerbs(ctx, t, o)
}

// ownGUID returns the default GUID on srpinit's own RoCE: that of the session if there is one, or else the first.
func (b *Backend) ownGUID(results []resolve.Result, session *backend.Nexus) mad.GUID {
	if session != nil {
		i := slices.IndexFunc(session.Paths, func(p backend.Path) bool { return p.Adapter == "" && !p.Peer.IsLoopback() })
		if i >= 0 {
			return session.Paths[i].GUID
		}
	}
	var links []localport.Link
	for _, found := range results {
		if !found.OnFabric {
			links = append(links, found.Link)
		}
	}
	return b.FirstGUID(links)
}

// transportsOf returns [resolve.Options.ByVerbs].
func transportsOf(live []backend.Path) map[netip.Addr]bool {
	byVerbs := make(map[netip.Addr]bool)
	for _, p := range live {
		byVerbs[p.Peer] = p.Adapter != ""
	}
	return byVerbs
}

// waysOf returns the paths of the nth TARGET. guid is the initiator's on srpinit's own RoCE, unless one is stated.
func (b *Backend) waysOf(found resolve.Result, n int, guid mad.GUID) (ways []way) {
	for i, route := range found.Routes {
		p := b.newPath(route)
		switch {
		case route.Adapter != nil:
			p = b.onAdapter(p, route)
		case p.GUID == 0 && route.Peer.IsLoopback():
			p.GUID = route.Endpoint.GUID()
		case p.GUID == 0:
			p.GUID = guid
		}
		ways = append(ways, way{
			Path: p, result: n, first: n == 0 && i == 0 && !slices.ContainsFunc(found.Failures(), hidesService),
			choosesExt: found.OnFabric && b.resolver.ChoosesExt(found.Target),
		})
	}
	return ways
}

// group makes a nexus of the paths that have the same port IDs.
func group(ways []way, results []resolve.Result) (nexuses []*backend.Nexus) {
	named := make(map[string]*backend.Nexus)
	for _, w := range ways {
		found := results[w.result]
		name, key := w.Names()
		if named[key] == nil {
			isTaken := slices.ContainsFunc(nexuses, func(n *backend.Nexus) bool { return n.Name == name })
			if found.Target.InitiatorGUID != 0 || found.Target.InitiatorExt != nil || isTaken && w.Adapter != "" {
				name = key
			}
			named[key] = &backend.Nexus{Name: name, LUNs: found.LUNs, First: w.first}
			nexuses = append(nexuses, named[key])
		}
		named[key].Add(w.Path, found.LUNs)
	}
	return nexuses
}

// withoutSuppressed leaves out the nexuses that an operator has logged out, and returns a skip for each.
func (b *Backend) withoutSuppressed(
	nexuses []*backend.Nexus, o resolve.Options,
) (_ []*backend.Nexus, failures []error) {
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
	return nexuses, failures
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
