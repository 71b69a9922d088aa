package attach

import (
	"errors"
	"net/netip"
	"strings"

	"github.com/srpinit/srpinit/internal/ibsrp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// ACLName is one spelling of an initiator in the ACL of one kind of target.
type ACLName struct {
	Software, Form, Name string
	// Where says which of that software's ACLs take it.
	Where string
}

// aclNames spells an initiator port ID, and the GID that an IB CM login on InfiniBand comes from. A zero one is left out.
func aclNames(id login.PortID, gid mad.GID) (names []ACLName) {
	add := func(known bool, name ACLName) {
		if known {
			names = append(names, name)
		}
	}
	hasID, hasGID, groups := id != login.PortID{}, gid != mad.GID{}, netip.AddrFrom16(gid).StringExpanded()
	add(hasID, ACLName{"LIO", "port ID", "0x" + id.String(), "under a target named by its GID"})
	add(hasGID, ACLName{"LIO", "port GUID", groups[len("fe80:0000:0000:0000:"):], "under a target named by its port GUID"})
	add(hasGID, ACLName{"SCST", "GID", groups, "with a target for each port"})
	add(hasID, ACLName{"SCST", "port ID", "0x" + id.String(), "with a target for each adapter"})
	return names
}

// sourceGID returns the GID by which a target may know a login. Over RDMA CM there is none.
func (h *Host) sourceGID(r ibsrp.Request) mad.GID {
	for _, a := range h.adapters() {
		if a.port() == r.Port && !a.RoCE && !r.Dest.IsValid() {
			return a.GID
		}
	}
	return mad.GID{}
}

// withACLNames adds the initiator's names to the next step after a refusal by the SRP service.
func withACLNames(err error, gid mad.GID) error {
	rej, ok := errors.AsType[*login.RejectError](err)
	if !ok {
		return err
	}
	lines := []string{afterLoginReject(rej)}
	for _, n := range aclNames(rej.Initiator, gid) {
		lines = append(lines, "ACL name for "+n.Software+", "+n.Where+": "+n.Name)
	}
	return Fail(Refused, err, strings.Join(lines, "\n"))
}
