package login

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// PortID is the 16-byte name of an initiator or target port. It prints as 32 hex digits.
type PortID = srp.PortID

// ErrClass says that an io_class is neither of SRP's two, so the order of a port ID is unknown.
var ErrClass = errors.New("SRP defines only io_class 0100 and ff00")

// Target is one service entry, and one way to reach it.
type Target struct {
	Addr mad.Addr
	// Service is the entry's ID for IB CM, or a [connection.PortService] for RDMA CM.
	Service connection.ServiceID
	IOCGUID mad.GUID
	IDExt   ioc.Extension
	Class   ioc.Class
	// MessageSize and QueueDepth come from the controller's profile. Zero is unknown.
	MessageSize, QueueDepth int
	// PortGUID is the GUID of the target's InfiniBand port. It is zero on RoCE.
	PortGUID mad.GUID
}

// NewTarget returns a discovered service entry, to be reached over IB CM.
func NewTarget(addr mad.Addr, c ioc.Controller, s ioc.Service) Target {
	t := Target{
		Addr: addr, Service: s.ID, IOCGUID: c.GUID, IDExt: s.IDExt, Class: c.Class,
		MessageSize: c.MessageSize, QueueDepth: c.QueueDepth,
	}
	if addr.LID != 0 {
		t.PortGUID = addr.GID.GUID()
	}
	return t
}

// ExtSource says where the extension of an initiator port ID comes from.
type ExtSource uint8

// The sources.
const (
	// ExtFixed is [Identity.Ext], which is zero for Linux and iPXE.
	ExtFixed ExtSource = iota
	// ExtTargetGUID is the target's port GUID, as with srp_daemon -n.
	// A RoCE address holds none, so there the IOC GUID stands in.
	ExtTargetGUID
	// ExtReversed is that GUID with its bytes reversed, as with srp_daemon -n before rdma-core 13.
	ExtReversed
	// ExtIDExt is the target's id_ext, as on Windows.
	ExtIDExt
)

// Identity is who logs in. Targets key their ACLs and reservations on it.
type Identity struct {
	GUID      mad.GUID
	ExtSource ExtSource
	Ext       ioc.Extension
	// NodeGUID, if set, replaces GUID for Topspin and Cisco controllers.
	NodeGUID mad.GUID
}

// Extension returns the extension that id asks for in a login to t, which is ib_srp's initiator_ext.
func (id Identity) Extension(t Target) ioc.Extension {
	port := uint64(cmp.Or(t.PortGUID, t.IOCGUID))
	switch id.ExtSource {
	case ExtTargetGUID:
		return ioc.Extension(port)
	case ExtReversed:
		return ioc.Extension(bits.ReverseBytes64(port))
	case ExtIDExt:
		return t.IDExt
	default:
		return id.Ext
	}
}

// PortIDs returns the two IDs of a login to t, each ordered by t's class.
func (id Identity) PortIDs(t Target) (initiator, target PortID, err error) {
	target, ok := srp.NewPortID(t.Class, t.IDExt, t.IOCGUID)
	if !ok {
		return initiator, target, fmt.Errorf("the controller has io_class %04x: %w", uint16(t.Class), ErrClass)
	}
	class, ext, guid := t.Class, id.Extension(t), id.GUID
	if ib.IsTopspinOrCisco(t.IOCGUID) { // they accept nothing else
		class = ioc.ClassSRP
		ext = 0
		guid = cmp.Or(id.NodeGUID, guid)
	}
	initiator, _ = srp.NewPortID(class, ext, guid)
	return initiator, target, nil
}
