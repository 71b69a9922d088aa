package localport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/srpinit/srpinit/internal/errcode"
)

// Interface is a network interface, and one of its addresses.
type Interface struct {
	Name       string
	Addr       netip.Addr
	Index, MTU int
	Up         bool
}

// interfaces yields each address of each interface.
func interfaces(yield func(Interface) bool) {
	all, _ := net.Interfaces() // without them, there is no port
	for _, i := range all {
		prefixes, _ := i.Addrs()
		for _, p := range prefixes {
			prefix, err := netip.ParsePrefix(p.String())
			addr := prefix.Addr()
			if addr.IsLinkLocalUnicast() {
				addr = addr.WithZone(i.Name)
			}
			if err == nil && !yield(Interface{i.Name, addr, i.Index, i.MTU, i.Flags&net.FlagRunning != 0}) {
				return
			}
		}
	}
}

// InterfaceOf returns the interface that has a local address. Loopback has all of its range.
func InterfaceOf(local netip.Addr) (Interface, bool) {
	for i := range interfaces {
		byIndex := i.Addr == local.WithZone(i.Name) && local.Zone() == strconv.Itoa(i.Index)
		if i.Addr == local || byIndex || i.Addr.IsLoopback() && local.IsLoopback() {
			i.Addr = local
			return i, true
		}
	}
	return Interface{}, false
}

// NotOursError says that no interface has addr.
func NotOursError(addr netip.Addr) error {
	return errcode.Wrap(errcode.BadInput, fmt.Errorf("%v is not an address of this machine", addr),
		"`ip address` lists them.")
}

// Interfaces returns the ports for srpinit's own RoCE that --via Allows. Loopback is one only if it is named.
func (p *Ports) Interfaces() (found []Interface) {
	if p.via.IsSet() {
		if i, ok := InterfaceOf(p.via.Addr); ok && p.isOwn(i) {
			found = append(found, i)
		}
		return found
	}
	seen := make(map[string]bool)
	for i := range interfaces {
		if !seen[i.Name] && !i.Addr.IsLoopback() && p.isOwn(i) {
			found = append(found, i)
		}
		seen[i.Name] = true
	}
	return found
}

// isOwn reports whether a login that leaves the choice to srpinit may use its own RoCE on i.
func (p *Ports) isOwn(i Interface) bool {
	a := p.Owner(i.Addr)
	return a == nil || a.LacksRoCEv2()
}

// NoPortError says why there is no local port of any kind.
func (p *Ports) NoPortError() error {
	if p.via.Addr.IsValid() {
		return NotOursError(p.via.Addr)
	}
	return errcode.Wrap(errcode.NotFound,
		errors.New("this machine has no RDMA port, and no Ethernet interface with an address"), "Load the adapter's "+
			"driver, or configure the interface.")
}
