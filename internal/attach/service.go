package attach

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// Service is the paths between one initiator and one service entry, in the order in which they were named.
// Only one is used at a time. The resident service stores it, so docs/service.md fixes its JSON.
type Service struct {
	// Name tells it from every other service, in every run.
	Name string `json:"name"`
	// First says that it is the first entry of the first target, whatever else has answered.
	First bool   `json:"first"`
	Paths []Path `json:"paths"`
	// Active is the path that was last logged in on.
	Active int `json:"active"`
	// LUNs is all if it is empty.
	LUNs []uint64 `json:"luns"`

	failures []error // of each path's last attempt
}

// Path is one way to a service entry, with all that a login needs.
type Path struct {
	// Address is as a user would name it.
	Address   string               `json:"address"`
	Local     netip.Addr           `json:"local"`
	Peer      netip.Addr           `json:"peer"`
	PKey      mad.PKey             `json:"pkey"`
	ServiceID connection.ServiceID `json:"service_id,string"`
	IOCGUID   mad.GUID             `json:"ioc_guid,string"`
	IDExt     ioc.Extension        `json:"id_ext,string"`
	Class     ioc.Class            `json:"io_class"`
	GUID      mad.GUID             `json:"initiator_guid,string"`
	Ext       ioc.Extension        `json:"initiator_ext,string"`
	// These are the least of what the tunables, the TARGET and the controller allow.
	MessageSize int `json:"message_size"`
	QueueDepth  int `json:"queue_depth"`
	MaxTransfer int `json:"max_transfer"`
	// AskedDepth is the queue depth that the user has stated, if any.
	AskedDepth int `json:"asked_depth,omitempty"`
}

func (p Path) entry() login.Target {
	return login.Target{
		Addr: mad.Addr{GID: p.Peer.As16(), PKey: p.PKey}, Service: p.ServiceID,
		IOCGUID: p.IOCGUID, IDExt: p.IDExt, Class: p.Class, QueueDepth: p.QueueDepth,
	}
}

func (p Path) identity() login.Identity { return login.Identity{GUID: p.GUID, Ext: p.Ext} }

// names names the target port, and the pair of ports. The first will do unless a TARGET chooses its initiator.
func (p Path) names() (short, full string) {
	initiator, _, _ := p.identity().PortIDs(p.entry()) // the login reports a bad class
	short = fmt.Sprintf("%v-%v", p.IOCGUID, p.IDExt)
	return short, short + "-" + initiator.String()
}

// Key is equal for services that would evict each other.
func (s *Service) Key() string {
	_, full := s.Paths[0].names()
	return full
}

func (s *Service) String() string {
	return fmt.Sprintf("%s (id_ext %v)", strings.Join(s.addresses(), " or "), s.Paths[0].IDExt)
}

func (s *Service) addresses() (addresses []string) {
	for _, p := range s.Paths {
		addresses = append(addresses, p.Address)
	}
	return addresses
}

// add takes a further path and its LUNs.
func (s *Service) add(p Path, luns []uint64) {
	s.LUNs = resolve.MergeLUNs(s.LUNs, luns)
	if !slices.ContainsFunc(s.Paths, func(q Path) bool { return q.Address == p.Address && (q.Local == p.Local || p.Peer.IsLoopback()) }) {
		s.Paths = append(s.Paths, p)
	}
}

// Merge adds the paths and LUNs of another login to the same service.
func (s *Service) Merge(other *Service) {
	for _, p := range other.Paths {
		s.add(p, other.LUNs)
	}
}

// ExportNames returns a LUN's names. Only those of the first service that was named
// go by their bare numbers, so that no name leads to another disk because some target is down.
func (s *Service) ExportNames(lun uint64) []string {
	names := []string{fmt.Sprintf("%s-%d", s.Name, lun)}
	if s.First {
		names = slices.Insert(names, 0, fmt.Sprint(lun))
	}
	return names
}
