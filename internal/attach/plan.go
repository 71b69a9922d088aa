package attach

import (
	"context"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/mad"
)

// Plan discovers the targets, and groups their paths by service.
func (h *Host) Plan(ctx context.Context, targets []config.Target, o Options) (services []*Service, failures []error) {
	ctx, cancel := discoveryTime(ctx, len(targets) > 1)
	defer cancel()
	routes := fanout.Map(parallelHosts, targets, func(t config.Target) route { return h.route(ctx, t, o) })
	guid, named := h.firstGUID(routes), make(map[string]*Service)
	for i, r := range routes {
		if failures = append(failures, r.skipped...); r.err != nil {
			failures = append(failures, r.err)
		}
		for j, p := range r.paths {
			if p.GUID == 0 {
				if p.GUID = guid; r.Peer.IsLoopback() {
					p.GUID = r.Endpoint.GUID()
				}
			}
			short, full := p.names()
			t := targets[i]
			if named[full] == nil {
				if t.InitiatorGUID != 0 || t.InitiatorExt != nil {
					short = full
				}
				named[full] = &Service{Name: short, LUNs: o.luns(t), First: i == 0 && j == 0 && r.err == nil && len(r.skipped) == 0}
				services = append(services, named[full])
			}
			named[full].add(p, o.luns(t))
		}
	}
	services = slices.DeleteFunc(services, func(s *Service) bool {
		err := o.Holds.check(s.Key(), s)
		if err != nil {
			failures = append(failures, err)
		}
		return err != nil
	})
	return services, failures
}

// discoveryTime returns half of the time that is left if there are several ports to ask,
// because a silent one must leave time to log in to the others.
func discoveryTime(ctx context.Context, several bool) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok && several {
		return errcode.WithTimeout(ctx, (time.Until(deadline) / 2).Round(time.Millisecond))
	}
	return ctx, func() {}
}

// firstGUID returns the GUID of the local port towards the first target off loopback.
// Whether that target can be reached makes no difference, or the initiator ID would change with it.
func (h *Host) firstGUID(routes []route) mad.GUID {
	for i, r := range routes {
		if !r.Local.IsValid() || r.Peer.IsLoopback() {
			continue
		}
		if h.cfg.Identity.GUID == 0 && slices.ContainsFunc(routes[:i], func(r route) bool { return !r.Local.IsValid() }) {
			h.log.Warn().Stringer("local", r.Local).Msg("the first target has no route, so the initiator ID is that of this port; --initiator-guid pins it")
		}
		guid, _ := roce.PortGUID(r.Local) // the login refuses a zero GUID
		return guid
	}
	return 0
}
