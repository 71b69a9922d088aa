package attach

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
)

// netInterface is a network interface, and one of its addresses.
type netInterface struct {
	name       string
	addr       netip.Addr
	index, mtu int
	up         bool
}

// interfaces yields each address of each interface.
func interfaces(yield func(netInterface) bool) {
	all, _ := net.Interfaces() // without them, there is no port
	for _, i := range all {
		prefixes, _ := i.Addrs()
		for _, p := range prefixes {
			prefix, err := netip.ParsePrefix(p.String())
			addr := prefix.Addr()
			if addr.IsLinkLocalUnicast() {
				addr = addr.WithZone(i.Name)
			}
			if err == nil && !yield(netInterface{i.Name, addr, i.Index, i.MTU, i.Flags&net.FlagRunning != 0}) {
				return
			}
		}
	}
}

// interfaceOf returns the interface that has a local address. Loopback has all of its range.
func interfaceOf(local netip.Addr) (netInterface, bool) {
	for i := range interfaces {
		if i.addr == local || i.addr == local.WithZone(i.name) && local.Zone() == strconv.Itoa(i.index) || i.addr.IsLoopback() && local.IsLoopback() {
			i.addr = local
			return i, true
		}
	}
	return netInterface{}, false
}

func errNotOurs(addr netip.Addr) error {
	return Fail(BadInput, fmt.Errorf("%v is not an address of this machine", addr), "`ip address` lists them.")
}

// ownInterfaces returns the ports of the userspace path that --via allows. Loopback is one only if it is named.
func (h *Host) ownInterfaces() (found []netInterface) {
	if h.via != (via{}) {
		if i, ok := interfaceOf(h.via.addr); ok && h.owner(i.addr) == nil {
			found = append(found, i)
		}
		return found
	}
	seen := make(map[string]bool)
	for i := range interfaces {
		if !seen[i.name] && !i.addr.IsLoopback() && h.owner(i.addr) == nil {
			found = append(found, i)
		}
		seen[i.name] = true
	}
	return found
}
