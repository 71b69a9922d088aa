// Package acl spells an initiator as the access lists of LIO and SCST name it, and adds those names to errors.
package acl

import (
	"errors"
	"net/netip"
	"strings"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// Name is one spelling of an initiator in the ACL of one kind of target.
type Name struct {
	Software, Form, Name string
	// Where says which of that software's ACLs take it.
	Where string
}

// Origin is what a target learns of a login from its connection. What is not known is zero.
type Origin struct {
	// GID is the source of a login by IB CM, and InfiniBand says that it is not on RoCE.
	GID        mad.GID
	InfiniBand bool
	// Dialled is the destination of a login by RDMA CM.
	// SCST names the session by it, though its manual says the source.
	Dialled netip.Addr
}

// Names spells an initiator for each kind of ACL that can match it. A zero id is left out.
func Names(id login.PortID, from Origin) (names []Name) {
	add := func(known bool, name Name) {
		if known {
			names = append(names, name)
		}
	}
	hasID, portID := id != login.PortID{}, "0x"+id.String()
	gid := netip.AddrFrom16(from.GID).StringExpanded()
	portGUID := gid[len("fe80:0000:0000:0000:"):]
	dialled := from.Dialled.Unmap().WithZone("").StringExpanded()
	add(hasID, Name{"LIO", "port ID", portID, "under a target named by its GID"})
	add(from.InfiniBand, Name{"LIO", "port GUID", portGUID, "under a target named by its port GUID"})
	add(from.GID != mad.GID{}, Name{"SCST", "GID", gid, "with a target for each port"})
	add(from.InfiniBand && hasID, Name{"SCST", "port ID", portID, "before 3.1, with a target for each adapter"})
	add(from.Dialled.IsValid(),
		Name{"SCST", "target address", dialled, "which admits every initiator that connects to it"})
	return names
}

// ExplainRefusal adds the initiator's names to the hint after a refusal by the SRP service.
func ExplainRefusal(err error, from Origin) error {
	rej, ok := errors.AsType[*login.RejectError](err)
	if !ok {
		return err
	}
	return errcode.Wrap(errcode.Refused, err, errcode.Hint(err)+HintLines(rej.Initiator, from))
}

// ExplainNoDisk adds the initiator's names to the hint when a login shows no disk.
// That is how SCST treats an initiator that is in no group.
func ExplainNoDisk(err error, id login.PortID, from Origin) error {
	if err == nil {
		return nil
	}
	kind, next := errcode.Classify(err)
	if kind != errcode.NotFound {
		return err
	}
	return errcode.Wrap(kind, err, next+HintLines(id, from))
}

// HintLines returns a line for each name, and starts each with a line break.
func HintLines(id login.PortID, from Origin) string {
	var lines strings.Builder
	for _, n := range Names(id, from) {
		lines.WriteString("\nACL name for " + n.Software + ", " + n.Where + ": " + n.Name)
	}
	return lines.String()
}
