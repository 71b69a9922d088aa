package attach

import (
	"context"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/mad"
)

// Plan resolves targets, and groups their paths by service.
func (h *Host) Plan(ctx context.Context, targets []config.Target, o resolve.Options) (services []*Service, failures []error) {
	results := h.Resolver.Resolve(ctx, targets, o, resolve.OwnRoCE)
	var links []localport.Link
	for _, found := range results {
		links = append(links, found.Link)
	}
	guid := h.firstGUID(links)
	named := make(map[string]*Service)
	for i, found := range results {
		failures = append(failures, found.Failures()...)
		for j, route := range found.Routes {
			p := h.newPath(route)
			if route.Peer.IsLoopback() && p.GUID == 0 {
				p.GUID = route.Endpoint.GUID()
			} else if p.GUID == 0 {
				p.GUID = guid
			}
			name, key := p.names()
			if named[key] == nil {
				if found.Target.InitiatorGUID != 0 || found.Target.InitiatorExt != nil {
					name = key
				}
				first := i == 0 && j == 0 && len(found.Failures()) == 0
				named[key] = &Service{Name: name, LUNs: found.LUNs, First: first}
				services = append(services, named[key])
			}
			named[key].add(p, found.LUNs)
		}
	}
	services = slices.DeleteFunc(services, func(s *Service) bool {
		err := o.Holds.Check(s.Key(), s)
		if err != nil {
			failures = append(failures, err)
		}
		return err != nil
	})
	return services, failures
}

// firstGUID returns the GUID of the local port towards the first target off loopback.
// Whether that target can be reached makes no difference, or the initiator ID would change with it.
func (h *Host) firstGUID(links []localport.Link) mad.GUID {
	unrouted := false
	for _, l := range links {
		unrouted = unrouted || !l.Local.IsValid()
		if !l.Local.IsValid() || l.Peer.IsLoopback() {
			continue
		}
		if h.cfg.Identity.GUID == 0 && unrouted {
			h.log.Warn().Stringer("local", l.Local).
				Msg("the first target has no route, so the initiator ID is that of this port; --initiator-guid pins it")
		}
		guid, _ := roce.PortGUID(l.Local) // the login refuses a zero GUID
		return guid
	}
	return 0
}
