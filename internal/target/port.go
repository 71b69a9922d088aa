package target

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// port names a target port. Two targets may serve one disk under the same port ID, and differ in the numbers.
type port struct {
	id              srp.PortID
	relative, group uint16
}

func (s *Service) port(id srp.PortID) port {
	return port{id: id, relative: cmp.Or(s.RelativePort, s.PortGroup), group: s.PortGroup}
}

// nexus names an I_T nexus. Its registration outlives its channels.
type nexus struct {
	initiator srp.PortID
	port      port
}

func (ch *Channel) nexus() nexus { return nexus{ch.Login.Initiator, ch.port} }

// ports is the ports that serve a disk, and the disk's ALUA state on each group of them.
type ports struct {
	mu      sync.Mutex
	serving []port
	// A group without an entry is active and optimized, and not preferred.
	states    map[uint16]scsi.AccessState
	preferred map[uint16]bool
}

func (p *ports) add(added port) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Contains(p.serving, added) {
		p.serving = append(p.serving, added)
	}
}

func (p *ports) list() []port {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.serving)
}

// set reports whether the group had another state.
func (p *ports) set(group uint16, state scsi.AccessState) (changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.states == nil {
		p.states = make(map[uint16]scsi.AccessState)
	}
	changed = p.states[group] != state
	p.states[group] = state
	return changed
}

func (p *ports) prefer(group uint16, preferred bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.preferred == nil {
		p.preferred = make(map[uint16]bool)
	}
	p.preferred[group] = preferred
}

func (p *ports) state(group uint16) scsi.AccessState {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.states[group]
}

// groups returns the groups that have a port or a state, in order.
func (p *ports) groups() (groups []scsi.PortGroup) {
	p.mu.Lock()
	defer p.mu.Unlock()
	members := make(map[uint16][]uint16)
	for id := range p.states {
		members[id] = nil
	}
	for _, each := range p.serving {
		if each.group != 0 && !slices.Contains(members[each.group], each.relative) {
			members[each.group] = append(members[each.group], each.relative)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(members)) {
		groups = append(groups, scsi.PortGroup{ID: id, State: p.states[id], Preferred: p.preferred[id], Ports: members[id]})
	}
	return groups
}
