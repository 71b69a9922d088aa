package ibsrp

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/hexid"
	"github.com/srpinit/srpinit/internal/sysfs"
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
	// State is running, blocked or fail-fast.
	State                string
	QueueDepth, Channels int
	// Retries is the failed reconnects of the present outage.
	Retries uint64

	dests  []netip.AddrPort // where an RDMA-CM session may lead; port 0 is unknown
	inode  uint64           // tells it from other hosts of the same name
	remote string           // its directory in srp_remote_ports
	record *record
}

// Running is the State of a session that carries I/O.
const Running = "running"

// Ours reports whether srpinit made the session.
func (s Session) Ours() bool { return s.record != nil }

// ReadOnly reports whether the session's disks are to be protected.
func (s Session) ReadOnly() bool { return s.Ours() && s.record.ReadOnly }

// HasExt reports whether the session's initiator_ext is ext, or may be.
func (s Session) HasExt(ext ioc.Extension) bool { return !s.Ours() || s.record.Ext == ext }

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
		return d.Addr().WithZone("") == dest.Addr().WithZone("") && (d.Port() == 0 || dest.Port() == 0 || d.Port() == dest.Port())
	})
}

// Sessions returns the sessions of ib_srp, whoever made them.
func (d Driver) Sessions() ([]Session, error) { return d.sessions(func(Session) bool { return true }) }

func (d Driver) sessions(wanted func(Session) bool) (sessions []Session, err error) {
	hosts, log := d.class("scsi_host"), sync.OnceValue(func() []string { return d.Log(true)() })
	for _, name := range hosts.List("", "host*") {
		s, ok := d.readSession(name)
		if !ok || !wanted(s) {
			continue
		}
		if s.record, err = d.load(s); err != nil {
			return nil, err
		}
		switch {
		case s.Ours():
			if s.Initiator, s.Target = s.record.Initiator, s.record.Target; s.record.Dest.IsValid() {
				s.dests = []netip.AddrPort{s.record.Dest}
			}
		case s.DGID == mad.GID{}:
			s.dests = narrow(d.Peers(s.Port), loggedAddress(s, log()))
		}
		sessions = append(sessions, s)
	}
	return sessions, hosts.Err
}

// narrow finds the destination of another's RDMA-CM session, which sysfs does not show. The port's
// connections do not say whose they are. The log does, but has no RDMA-CM port and may be overwritten.
func narrow(peers []netip.AddrPort, logged netip.Addr) []netip.AddrPort {
	if !logged.IsValid() {
		return peers
	}
	if peers = slices.DeleteFunc(peers, func(p netip.AddrPort) bool { return p.Addr() != logged }); len(peers) > 0 {
		return peers
	}
	return []netip.AddrPort{netip.AddrPortFrom(logged, 0)}
}

// readSession fails for the hosts of other drivers, and for one that is being removed.
func (d Driver) readSession(name string) (Session, bool) {
	host := d.class("scsi_host", name)
	if host.Text("proc_name") != "ib_srp" {
		return Session{}, false
	}
	s := Session{
		Name: name, Port: Port{host.Text("local_ib_device"), int(host.Number("local_ib_port"))},
		SGID: sysfs.Parse(host, "sgid", hexid.GID), IOCGUID: mad.GUID(host.Number("ioc_guid")), IDExt: ioc.Extension(host.Number("id_ext")),
		QueueDepth: int(host.Number("can_queue")), Channels: int(host.Number("ch_count")),
	}
	if ibCM := sysfs.At(host.Path); ibCM.Text("orig_dgid") != "" { // dgid changes on a redirect
		s.DGID, s.PKey = sysfs.Parse(host, "orig_dgid", hexid.GID), mad.PKey(host.Number("pkey"))
		s.ServiceID = connection.ServiceID(host.Number("service_id"))
	}
	remotes := d.class("srp_remote_ports").List("", "port-"+strings.TrimPrefix(name, "host")+":*")
	if len(remotes) == 0 {
		return Session{}, false
	}
	s.remote, s.inode = remotes[0], d.inode(name)
	remote := d.remote(s)
	s.State, s.Retries = remote.Text("state"), remote.Number("failed_reconnects")
	return s, host.Err == nil && remote.Err == nil && s.State != "lost"
}

func (d Driver) remote(s Session) *sysfs.Dir { return d.class("srp_remote_ports", s.remote) }

// inode is zero if there is no such host.
func (d Driver) inode(name string) uint64 {
	var stat unix.Stat_t
	_ = unix.Stat(d.class("scsi_host", name).Path, &stat)
	return stat.Ino
}

func (d Driver) exists(s Session) bool { return d.inode(s.Name) == s.inode }
