package fakefabric

import (
	"encoding/binary"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/mad"
)

// Node is a port that the SA knows.
type Node struct {
	LID  mad.LID
	GUID mad.GUID
	// IOC, if set, makes the port a target with that controller, whose one service has the id_ext IOC+1 and the ID IOC+2.
	IOC mad.GUID
	// PKeys is the partitions besides the default one.
	PKeys []mad.PKey
}

// GID returns the port's GID.
func (n Node) GID() (gid mad.GID) {
	binary.BigEndian.PutUint16(gid[:], 0xfe80)
	binary.BigEndian.PutUint64(gid[8:], uint64(n.GUID))
	return gid
}

// Serve answers device management for n.
func (s *Subnet) Serve(t check.Cleaner, n Node) *mad.Engine {
	e := s.Engine(t, n.LID, mad.Config{})
	e.Handle(ib.ClassDM, ib.MethodGet, func(from mad.Addr, m mad.Message) {
		data := make([]byte, ib.ClassHeaderLen(ib.ClassDM))
		switch m.Attribute {
		case ib.AttrIOUnitInfo:
			data = (&ib.IOUnitInfo{Slots: 1, Present: []ib.Slot{1}}).Append(data)
		case ib.AttrIOControllerProfile:
			profile := ib.IOControllerProfile{GUID: n.IOC, IOClass: srp.ClassRev16, ServiceEntries: 1, SendSize: 4148}
			data = profile.Append(data)
		case ib.AttrServiceEntries:
			data = (&ib.ServiceEntry{Name: srp.ServiceName(srp.Extension(n.IOC + 1)), ID: ib.ServiceID(n.IOC + 2)}).Append(data)
		}
		_ = e.Send(from, m.Response(0, data))
	})
	return e
}
