package scsi

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// TPGS is the INQUIRY field that says who changes a unit's access states. With 0, the unit has none.
type TPGS uint8

// The bits of TPGS: the target changes the states by itself, or an initiator does.
const (
	TPGSImplicit TPGS = 1
	TPGSExplicit TPGS = 2
)

// AccessState is the asymmetric (ALUA) access state of a unit on a group of target ports.
type AccessState uint8

// The states.
const (
	AccessOptimized     AccessState = 0x0
	AccessNonOptimized  AccessState = 0x1
	AccessStandby       AccessState = 0x2
	AccessUnavailable   AccessState = 0x3
	AccessOffline       AccessState = 0xe
	AccessTransitioning AccessState = 0xf
)

// ActionReportPortGroups is a service action of OpMaintenanceIn.
const ActionReportPortGroups = 0x0a

// ReportPortGroups returns a REPORT TARGET PORT GROUPS that asks for n bytes, with the short header.
func ReportPortGroups(n uint32) CDB {
	c := CDB{byte(OpMaintenanceIn), ActionReportPortGroups}
	be.PutUint32(c[6:], n)
	return c
}

// PortGroup is a set of target ports on which a unit always has the same state.
type PortGroup struct {
	ID    uint16
	State AccessState
	// Preferred is the PREF bit: the target would rather serve the unit here, whatever the state is now.
	Preferred bool
	// Ports are relative target port identifiers.
	Ports []uint16
}

// PortGroups is the answer to REPORT TARGET PORT GROUPS.
type PortGroups struct {
	Groups []PortGroup
}

const (
	portGroupsHeaderLen = 4
	portGroupLen        = 8
	portLen             = 4
	flagPreferred       = 0x80
	// supportedStates has a bit for each AccessState above.
	supportedStates = 0xcf
)

// Append encodes g.
func (g *PortGroups) Append(b []byte) []byte {
	start := len(b)
	b, _ = wire.Extend(b, portGroupsHeaderLen)
	for _, group := range g.Groups {
		b = append(b, byte(group.State)|wire.Bit(group.Preferred, flagPreferred), supportedStates)
		b = be.AppendUint16(b, group.ID)
		b = append(b, 0, 0, 0, byte(len(group.Ports)))
		for _, port := range group.Ports {
			b = be.AppendUint32(b, uint32(port))
		}
	}
	be.PutUint32(b[start:], uint32(len(b)-start-portGroupsHeaderLen))
	return b
}

// PortGroupsLen returns the size of the whole answer that starts in b, or 0 without a header.
// Linux's target leaves out the groups that do not fit, so a short answer must be asked for again.
func PortGroupsLen(b []byte) int64 {
	if len(b) < portGroupsHeaderLen {
		return 0
	}
	return portGroupsHeaderLen + int64(be.Uint32(b))
}

// Parse decodes a whole answer.
func (g *PortGroups) Parse(b []byte) error {
	if err := wire.Need("port groups", b, portGroupsHeaderLen); err != nil {
		return err
	}
	n, body := be.Uint32(b), b[portGroupsHeaderLen:]
	if int64(n) > int64(len(body)) {
		return fmt.Errorf("port groups: %d of %d bytes: %w", len(body), n, wire.ErrTruncated)
	}
	g.Groups = nil
	for body = body[:n]; len(body) > 0; {
		if err := wire.Need("port group", body, portGroupLen); err != nil {
			return err
		}
		end := portGroupLen + portLen*int(body[7])
		if err := wire.Need("port group", body, end); err != nil {
			return err
		}
		group := PortGroup{ID: be.Uint16(body[2:]), State: AccessState(body[0] & 0xf), Preferred: body[0]&flagPreferred != 0}
		for at := portGroupLen; at < end; at += portLen {
			group.Ports = append(group.Ports, be.Uint16(body[at+2:]))
		}
		g.Groups = append(g.Groups, group)
		body = body[end:]
	}
	return nil
}

// ActionSetPortGroups is a service action of OpMaintenanceOut.
const ActionSetPortGroups = 0x0a

// SetPortGroups returns a SET TARGET PORT GROUPS whose data is an [AccessChanges] of n bytes.
func SetPortGroups(n uint32) CDB {
	c := CDB{byte(OpMaintenanceOut), ActionSetPortGroups}
	be.PutUint32(c[6:], n)
	return c
}

// AccessChange asks for a state on one group.
type AccessChange struct {
	Group uint16
	State AccessState
}

// AccessChanges is the parameter list of SET TARGET PORT GROUPS.
type AccessChanges struct {
	Changes []AccessChange
}

const accessChangeLen = 4

// Append encodes c.
func (c *AccessChanges) Append(b []byte) []byte {
	b, _ = wire.Extend(b, portGroupsHeaderLen)
	for _, change := range c.Changes {
		b = append(b, byte(change.State), 0)
		b = be.AppendUint16(b, change.Group)
	}
	return b
}

// Parse decodes the whole changes in a parameter list.
func (c *AccessChanges) Parse(b []byte) error {
	if err := wire.Need("access changes", b, portGroupsHeaderLen); err != nil {
		return err
	}
	c.Changes = nil
	for b = b[portGroupsHeaderLen:]; len(b) >= accessChangeLen; b = b[accessChangeLen:] {
		c.Changes = append(c.Changes, AccessChange{Group: be.Uint16(b[2:]), State: AccessState(b[0] & 0xf)})
	}
	return nil
}

// The association and the types of the designators that describe a target port.
const (
	ofTargetPort           = 0x10
	designatorRelativePort = 4
	designatorPortGroup    = 5
)

// AppendPortDesignators adds to the body of an identification page the port that it is read through, and its group
// unless that is 0.
func AppendPortDesignators(b []byte, port, group uint16) []byte {
	const binarySet = 1
	b = append(b, binarySet, ofTargetPort|designatorRelativePort, 0, 4)
	b = be.AppendUint32(b, uint32(port))
	if group == 0 {
		return b
	}
	b = append(b, binarySet, ofTargetPort|designatorPortGroup, 0, 4)
	return be.AppendUint32(b, uint32(group))
}

// TargetPort is the port that an identification page was read through.
type TargetPort struct {
	// Relative is its relative identifier, or 0 if the page has none.
	Relative uint16
	// Grouped says that the page names its Group.
	Grouped bool
	Group   uint16
}

// ParseTargetPort reads the whole designators in the body of an identification page.
func ParseTargetPort(b []byte) (port TargetPort) {
	for len(b) >= 4 && len(b) >= 4+int(b[3]) {
		kind, id := b[1]&0x3f, b[4:4+int(b[3])]
		b = b[4+len(id):]
		switch {
		case len(id) != 4:
		case kind == ofTargetPort|designatorRelativePort:
			port.Relative = be.Uint16(id[2:])
		case kind == ofTargetPort|designatorPortGroup:
			port.Grouped, port.Group = true, be.Uint16(id[2:])
		}
	}
	return port
}
