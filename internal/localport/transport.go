package localport

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/gidtable"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Transport is the RDMA protocol of an adapter's port, as messages name it.
type Transport string

// The transports. A port that has both versions of RoCE uses the second.
const (
	InfiniBand Transport = "InfiniBand"
	RoCE       Transport = "RoCE"
	RoCEv1     Transport = "RoCE v1"
	IWARP      Transport = "iWARP"
)

// Transport returns the port's protocol. To tell the versions of RoCE apart, it reads the GID table.
func (a *Adapter) Transport() Transport {
	switch {
	case !a.RoCE:
		return InfiniBand
	case a.IsIWARP():
		return IWARP
	}
	found := RoCE
	for entry := range gidtable.Read(a.dir().Path) {
		if entry.Type == gidtable.RoCEv2 {
			return RoCE
		}
		found = RoCEv1
	}
	return found
}

// CheckPeerHint is the advice when an IP address does not answer the port.
func (a *Adapter) CheckPeerHint() string {
	switch t := a.Transport(); t {
	case RoCEv1:
		return fmt.Sprintf("%s %v has no other version. For a target with RoCEv2, use --frontend nbd.", t.CheckPeerHint(), a)
	case IWARP:
		return t.CheckPeerHint() + " For a target without iWARP, use --frontend nbd."
	default:
		return t.CheckPeerHint()
	}
}

// CheckPeerHint is the advice when an IP address does not answer over t.
func (t Transport) CheckPeerHint() string {
	switch t {
	case InfiniBand:
		return "Check the address, and that the target answers a ping over IPoIB."
	case RoCEv1:
		return "Check the address, and that the target is up with RoCE v1, which crosses no router."
	case IWARP:
		return "Check the address, that the target is up with iWARP on that interface, " +
			"and that no firewall drops its TCP port."
	default:
		return errcode.CheckPeer
	}
}

// IsIWARP reports whether the port runs RDMA over TCP. Such a port has no management datagrams, and no GUID.
func (a *Adapter) IsIWARP() bool {
	const rnic = 4
	return a != nil && a.RoCE && a.dir().Number("../../node_type") == rnic
}

// LacksRoCEv2 reports whether the port has iWARP or only RoCE v1. srpinit's own RoCE works beside such a port.
func (a *Adapter) LacksRoCEv2() bool { return a != nil && a.RoCE && a.Transport() != RoCE }

// MAC returns the hardware address of an iWARP port, with which its one GID begins.
func (a *Adapter) MAC() net.HardwareAddr { return a.GID[:6] }

func (a *Adapter) dir() *sysfs.Dir {
	return sysfs.At(a.root, "sys/class/infiniband", a.Device, "ports", strconv.Itoa(a.Number))
}

// addrs yields the port's IP addresses, without zones.
func (a *Adapter) addrs(yield func(netip.Addr) bool) {
	switch {
	case !a.RoCE:
		for _, addr := range ipoibAddresses(a.GID.GUID()) {
			if !yield(addr) {
				return
			}
		}
	case a.IsIWARP():
		for i := range interfaces {
			if a.carries(i.Name) && !yield(i.Addr.WithZone("")) {
				return
			}
		}
	default:
		for entry := range gidtable.Read(a.dir().Path) {
			if !yield(netip.AddrFrom16(entry.GID).Unmap()) {
				return
			}
		}
	}
}

// carries reports whether the kernel takes an iWARP port for the routes through a network interface.
// That is the port's own interface or a VLAN on it. An older kernel names no interface, and goes by the MAC address.
func (a *Adapter) carries(name string) bool {
	dir := netDir(a.root, name)
	own := a.dir().Text("gid_attrs/ndevs/0")
	if lower := lowerInterfaces(dir); own != "" && len(lower) == 1 && sysfs.Event(dir, "DEVTYPE") == "vlan" {
		name, dir = lower[0], netDir(a.root, lower[0])
	}
	sameMAC := dir.Text("address") == a.MAC().String()
	if own == "" {
		return sameMAC
	}
	return name == own && (sameMAC || dir.Has("device")) // a container's own interface may have the same name
}

// UsesIWARP reports whether a local address has an iWARP port, or gets one when its driver is loaded.
func (p *Ports) UsesIWARP(local netip.Addr) bool {
	if a := p.Owner(local); a != nil {
		return a.IsIWARP()
	}
	d := p.MissingDriver(local)
	return d != nil && d.IWARP
}
