package backend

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

// Nexus is the userspace paths between one initiator and one service entry, in the order in which they were named.
// Only one is used at a time.
type Nexus struct {
	// Name tells it from every other nexus, in every run.
	Name string
	// First says that it is the first entry of the first target, whatever else has answered.
	First bool
	Paths []Path
	// Active is the path that was last logged in on.
	Active int
	// LUNs is all if it is empty.
	LUNs []uint64
}

// Path is one way to a service entry, with all that a login needs.
type Path struct {
	// Address is as a user would name it.
	Address   string
	Local     netip.Addr
	Peer      netip.Addr
	PKey      mad.PKey
	ServiceID connection.ServiceID
	IOCGUID   mad.GUID
	IDExt     ioc.Extension
	Class     ioc.Class
	GUID      mad.GUID
	Ext       ioc.Extension
	// These are the least of what the tunables, the TARGET and the controller allow.
	MessageSize int
	QueueDepth  int
	MaxTransfer int
	// AskedDepth is the queue depth that the user has stated, if any.
	AskedDepth int
}

// Entry returns the service entry to log in to.
func (p Path) Entry() login.Target {
	return login.Target{
		Addr: mad.Addr{GID: p.Peer.As16(), PKey: p.PKey}, Service: p.ServiceID,
		IOCGUID: p.IOCGUID, IDExt: p.IDExt, Class: p.Class, QueueDepth: p.QueueDepth,
	}
}

// HasPort reports whether port names p's local port or its target port, as status prints them or by a bare address.
func (p Path) HasPort(port string) bool {
	return port == p.Address || port == p.Peer.String() || port == p.Local.String()
}

// Identity returns the initiator to log in as.
func (p Path) Identity() login.Identity { return login.Identity{GUID: p.GUID, Ext: p.Ext} }

// PortIDs returns the two port IDs of a login. It fails only if Class is not known.
func (p Path) PortIDs() (initiator, target login.PortID, err error) {
	return p.Identity().PortIDs(p.Entry())
}

// Names returns a name for the target port, and one for the pair of ports.
// The first is unique unless a TARGET chooses its initiator.
func (p Path) Names() (short, full string) {
	initiator, _, _ := p.PortIDs() // the login reports a bad class
	short = fmt.Sprintf("%v-%v", p.IOCGUID, p.IDExt)
	return short, short + "-" + initiator.String()
}

// Key is equal for nexuses that would evict each other.
func (n *Nexus) Key() string {
	_, full := n.Paths[0].Names()
	return full
}

func (n *Nexus) String() string {
	return fmt.Sprintf("%s (id_ext %v)", strings.Join(n.addresses(), " or "), n.Paths[0].IDExt)
}

func (n *Nexus) addresses() (addresses []string) {
	for _, p := range n.Paths {
		addresses = append(addresses, p.Address)
	}
	return addresses
}

// Add adds a path, unless n has it, and the LUNs that are wanted on it.
func (n *Nexus) Add(p Path, luns []uint64) {
	n.LUNs = resolve.MergeLUNs(n.LUNs, luns)
	same := func(q Path) bool { return q.Address == p.Address && (q.Local == p.Local || p.Peer.IsLoopback()) }
	if !slices.ContainsFunc(n.Paths, same) {
		n.Paths = append(n.Paths, p)
	}
}

// Merge adds the paths and LUNs of another login to the same service.
func (n *Nexus) Merge(other *Nexus) {
	for _, p := range other.Paths {
		n.Add(p, other.LUNs)
	}
}

// ExportNames returns a LUN's names. Only those of the first nexus that was named
// go by their bare numbers, so that no name leads to another disk because some target is down.
func (n *Nexus) ExportNames(lun uint64) []string {
	names := []string{fmt.Sprintf("%s-%d", n.Name, lun)}
	if n.First {
		names = slices.Insert(names, 0, fmt.Sprint(lun))
	}
	return names
}

// Attachment describes a session on n, as far as that can be done without it.
func (n *Nexus) Attachment() Attachment {
	p := n.Paths[n.Active]
	initiator, target, _ := p.PortIDs() // they have logged in
	return Attachment{
		Port: p.Local.String(), Address: p.Address, Paths: n.Paths, IOCGUID: p.IOCGUID, IDExt: p.IDExt,
		Initiator: initiator.String(), Target: target.String(), Ours: true,
	}
}
