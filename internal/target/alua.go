package target

import (
	"maps"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// portGroups is a disk's ALUA state on each group of ports that serves it.
type portGroups struct {
	mu     sync.Mutex
	states map[uint16]scsi.AccessState
}

// add makes a group known. A new one is active and optimized.
func (g *portGroups) add(group uint16) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.states == nil {
		g.states = make(map[uint16]scsi.AccessState)
	}
	if _, known := g.states[group]; !known {
		g.states[group] = scsi.AccessOptimized
	}
}

// set reports whether the group had another state.
func (g *portGroups) set(group uint16, state scsi.AccessState) (changed bool) {
	g.add(group)
	g.mu.Lock()
	defer g.mu.Unlock()
	changed = g.states[group] != state
	g.states[group] = state
	return changed
}

func (g *portGroups) state(group uint16) scsi.AccessState {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.states[group]
}

// report returns the answer to REPORT TARGET PORT GROUPS. Each group has one port, with the same number.
func (g *portGroups) report() *scsi.PortGroups {
	g.mu.Lock()
	defer g.mu.Unlock()
	var report scsi.PortGroups
	for _, id := range slices.Sorted(maps.Keys(g.states)) {
		report.Groups = append(report.Groups, scsi.PortGroup{ID: id, State: g.states[id], Ports: []uint16{id}})
	}
	return &report
}

// joinPortGroup makes the service's disks report its group.
func (s *Service) joinPortGroup() {
	for _, d := range s.Disks {
		if d != nil && s.PortGroup != 0 {
			d.groups.add(s.PortGroup)
		}
	}
}

// SetAccess sets the disk's ALUA state on the ports that have that [Service.PortGroup].
// A change raises unit attention 2A/06 on the open channels of all groups.
func (d *Disk) SetAccess(group uint16, state scsi.AccessState) {
	changed := d.groups.set(group, state)
	if !changed {
		return
	}
	for _, ch := range d.users.list() {
		if ch.portGroup != 0 {
			ch.raise(d, attentionAccessChanged)
		}
	}
}

// accessRefusal returns the sense data with which the port's ALUA state fails the command, or nil.
// INQUIRY and REPORT LUNS work in every state, and never get here.
func (t *task) accessRefusal(d *Disk) *scsi.Sense {
	op := t.cmd.CDB.Opcode()
	if t.ch.portGroup == 0 || op == scsi.OpMaintenanceIn {
		return nil
	}
	var code scsi.SenseCode
	switch d.groups.state(t.ch.portGroup) {
	case scsi.AccessStandby:
		if worksOnStandby(op) {
			return nil
		}
		code = scsi.ALUAStandby
	case scsi.AccessUnavailable:
		code = scsi.ALUAUnavailable
	case scsi.AccessOffline:
		code = scsi.ALUAOffline
	case scsi.AccessTransitioning:
		code = scsi.ALUATransition
	default:
		return nil
	}
	return &scsi.Sense{Key: scsi.NotReady, Code: code}
}

// worksOnStandby lists what SPC requires of a standby port. Like Linux's target, it adds READ CAPACITY.
func worksOnStandby(op scsi.Opcode) bool {
	switch op {
	case scsi.OpModeSense6, scsi.OpLogSelect, scsi.OpReserveIn, scsi.OpReserveOut,
		scsi.OpReadCapacity10, scsi.OpServiceActionIn:
		return true
	}
	return false
}

func (t *task) reportPortGroups(d *Disk) {
	switch {
	case t.ch.portGroup == 0:
		t.finish(invalidOpcode)
	case t.cmd.CDB.ServiceAction() != scsi.ActionReportPortGroups:
		t.finish(invalidField)
	default:
		t.report(d.groups.report().Append(nil))
	}
}
