package user

import (
	"context"
	"maps"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// On InfiniBand, a userspace session has the initiator IDs that the kernel backend would have, so one ACL serves both.
// Where no extension is stated, the lowest target port that accepts a login gets 0, and each further one its own GUID.
// A path that a session has keeps its ID.

// serviceID names a service, at any of its ports.
type serviceID struct {
	controller mad.GUID
	idExt      ioc.Extension
}

func serviceOf(p backend.Path) serviceID { return serviceID{p.IOCGUID, p.IDExt} }

// rivalry is what the paths have in common that differ only in their target ports.
type rivalry struct {
	serviceID
	initiator mad.GUID
	adapter   string
}

func rivalryOf(p backend.Path) rivalry { return rivalry{serviceOf(p), p.GUID, p.Adapter} }

// furtherExt returns the extension that p has as a further target port.
func furtherExt(p backend.Path) ioc.Extension { return ioc.Extension(mad.GID(p.Peer.As16()).GUID()) }

// OtherID returns p with the extension that it has if the target's ports come up in another order.
func OtherID(p backend.Path) backend.Path {
	if p.Ext == 0 {
		p.Ext = furtherExt(p)
	} else {
		p.Ext = 0
	}
	return p
}

// chooseExts gives their extensions to the ways that state none. accepts says whether a target port takes a login.
func chooseExts(ways []way, live []backend.Path, accepts func(backend.Path) bool) {
	groups := make(map[rivalry][]*backend.Path)
	for i, w := range ways {
		if w.choosesExt {
			groups[rivalryOf(w.Path)] = append(groups[rivalryOf(w.Path)], &ways[i].Path)
		}
	}
	fanout.Map(resolve.ParallelHosts, slices.Collect(maps.Values(groups)), func(rivals []*backend.Path) error {
		isOther := func(p backend.Path) bool { return rivalryOf(p) != rivalryOf(*rivals[0]) }
		first := firstPort(rivals, slices.DeleteFunc(slices.Clone(live), isOther), accepts)
		for _, p := range rivals {
			if p.Address != first {
				p.Ext = furtherExt(*p)
			}
		}
		return nil
	})
}

// firstPort returns the target port that gets the extension 0, or "" if each has its own already.
func firstPort(rivals []*backend.Path, live []backend.Path, accepts func(backend.Path) bool) string {
	if i := slices.IndexFunc(live, func(p backend.Path) bool { return p.Ext == 0 }); i >= 0 {
		return live[i].Address
	}
	free := make(map[string]backend.Path)
	for _, p := range slices.Backward(rivals) {
		if !slices.ContainsFunc(live, func(q backend.Path) bool { return q.Address == p.Address && q.Ext == furtherExt(q) }) {
			free[p.Address] = *p
		}
	}
	ports := slices.Sorted(maps.Keys(free))
	if len(ports) == 0 {
		return ""
	}
	if len(ports) == 1 {
		return ports[0]
	}
	return ports[max(slices.IndexFunc(ports, func(port string) bool { return accepts(free[port]) }), 0)]
}

// acceptsLogin reports whether p's target port takes a login. It disturbs no session. A drained port keeps its place.
func (b *Backend) acceptsLogin(ctx context.Context, p backend.Path) bool {
	if _, drained := drainOf(b.Drains.List(), p); drained {
		return true
	}
	conn, _, err := b.DialBeside(ctx, p)
	if err == nil {
		_ = conn.Close() // the answer is all that counts
	}
	return err == nil || LacksMultichannel(err)
}
