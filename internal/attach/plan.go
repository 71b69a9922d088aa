package attach

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/fanout"
	"github.com/srpinit/srpinit/mad"
)

// service is the paths between one initiator and one service entry, in the order in which
// they were named. Only one is used, because a second login would evict the first.
type service struct {
	paths []path
	luns  []uint64 // all, if empty
	// name tells it from every other service, in every run.
	name string
	// first says that it is the first entry of the first target, whatever else has answered.
	first bool
}

func (s *service) String() string {
	var addresses []string
	for _, p := range s.paths {
		addresses = append(addresses, p.address)
	}
	return fmt.Sprintf("%s (id_ext %v)", strings.Join(addresses, " or "), s.paths[0].target.IDExt)
}

// plan discovers the targets, and groups their paths by service.
func (h *Host) plan(ctx context.Context, targets []config.Target, o Options) (services []*service, failures []error) {
	ctx, cancel := discoveryTime(ctx, len(targets) > 1)
	defer cancel()
	routes := fanout.Map(parallelHosts, targets, func(t config.Target) route { return h.route(ctx, t, o) })
	guid, named := h.firstGUID(routes), make(map[string]*service)
	for i, r := range routes {
		if r.err != nil {
			failures = append(failures, r.err)
		}
		for j, p := range r.paths {
			if p.identity.GUID == 0 {
				if p.identity.GUID = guid; r.peer.IsLoopback() {
					p.identity.GUID = r.endpoint.GUID()
				}
			}
			short, full := p.serviceNames()
			if named[full] == nil {
				if t := targets[i]; t.InitiatorGUID != 0 || t.InitiatorExt != nil {
					short = full
				}
				named[full] = &service{name: short, luns: p.luns, first: i == 0 && j == 0 && r.err == nil}
				services = append(services, named[full])
			}
			named[full].add(p)
		}
	}
	return services, failures
}

// discoveryTime returns half of the time that is left if there are several ports to ask,
// because a silent one must leave time to log in to the others.
func discoveryTime(ctx context.Context, several bool) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok && several {
		return WithTimeout(ctx, (time.Until(deadline) / 2).Round(time.Millisecond))
	}
	return ctx, func() {}
}

func (s *service) add(p path) { s.luns, s.paths = mergeLUNs(s.luns, p.luns), append(s.paths, p) }

// serviceNames names the target port, and the pair of ports. The first will do unless a TARGET chooses its initiator.
func (p *path) serviceNames() (short, full string) {
	initiator, _, _ := p.identity.PortIDs(p.target) // the login reports a bad class
	short = fmt.Sprintf("%v-%v", p.target.IOCGUID, p.target.IDExt)
	return short, short + "-" + initiator.String()
}

// firstGUID returns the GUID of the local port towards the first target off loopback.
// Whether that target can be reached makes no difference, or the initiator ID would change with it.
func (h *Host) firstGUID(routes []route) mad.GUID {
	for i, r := range routes {
		if !r.local.IsValid() || r.peer.IsLoopback() {
			continue
		}
		if h.cfg.Identity.GUID == 0 && slices.ContainsFunc(routes[:i], func(r route) bool { return !r.local.IsValid() }) {
			h.log.Warn().Stringer("local", r.local).Msg("the first target has no route, so the initiator ID is that of this port; --initiator-guid pins it")
		}
		guid, _ := roce.PortGUID(r.local) // the login refuses a zero GUID
		return guid
	}
	return 0
}
