package kernel

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Path is one path for the kernel. It has a request for each partition that may carry it.
type Path struct {
	Requests []ibsrp.Request
	LUNs     []uint64 // all, if empty
	// ChoosesExt says that no initiator extension is stated.
	ChoosesExt bool
	// extFromMAC says that no extension is stated on iWARP, where other programs have another default.
	extFromMAC bool
	// drainedRivals counts the drained paths from its local port to its service.
	drainedRivals int
	// heardOf is when the subnet manager has last told of the path, if that is known.
	heardOf time.Time
}

// slot is what the kernel compares when it refuses a second session.
type slot struct {
	port       ibsrp.Port
	ioc        mad.GUID
	idExt, ext ioc.Extension
}

func slotOf(r ibsrp.Request) slot {
	return slot{r.Port, r.Target.IOCGUID, r.Target.IDExt, r.Identity.Extension(r.Target)}
}

func (p *Path) String() string {
	r := p.Requests[0]
	return fmt.Sprintf("%s (id_ext %v) from %v", r.Address(), r.Target.IDExt, r.Port)
}

// plan resolves targets, and returns their paths in rounds. Paths that the kernel takes for the same are in
// different rounds, so that the first of them that works is the one that gets those IDs.
func (b *Backend) plan(
	ctx context.Context, targets []config.Target, o resolve.Options,
) (rounds [][]*Path, failures []error) {
	o.Drains = b.Drains
	drains, _ := b.Drains.Read() // the resolver warns of that
	var slots []slot
	rivals := make(map[slot][]*Path)
	for _, found := range b.resolver.Resolve(ctx, targets, o, resolve.Adapters) {
		requests, err := b.requests(found.Routes)
		if err != nil {
			found.Err = err
		}
		failures = append(failures, found.Failures()...)
		for i, r := range requests {
			if err := o.Suppressed.Check(requestKey(r), &Path{Requests: []ibsrp.Request{r}}); err != nil {
				failures = append(failures, err)
				continue
			}
			drained := drainedRivals(r, drains)
			if b.resolver.ChoosesExt(found.Target) {
				r = besideDrained(r, drained)
			}
			key := slotOf(r)
			if rivals[key] == nil {
				slots = append(slots, key)
			}
			n := slices.IndexFunc(rivals[key], func(p *Path) bool { return p.Requests[0].Address() == r.Address() })
			if n < 0 {
				n = len(rivals[key])
				rivals[key] = append(rivals[key], &Path{LUNs: found.LUNs, ChoosesExt: true, heardOf: o.KnownAt})
			}
			p := rivals[key][n]
			p.ChoosesExt = p.ChoosesExt && b.resolver.ChoosesExt(found.Target)
			p.extFromMAC = b.takesExtFromMAC(found.Routes[i])
			p.drainedRivals = len(drained)
			p.add(r, found.LUNs)
		}
	}
	for _, key := range slots {
		slices.SortStableFunc(rivals[key], byClaimToIDs)
		for n, p := range rivals[key] {
			if n == len(rounds) {
				rounds = append(rounds, nil)
			}
			rounds[n] = append(rounds[n], p)
		}
	}
	return rounds, failures
}

// byClaimToIDs puts the paths that state their IDs first, and then the others from the lowest target port.
func byClaimToIDs(a, b *Path) int {
	order := func(p *Path) string {
		if p.ChoosesExt {
			return p.Requests[0].Address()
		}
		return ""
	}
	return cmp.Compare(order(a), order(b))
}

func (p *Path) add(r ibsrp.Request, luns []uint64) {
	p.LUNs = resolve.MergeLUNs(p.LUNs, luns)
	if !slices.ContainsFunc(p.Requests, func(q ibsrp.Request) bool { return q.Target == r.Target }) {
		p.Requests = append(p.Requests, r)
	}
}

// requests returns a request for each route of one TARGET, or none if one cannot be made.
func (b *Backend) requests(routes []resolve.Route) (requests []ibsrp.Request, err error) {
	for _, route := range routes {
		r, err := b.Request(route)
		if err != nil {
			return nil, err
		}
		requests = append(requests, r)
	}
	return requests, nil
}

// Request returns what to ask of ib_srp for a route. It fails if the tunables state a GUID that the port lacks.
func (b *Backend) Request(route resolve.Route) (ibsrp.Request, error) {
	a, t := route.Adapter, route.Target
	id, guid := route.Identity, a.GID.GUID()
	if b.cfg.UseNodeGUID {
		id.GUID = cmp.Or(id.GUID, a.NodeGUID)
	}
	switch {
	case id.GUID == 0 || id.GUID == guid:
	case t.InitiatorGUID != 0: // a boot must go on, and the ACL may admit both
		b.log.Warn().Stringer("asked", id.GUID).Stringer("using", guid).
			Msg("the kernel cannot choose the initiator's GUID, so the root path's is ignored")
	case a.IsIWARP():
		err := fmt.Errorf("the kernel cannot log in with the GUID %v: the iWARP port %v has none", id.GUID, a)
		return ibsrp.Request{}, errcode.Wrap(errcode.BadInput, err,
			"Leave --initiator-guid out. To choose the initiator's ID, use --initiator-ext HEX.")
	default:
		err := fmt.Errorf("the kernel cannot log in with the GUID %v: on %v it always uses %v", id.GUID, a, guid)
		return ibsrp.Request{}, errcode.Wrap(errcode.BadInput, err,
			"Leave --initiator-guid out, and put that GUID in the target's ACL.")
	}
	id.GUID, id.NodeGUID = guid, a.NodeGUID
	if b.takesExtFromMAC(route) {
		id.Ext = ioc.Extension(ib.MACGUID([6]byte(a.MAC())))
	}
	r := ibsrp.Request{
		Port: ibsrp.Port(a.ID()), Target: route.Entry, Identity: id, Options: make(map[string]int),
		Timers: b.cfg.Kernel.Timers, Timeout: b.cfg.Kernel.LoginTimeout,
		Discovered: t.Form == config.FormIOCGUID || t.Form == config.FormHost,
	}
	maps.Copy(r.Options, b.cfg.Kernel.Options)
	maps.Copy(r.Options, t.Options)
	if route.Peer.IsValid() {
		r.Dest = netip.AddrPortFrom(route.Peer, t.Port)
	}
	if route.Pinned {
		r.Source = route.Local
	}
	return r, nil
}

// takesExtFromMAC reports whether the initiator extension has to tell this machine from others.
// On iWARP the kernel's half of the ID is zero, and a target ends a session when another logs in with its ID.
func (b *Backend) takesExtFromMAC(route resolve.Route) bool {
	return route.Adapter.IsIWARP() && !b.resolver.StatesExt(route.Target)
}

// requestKey returns the key that the session of r would have.
func requestKey(r ibsrp.Request) string {
	return backend.Attachment{
		Frontend: backend.Kernel, IOCGUID: r.Target.IOCGUID, IDExt: r.Target.IDExt,
		Port: r.Port.String(), Address: r.Address(),
	}.Key()
}

// Predict returns the paths that a login to targets would try, in rounds.
// Each has the initiator extension that it gets if every target port accepts its login.
func (b *Backend) Predict(ctx context.Context, targets []config.Target, o resolve.Options) ([][]*Path, []error) {
	rounds, failures := b.plan(ctx, targets, o)
	b.predictExts(rounds)
	return rounds, failures
}

// Origin returns what a target learns of a login from its connection.
func (b *Backend) Origin(r ibsrp.Request) acl.Origin {
	if r.Dest.IsValid() {
		return acl.Origin{Dialled: r.Dest.Addr()}
	}
	if a := b.ports.Adapter(localport.ID(r.Port)); a != nil && !a.RoCE {
		return acl.Origin{GID: a.GID, InfiniBand: true}
	}
	return acl.Origin{}
}
