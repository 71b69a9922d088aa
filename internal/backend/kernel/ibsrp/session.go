package ibsrp

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Session is one of ib_srp's SCSI hosts, as it was when it was read.
type Session struct {
	// Name is the SCSI host's, such as host3. The kernel reuses it.
	Name    string
	Port    Port
	SGID    mad.GID
	IOCGUID mad.GUID
	IDExt   ioc.Extension
	// DGID, PKey and ServiceID are zero over RDMA CM.
	DGID      mad.GID
	PKey      mad.PKey
	ServiceID connection.ServiceID
	// Initiator and Target are the port IDs. They are empty if unknown, as sysfs does not show them.
	Initiator, Target string
	// State is running, blocked, fail-fast or unreachable. Reason explains the last.
	State, Reason        string
	QueueDepth, Channels int
	// Retries is the failed reconnects of the present outage.
	Retries uint64

	dests  []netip.AddrPort // where an RDMA-CM session may lead; port 0 is unknown
	inode  uint64           // tells it from other hosts of the same name
	remote string           // its directory in srp_remote_ports
	record *record
	// adopted is set for another program's session that a config file uses.
	adopted *adoption
	// pending says that [Driver.FinishLogin] is yet to run for it, and lost that the kernel knows that its path is down.
	pending, lost bool
}

// States of a session. The kernel names the others.
const (
	// Running carries I/O.
	Running = "running"
	// FailFast has lost its path, and fails its I/O at once.
	FailFast = "fail-fast"
	// Unreachable has lost its path, which the kernel does not notice until it sends a command.
	Unreachable = "unreachable"
)

// Ours reports whether srpinit made the session.
func (s Session) Ours() bool { return s.record != nil }

// ReadOnly reports whether the session's disks are to be protected.
func (s Session) ReadOnly() bool {
	return s.Ours() && s.record.ReadOnly || s.adopted != nil && s.adopted.ReadOnly
}

// Tended reports whether the session's LUNs are srpinit's to look after: it is ours, or a config file uses it.
func (s Session) Tended() bool { return s.Ours() && !s.pending || s.adopted != nil }

// LUNs returns those that the session is to have, or none if it is to have all.
func (s Session) LUNs() []uint64 {
	switch {
	case s.Ours():
		return s.record.LUNs
	case s.adopted != nil:
		return s.adopted.LUNs
	}
	return nil
}

// Is reports whether other is the same session, and not a later one of that name.
func (s Session) Is(other Session) bool { return s.Name == other.Name && s.inode == other.inode }

// SameService reports whether other leads to the same service of the same controller, and so has the same LUNs.
func (s Session) SameService(other Session) bool {
	return s.IOCGUID == other.IOCGUID && s.IDExt == other.IDExt
}

// HasExt reports whether the session's initiator_ext is ext, or may be.
func (s Session) HasExt(ext ioc.Extension) bool { return !s.Ours() || s.record.Ext == ext }

// Lost reports whether the kernel is reconnecting the session.
func (s Session) Lost() bool { return s.lost }

// Source returns the local address that a login of ours has stated, if it has.
func (s Session) Source() netip.Addr {
	if !s.Ours() {
		return netip.Addr{}
	}
	return s.record.Source
}

// Ext returns the initiator_ext of a session of ours.
func (s Session) Ext() ioc.Extension { return s.record.Ext }

// AtLogin returns what a login of ours knew of the target: its LID, and whether it answered device management.
func (s Session) AtLogin() (lid mad.LID, discovered bool) {
	if !s.Ours() {
		return 0, false
	}
	return s.record.LID, s.record.Discovered
}

// Pinged reports whether the target answered a ping at a login of ours.
func (s Session) Pinged() bool { return s.Ours() && s.record.Pinged }

// Address returns the destination as a user would name it. It is empty if it is not certain.
func (s Session) Address() string {
	switch {
	case s.DGID != mad.GID{}:
		return s.DGID.String()
	case len(s.dests) != 1:
		return ""
	case s.dests[0].Port() == 0:
		return s.dests[0].Addr().String()
	}
	return s.dests[0].String()
}

// Destination describes where the session leads.
func (s Session) Destination() string {
	if s.DGID != (mad.GID{}) {
		return fmt.Sprintf("dgid=%v,pkey=%04x,service_id=%v", s.DGID, uint16(s.PKey), s.ServiceID)
	}
	return cmp.Or(s.Address(), "another address")
}

// MayLeadTo reports whether dest is the session's RDMA-CM destination, or one of those that can be. Port 0 is any.
func (s Session) MayLeadTo(dest netip.AddrPort) bool {
	return slices.ContainsFunc(s.dests, func(d netip.AddrPort) bool {
		return d.Addr().WithZone("") == dest.Addr().WithZone("") &&
			(d.Port() == 0 || dest.Port() == 0 || d.Port() == dest.Port())
	})
}

// Sessions returns the sessions of ib_srp, whoever made them.
func (d Driver) Sessions() ([]Session, error) { return d.sessions(func(Session) bool { return true }) }

// SessionsInSysfs is [Driver.Sessions] with only what sysfs shows, which any user may read. That has no port IDs.
func (d Driver) SessionsInSysfs() (sessions []Session) {
	for _, name := range d.class("scsi_host").List("", "host*") {
		if s, ok := d.readSession(name); ok {
			sessions = append(sessions, s)
		}
	}
	return sessions
}

func (d Driver) sessions(wanted func(Session) bool) (sessions []Session, err error) {
	hosts := d.class("scsi_host")
	log := sync.OnceValue(func() []string { return d.Log(true)() })
	for _, name := range hosts.List("", "host*") {
		s, ok := d.readSession(name)
		if !ok || !wanted(s) {
			continue
		}
		pending := d.pendingRecord(s) // first, as it may become the record at any moment
		s.record, err = d.load(s)
		if err != nil {
			return nil, err
		}
		if !s.Ours() && pending != nil {
			s.record, s.pending = pending, true
		}
		switch {
		case s.Ours():
			s.Initiator, s.Target = s.record.Initiator, s.record.Target
			if s.record.Dest.IsValid() {
				s.dests = []netip.AddrPort{s.record.Dest}
			}
		case s.DGID == mad.GID{}:
			s.dests = narrow(d.Peers(s.Port), d.cachedAddress(s, log))
		}
		if !s.Ours() {
			s.adopted = readNote[adoption](d.adoptionPath(s))
		}
		sessions = append(sessions, s)
	}
	return sessions, hosts.Err
}

// addresses has the result of loggedAddress for each host's directory, as reading the whole log is slow.
var addresses struct {
	sync.Mutex
	byHost map[string]knownAddress
}

type knownAddress struct {
	inode uint64
	addr  netip.Addr
}

func (d Driver) cachedAddress(s Session, log func() []string) netip.Addr {
	addresses.Lock()
	defer addresses.Unlock()
	host := d.class("scsi_host", s.Name).Path
	if known := addresses.byHost[host]; known.inode == s.inode && known.addr.IsValid() {
		return known.addr
	}
	if addresses.byHost == nil {
		addresses.byHost = make(map[string]knownAddress)
	}
	addr := loggedAddress(s, log())
	addresses.byHost[host] = knownAddress{s.inode, addr}
	return addr
}

// narrow finds the destination of another's RDMA-CM session, which sysfs does not show. The port's
// connections do not say whose they are. The log does, but has no RDMA-CM port and may be overwritten.
func narrow(peers []netip.AddrPort, logged netip.Addr) []netip.AddrPort {
	if !logged.IsValid() {
		return peers
	}
	peers = slices.DeleteFunc(peers, func(p netip.AddrPort) bool { return p.Addr() != logged })
	if len(peers) > 0 {
		return peers
	}
	return []netip.AddrPort{netip.AddrPortFrom(logged, 0)}
}

// readSession reads a SCSI host. It fails for the hosts of other drivers, and for one that is being removed.
func (d Driver) readSession(name string) (Session, bool) {
	host := d.class("scsi_host", name)
	if host.Text("proc_name") != "ib_srp" {
		return Session{}, false
	}
	s := Session{
		Name: name, Port: Port{host.Text("local_ib_device"), int(host.Number("local_ib_port"))},
		SGID:    sysfs.Parse(host, "sgid", hexid.GID),
		IOCGUID: mad.GUID(host.Number("ioc_guid")), IDExt: ioc.Extension(host.Number("id_ext")),
		QueueDepth: int(host.Number("can_queue")), Channels: int(host.Number("ch_count")),
	}
	// Only IB CM has this attribute, so its error must not reach host.Err. Unlike dgid, it stays on a redirect.
	if sysfs.At(host.Path).Text("orig_dgid") != "" {
		s.DGID = sysfs.Parse(host, "orig_dgid", hexid.GID)
		s.PKey = mad.PKey(host.Number("pkey"))
		s.ServiceID = connection.ServiceID(host.Number("service_id"))
	}
	remotes := d.class("srp_remote_ports").List("", "port-"+strings.TrimPrefix(name, "host")+":*")
	if len(remotes) == 0 {
		return Session{}, false
	}
	s.remote = remotes[0]
	s.inode = d.inode(name)
	remote := d.remote(s)
	s.State = remote.Text("state")
	s.Retries = remote.Number("failed_reconnects")
	s.lost = s.State != Running
	if !s.lost && d.PortIsDown(s.Port) {
		s.State = Unreachable
		s.Reason = fmt.Sprintf("the local port %v is not active", s.Port)
	}
	return s, host.Err == nil && remote.Err == nil && s.State != "lost"
}

// PortIsDown reports whether a port is not active. It is false if the port's state cannot be read.
func (d Driver) PortIsDown(p Port) bool {
	const active = 4
	dir := d.class("infiniband", p.Device, "ports", strconv.Itoa(p.Number))
	return dir.Number("state") < active && dir.Err == nil
}

func (d Driver) remote(s Session) *sysfs.Dir { return d.class("srp_remote_ports", s.remote) }

// inode returns the inode of a host's directory, or zero if there is no such host.
func (d Driver) inode(name string) uint64 {
	var stat unix.Stat_t
	_ = unix.Stat(d.class("scsi_host", name).Path, &stat)
	return stat.Ino
}

func (d Driver) exists(s Session) bool { return d.inode(s.Name) == s.inode }
