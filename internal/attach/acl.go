package attach

import (
	"errors"
	"net/netip"
	"strings"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// ACLName is one spelling of an initiator in the ACL of one kind of target.
type ACLName struct {
	Software, Form, Name string
	// Where says which of that software's ACLs take it.
	Where string
}

// origin is what a target learns of a login from its connection. What is not known is zero.
type origin struct {
	// gid is the source of a login by IB CM, and infiniBand says that it is not on RoCE.
	gid        mad.GID
	infiniBand bool
	// dialled is the destination of a login by RDMA CM.
	// SCST names the session by it, though its manual says the source.
	dialled netip.Addr
}

// origin returns that of a login by the kernel.
func (h *Host) origin(r ibsrp.Request) origin {
	if r.Dest.IsValid() {
		return origin{dialled: r.Dest.Addr()}
	}
	for _, a := range h.ports.Adapters() {
		if a.ID() == localport.ID(r.Port) && !a.RoCE {
			return origin{gid: a.GID, infiniBand: true}
		}
	}
	return origin{}
}

// origin returns that of a login of our own.
func (p Path) origin() origin {
	if ib.IsPortService(p.ServiceID) {
		return origin{dialled: p.Peer}
	}
	return origin{gid: p.Local.As16()}
}

// aclNames spells an initiator for each kind of ACL that can match it. A zero id is left out.
func aclNames(id login.PortID, from origin) (names []ACLName) {
	add := func(known bool, name ACLName) {
		if known {
			names = append(names, name)
		}
	}
	hasID, portID := id != login.PortID{}, "0x"+id.String()
	gid := netip.AddrFrom16(from.gid).StringExpanded()
	portGUID := gid[len("fe80:0000:0000:0000:"):]
	dialled := from.dialled.Unmap().WithZone("").StringExpanded()
	add(hasID, ACLName{"LIO", "port ID", portID, "under a target named by its GID"})
	add(from.infiniBand, ACLName{"LIO", "port GUID", portGUID, "under a target named by its port GUID"})
	add(from.gid != mad.GID{}, ACLName{"SCST", "GID", gid, "with a target for each port"})
	add(from.infiniBand && hasID, ACLName{"SCST", "port ID", portID, "before 3.1, with a target for each adapter"})
	add(from.dialled.IsValid(),
		ACLName{"SCST", "target address", dialled, "which admits every initiator that dials it"})
	return names
}

// withACLNames adds the initiator's names to the next step after a refusal by the SRP service.
func withACLNames(err error, from origin) error {
	rej, ok := errors.AsType[*login.RejectError](err)
	if !ok {
		return err
	}
	return errcode.Wrap(errcode.Refused, err, errcode.Hint(rej)+aclLines(rej.Initiator, from))
}

// withMappedNames does so when a login shows no disk, which is how SCST treats an initiator that is in no group.
func withMappedNames(err error, id login.PortID, from origin) error {
	if err == nil {
		return nil
	}
	kind, next := errcode.Classify(err)
	if kind != errcode.NotFound {
		return err
	}
	return errcode.Wrap(kind, err, next+aclLines(id, from))
}

// aclLines has a line for each name, and starts each with a line break.
func aclLines(id login.PortID, from origin) string {
	var lines strings.Builder
	for _, n := range aclNames(id, from) {
		lines.WriteString("\nACL name for " + n.Software + ", " + n.Where + ": " + n.Name)
	}
	return lines.String()
}
