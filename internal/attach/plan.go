package attach

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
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
	if deadline, ok := ctx.Deadline(); ok && len(targets) > 1 { // a silent host must leave time for the others
		var cancel context.CancelFunc
		ctx, cancel = WithTimeout(ctx, (time.Until(deadline) / 2).Round(time.Millisecond))
		defer cancel()
	}
	routes := concurrently(targets, func(t config.Target) route { return h.route(ctx, t, o) })
	guid, named := firstGUID(routes), make(map[string]*service)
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
			name := p.serviceName(targets[i])
			if named[name] == nil {
				named[name] = &service{name: name, luns: p.luns, first: i == 0 && j == 0 && r.err == nil}
				services = append(services, named[name])
			}
			named[name].add(p)
		}
	}
	return services, failures
}

func (s *service) add(p path) {
	if len(s.luns) > 0 && len(p.luns) > 0 { // two root paths may name two LUNs of one service
		s.luns = slices.Concat(s.luns, p.luns)
	} else {
		s.luns = nil
	}
	s.paths = append(s.paths, p)
}

// serviceName has the initiator only if the TARGET chose one, since otherwise all share it.
func (p *path) serviceName(t config.Target) string {
	name := fmt.Sprintf("%v-%v", p.target.IOCGUID, p.target.IDExt)
	if t.InitiatorGUID != 0 || t.InitiatorExt != nil {
		initiator, _, _ := p.identity.PortIDs(p.target) // the login reports a bad class
		name += "-" + initiator.String()
	}
	return name
}

// firstGUID returns the GUID of the local port towards the first target off loopback.
// Whether that target answers makes no difference, or the initiator ID would change with it.
func firstGUID(routes []route) mad.GUID {
	for _, r := range routes {
		if r.endpoint != nil && !r.peer.IsLoopback() {
			return r.endpoint.GUID()
		}
	}
	return 0
}
