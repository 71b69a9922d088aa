package backend

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// Nexus is the paths of a userspace session, in the order in which they were named. As planned, all have the same port
// IDs. Those of other services are added once they have shown the same disks. The first path names the session.
type Nexus struct {
	// Name tells it from every other nexus, in every run.
	Name string
	// First says that it is the first entry of the first target, whatever else has answered.
	First bool
	Paths []Path
	// Active is the path that stands for the session: the first that works, or the last that did.
	Active int
	// LUNs is all if it is empty.
	LUNs []uint64
	// Aliases has the disks that another service numbers differently.
	Aliases []Alias
	// JoinedNames has, by key, the Name that each joined service would have by itself.
	JoinedNames map[string]string
	// Awaited is the TARGETs of its logins that have not answered yet.
	Awaited []Awaited
	// Followed is the TARGETs of its logins on InfiniBand. Each gains paths when a port comes up at either end.
	Followed []Awaited
}

// Alias says that the paths with a [Path.Key] have one of the session's LUNs under another number.
type Alias struct {
	Key     string
	LUN, As uint64
}

// Awaited is a TARGET that was silent, with the options of its login. It may prove to be a path of the session.
type Awaited struct {
	// Address is as a user would name it.
	Address string
	Target  config.Target
	IDExt   *ioc.Extension
	Class   ioc.Class
	PKey    mad.PKey
	Rules   config.Rules
	// Join is [AttachOptions.Join].
	Join bool
	// Ports, if set, is the local InfiniBand ports that --via has allowed.
	Ports []string
}

// Path is one way to a service entry, with all that a login needs.
type Path struct {
	// Address is as a user would name it.
	Address string
	// Local and Peer are IP addresses, or the GIDs of a path by IB CM.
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
	// Adapter names the local port of a path through verbs, and Transport is that port's localport.Transport.
	// Both are empty on srpinit's own RoCE.
	Adapter   string
	Transport string
}

// LocalPort returns the local port as status prints it.
func (p Path) LocalPort() string { return cmp.Or(p.Adapter, p.Local.String()) }

// OnFabric reports whether p goes over InfiniBand by IB CM, so that its addresses are GIDs.
func (p Path) OnFabric() bool {
	return p.Adapter != "" && p.Address == mad.GID(p.Peer.As16()).String()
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
	return port == p.Address || port == p.Peer.String() || port == p.LocalPort()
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

// Key is equal for paths that could evict each other.
func (p Path) Key() string {
	_, full := p.Names()
	return full
}

// Key is that of the first path.
func (n *Nexus) Key() string { return n.Paths[0].Key() }

// HasKey reports whether one of the paths has a key.
func (n *Nexus) HasKey(key string) bool {
	return slices.ContainsFunc(n.Paths, func(p Path) bool { return p.Key() == key })
}

// HasPaths reports whether n has every path of other.
func (n *Nexus) HasPaths(other *Nexus) bool {
	merged := n.Clone()
	merged.Merge(other)
	return len(merged.Paths) == len(n.Paths)
}

// Clone returns a copy that can be added to.
func (n *Nexus) Clone() *Nexus {
	c := *n
	c.Paths, c.Aliases, c.Awaited = slices.Clone(n.Paths), slices.Clone(n.Aliases), slices.Clone(n.Awaited)
	c.JoinedNames, c.Followed = maps.Clone(n.JoinedNames), slices.Clone(n.Followed)
	return &c
}

// NumberOn returns the number that one of the session's LUNs has on the paths with a key.
// It fails if those use the LUN's number for another of the session's disks.
func (n *Nexus) NumberOn(key string, lun uint64) (number uint64, ok bool) {
	return renumber(n.Aliases, key, lun, func(a Alias) (from, to uint64) { return a.LUN, a.As })
}

// NumberFrom is the inverse of [Nexus.NumberOn].
func (n *Nexus) NumberFrom(key string, number uint64) (lun uint64, ok bool) {
	return renumber(n.Aliases, key, number, func(a Alias) (from, to uint64) { return a.As, a.LUN })
}

func renumber(aliases []Alias, key string, number uint64, direction func(Alias) (from, to uint64)) (uint64, bool) {
	free := true
	for _, a := range aliases {
		from, to := direction(a)
		if a.Key == key && from == number {
			return to, true
		}
		free = free && (a.Key != key || to != number)
	}
	return number, free
}

func (n *Nexus) String() string {
	var addresses, adapters []string
	for _, p := range n.Paths {
		if p.Adapter == "" || !slices.Contains(addresses, p.Address) {
			addresses = append(addresses, p.Address)
		}
		if p.Adapter != "" && !slices.Contains(adapters, p.Adapter) {
			adapters = append(adapters, p.Adapter)
		}
	}
	text := fmt.Sprintf("%s (id_ext %v)", strings.Join(addresses, " or "), n.Paths[0].IDExt)
	if len(adapters) > 0 {
		text += " from " + strings.Join(adapters, " or ")
	}
	return text
}

// Add adds a path, unless n has it, and the LUNs that are wanted on it.
func (n *Nexus) Add(p Path, luns []uint64) {
	n.LUNs = resolve.MergeLUNs(n.LUNs, luns)
	same := func(q Path) bool {
		return q.Address == p.Address && (q.Local == p.Local || p.Peer.IsLoopback()) && q.Key() == p.Key()
	}
	if !slices.ContainsFunc(n.Paths, same) {
		n.Paths = append(n.Paths, p)
	}
}

// Merge adds what another login to the same disks has. Its LUNs must be numbered as n's are.
func (n *Nexus) Merge(other *Nexus) {
	had := len(n.Paths)
	for _, p := range other.Paths {
		n.Add(p, other.LUNs)
	}
	for _, p := range n.Paths[had:] {
		n.StopAwaiting(p.Address)
	}
	for _, alias := range other.Aliases {
		if !slices.Contains(n.Aliases, alias) {
			n.Aliases = append(n.Aliases, alias)
		}
	}
	for key, name := range other.JoinedNames {
		if n.JoinedNames == nil {
			n.JoinedNames = make(map[string]string)
		}
		n.JoinedNames[key] = cmp.Or(n.JoinedNames[key], name)
	}
	for _, a := range other.Awaited {
		n.StopAwaiting(a.Address)
		n.Awaited = append(n.Awaited, a)
	}
	for _, a := range other.Followed {
		same := func(b Awaited) bool { return a.Address == b.Address && slices.Equal(a.Ports, b.Ports) }
		n.Followed = append(slices.DeleteFunc(n.Followed, same), a)
	}
}

// UsesVerbs reports whether only a program with verbs can run n.
func (n *Nexus) UsesVerbs() bool {
	return len(n.Followed) > 0 || slices.ContainsFunc(n.Paths, func(p Path) bool { return p.Adapter != "" })
}

// StopAwaiting forgets the awaited TARGET that has an address.
func (n *Nexus) StopAwaiting(address string) {
	n.Awaited = slices.DeleteFunc(n.Awaited, func(a Awaited) bool { return a.Address == address })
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

// JoinedExportNames returns the long names that a LUN would have if the joined services were sessions of their own.
func (n *Nexus) JoinedExportNames(lun uint64) (names []string) {
	for key, name := range n.JoinedNames {
		if number, ok := n.NumberOn(key, lun); ok {
			names = append(names, fmt.Sprintf("%s-%d", name, number))
		}
	}
	return names
}

// Attachment describes a session on n, as far as that can be done without it.
func (n *Nexus) Attachment() Attachment {
	first, active := n.Paths[0], n.Paths[n.Active]
	initiator, target, _ := first.PortIDs() // they have logged in
	a := Attachment{
		Port: active.LocalPort(), Address: active.Address, Paths: n.Paths, IOCGUID: first.IOCGUID, IDExt: first.IDExt,
		Initiator: initiator.String(), Target: target.String(), Ours: true,
	}
	for _, awaited := range n.Awaited {
		a.Awaited = append(a.Awaited, awaited.Address)
	}
	return a
}
