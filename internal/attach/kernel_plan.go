package attach

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// kernelPath is one path for the kernel. It has a request for each partition that may carry it.
type kernelPath struct {
	requests []ibsrp.Request
	luns     []uint64 // all, if empty
	// choosesExt says that no initiator extension is stated.
	choosesExt bool
	// heardOf is when the subnet manager has last told of the path, if that is known.
	heardOf time.Time
}

// kernelSlot is what the kernel compares when it refuses a second session.
type kernelSlot struct {
	port       ibsrp.Port
	ioc        mad.GUID
	idExt, ext ioc.Extension
}

func slotOf(r ibsrp.Request) kernelSlot {
	return kernelSlot{r.Port, r.Target.IOCGUID, r.Target.IDExt, r.Identity.Extension(r.Target)}
}

func (p *kernelPath) String() string {
	r := p.requests[0]
	return fmt.Sprintf("%s (id_ext %v) from %v", r.Address(), r.Target.IDExt, r.Port)
}

// planKernel resolves targets, and returns their paths in rounds. Paths that the kernel takes for the same are in
// different rounds, so that the first of them that works is the one that gets those IDs.
func (h *Host) planKernel(ctx context.Context, targets []config.Target, o resolve.Options) (rounds [][]*kernelPath, failures []error) {
	var slots []kernelSlot
	rivals := make(map[kernelSlot][]*kernelPath)
	for _, found := range h.Resolver.Resolve(ctx, targets, o, resolve.Adapters) {
		requests, err := h.requests(found.Routes)
		if err != nil {
			found.Err = err
		}
		failures = append(failures, found.Failures()...)
		for _, r := range requests {
			if err := o.Holds.Check(requestKey(r), &kernelPath{requests: []ibsrp.Request{r}}); err != nil {
				failures = append(failures, err)
				continue
			}
			key := slotOf(r)
			if rivals[key] == nil {
				slots = append(slots, key)
			}
			n := slices.IndexFunc(rivals[key], func(p *kernelPath) bool { return p.requests[0].Address() == r.Address() })
			if n < 0 {
				n = len(rivals[key])
				rivals[key] = append(rivals[key], &kernelPath{luns: found.LUNs, choosesExt: true, heardOf: o.KnownAt})
			}
			p := rivals[key][n]
			p.choosesExt = p.choosesExt && h.Resolver.ChoosesExt(found.Target)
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
func byClaimToIDs(a, b *kernelPath) int {
	order := func(p *kernelPath) string {
		if p.choosesExt {
			return p.requests[0].Address()
		}
		return ""
	}
	return cmp.Compare(order(a), order(b))
}

func (p *kernelPath) add(r ibsrp.Request, luns []uint64) {
	if p.luns = resolve.MergeLUNs(p.luns, luns); !slices.ContainsFunc(p.requests, func(q ibsrp.Request) bool { return q.Target == r.Target }) {
		p.requests = append(p.requests, r)
	}
}

// requests returns a request for each route of one TARGET, or none if one cannot be made.
func (h *Host) requests(routes []resolve.Route) (requests []ibsrp.Request, err error) {
	for _, route := range routes {
		r, err := h.request(route)
		if err != nil {
			return nil, err
		}
		requests = append(requests, r)
	}
	return requests, nil
}

// request returns what to ask of ib_srp for a route. It fails if the tunables state a GUID that the port lacks.
func (h *Host) request(route resolve.Route) (ibsrp.Request, error) {
	a, t := route.Adapter, route.Target
	id, guid := route.Identity, a.GID.GUID()
	if h.cfg.UseNodeGUID {
		id.GUID = cmp.Or(id.GUID, a.NodeGUID)
	}
	switch {
	case id.GUID == 0 || id.GUID == guid:
	case t.InitiatorGUID != 0: // a boot must go on, and the ACL may admit both
		h.log.Warn().Stringer("asked", id.GUID).Stringer("using", guid).
			Msg("the kernel cannot choose the initiator's GUID, so the root path's is ignored")
	default:
		err := fmt.Errorf("the kernel cannot log in with the GUID %v: on %v it always uses %v", id.GUID, a, guid)
		return ibsrp.Request{}, errcode.Wrap(errcode.BadInput, err,
			"Leave --initiator-guid out, and put that GUID in the target's ACL.")
	}
	id.GUID, id.NodeGUID = guid, a.NodeGUID
	r := ibsrp.Request{
		Port: ibsrp.Port(a.ID()), Target: route.Entry, Identity: id, Options: make(map[string]int),
		Timers: h.cfg.Kernel.Timers, Timeout: h.cfg.Kernel.LoginTimeout,
		Discovered: t.Form == config.FormIOCGUID || t.Form == config.FormHost,
	}
	maps.Copy(r.Options, h.cfg.Kernel.Options)
	maps.Copy(r.Options, t.Options)
	if route.Peer.IsValid() {
		r.Dest = netip.AddrPortFrom(route.Peer, t.Port)
	}
	if route.Pinned {
		r.Source = route.Local
	}
	return r, nil
}
