package target

import (
	"cmp"
	"slices"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// SetAccess sets the disk's ALUA state on the ports that have that [Service.PortGroup].
// A change raises unit attention 2A/06: on the ports of all groups, but with LIO and SCST only on those of that group.
func (d *Disk) SetAccess(group uint16, state scsi.AccessState) { d.setAccess(group, state, nexus{}) }

// Access returns the disk's ALUA state on a group.
func (d *Disk) Access(group uint16) scsi.AccessState { return d.ports.state(group) }

// SetPreferred sets the preferred bit of a group.
func (d *Disk) SetPreferred(group uint16, preferred bool) { d.ports.prefer(group, preferred) }

// setAccess does not tell the nexus that has asked for the change.
func (d *Disk) setAccess(group uint16, state scsi.AccessState, asker nexus) {
	changed := d.ports.set(group, state)
	if !changed {
		return
	}
	for _, l := range d.listeners() {
		own := l.nexus.port.group
		switch {
		case own == 0 || l.nexus == asker:
		case own != group && l.emulation.isReal():
		case state == scsi.AccessTransitioning && l.emulation == SCST:
		default:
			l.pending.raise(attentionAccessChanged)
		}
	}
}

// tpgs returns who may change the disk's states.
func (t *task) tpgs(d *Disk) scsi.TPGS {
	switch {
	case t.ch.port.group == 0:
		return 0
	case t.ch.emulation() == LIO:
		return cmp.Or(d.TPGS, scsi.TPGSImplicit|scsi.TPGSExplicit)
	}
	return cmp.Or(d.TPGS, scsi.TPGSImplicit)
}

var refusalCodes = map[scsi.AccessState]scsi.SenseCode{
	scsi.AccessStandby:       scsi.ALUAStandby,
	scsi.AccessUnavailable:   scsi.ALUAUnavailable,
	scsi.AccessOffline:       scsi.ALUAOffline,
	scsi.AccessTransitioning: scsi.ALUATransition,
}

// accessRefusal returns the sense data with which the port's ALUA state fails the command, or nil.
func (t *task) accessRefusal(d *Disk) *scsi.Sense {
	if t.ch.port.group == 0 {
		return nil
	}
	state, emulation := d.ports.state(t.ch.port.group), t.ch.emulation()
	if state == scsi.AccessOffline && emulation == SCST {
		state = scsi.AccessUnavailable
	}
	if active(state) || worksWhileInactive(&t.cmd.CDB, state, emulation) {
		return nil
	}
	return &scsi.Sense{Key: scsi.NotReady, Code: refusalCodes[state]}
}

func active(state scsi.AccessState) bool {
	return state == scsi.AccessOptimized || state == scsi.AccessNonOptimized
}

// worksWhileInactive lists what SPC requires of a port that is not active. Both real targets add READ CAPACITY.
func worksWhileInactive(cdb *scsi.CDB, state scsi.AccessState, emulation Emulation) bool {
	if state == scsi.AccessOffline && emulation == LIO {
		return false
	}
	standby := state == scsi.AccessStandby
	switch cdb.Opcode() {
	case scsi.OpInquiry, scsi.OpReportLUNs:
		return true
	case scsi.OpMaintenanceIn:
		return cdb.ServiceAction() == scsi.ActionReportPortGroups
	case scsi.OpMaintenanceOut:
		return standby || state == scsi.AccessUnavailable
	case scsi.OpReadCapacity10, scsi.OpServiceActionIn:
		return standby || emulation == SCST
	case scsi.OpModeSense6, scsi.OpLogSelect, scsi.OpReserveIn, scsi.OpReserveOut:
		return standby
	}
	return false
}

func (t *task) reportPortGroups(d *Disk) {
	if t.ch.port.group == 0 {
		t.finish(invalidOpcode)
		return
	}
	report := scsi.PortGroups{Groups: d.ports.groups()}
	t.report(report.Append(nil))
}

// setPortGroups runs SET TARGET PORT GROUPS. It changes nothing unless the whole list is valid.
func (t *task) setPortGroups(d *Disk) {
	if t.tpgs(d)&scsi.TPGSExplicit == 0 || t.cmd.CDB.ServiceAction() != scsi.ActionSetPortGroups {
		t.finish(invalidOpcode)
		return
	}
	var list scsi.AccessChanges
	err := list.Parse(t.buf.B)
	groups := d.ports.groups()
	invalid := func(c scsi.AccessChange) bool {
		known := slices.ContainsFunc(groups, func(g scsi.PortGroup) bool { return g.ID == c.Group })
		return !known || c.State > scsi.AccessUnavailable
	}
	if err != nil || !t.cmd.Out || slices.ContainsFunc(list.Changes, invalid) {
		t.finish(invalidParameter)
		return
	}
	for _, c := range list.Changes {
		for _, other := range groups {
			if d.ActivePassive && active(c.State) && other.ID != c.Group && active(d.Access(other.ID)) {
				d.setAccess(other.ID, scsi.AccessStandby, t.ch.nexus())
			}
		}
		d.setAccess(c.Group, c.State, t.ch.nexus())
	}
	t.respond(len(t.buf.B), nil)
	t.release()
}
