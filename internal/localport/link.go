package localport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/mad"
)

// Link is this machine's end of the way to an IP address.
type Link struct {
	Local, Peer netip.Addr
	// Pinned says that the user has chosen Local, not the routing table. Only [Ports.Route] sets it.
	Pinned bool
	// Adapter is the kernel's port that has Local, if there is one. Only [Ports.Route] sets it.
	Adapter *Adapter
	// Missing is the driver that has yet to provide Adapter, if there is one. Only [Ports.Route] sets it.
	Missing *Driver
	// Endpoint is srpinit's own RoCE port on Local. Only [Ports.Bind] sets it.
	Endpoint *roce.Endpoint
}

// Ends returns the local address that a TARGET states, if any, and its host. On RoCE, a GID is an IP address.
func (p *Ports) Ends(t config.Target) (local netip.Addr, host string) {
	local = t.Source
	if t.SGID != (mad.GID{}) && !p.via.Addr.IsValid() {
		local = netip.AddrFrom16(t.SGID).Unmap()
	}
	if t.Host != "" {
		return local, t.Host
	}
	return local, netip.AddrFrom16(t.DGID).Unmap().String()
}

// Route finds the way to host, and the kernel's port on it if there is one. It opens and loads nothing,
// but waits for a driver that is starting.
// local may be invalid, to leave the choice open. After an error, the result holds as much as was found.
func (p *Ports) Route(ctx context.Context, local netip.Addr, host string) (l Link, err error) {
	if p.via.Sim != 0 {
		err := errors.New("the simulated subnet has no IP addresses")
		return l, errcode.Wrap(errcode.BadInput, err, "Leave out the host, or --via.")
	}
	l.Peer, err = p.LookUp(ctx, host)
	if err != nil {
		return l, err
	}
	l.Pinned = local.IsValid() || p.via.IsSet()
	if !local.IsValid() && p.via.device != "" {
		local, err = p.addressOfVia(l.Peer)
		if err != nil {
			return l, err
		}
	}
	p.mu.Lock()
	l.Local, err = p.sourceLocked(local, l.Peer)
	p.mu.Unlock()
	if err != nil || l.Peer.IsLoopback() {
		return l, err
	}
	if err := p.findAdapter(ctx, &l); err != nil || l.Adapter == nil {
		return l, err
	}
	return l, l.Adapter.Check()
}

// Bind is like [Ports.Route], but opens srpinit's own RoCE endpoint on the local address.
func (p *Ports) Bind(ctx context.Context, local netip.Addr, host string) (l Link, err error) {
	if p.via.IsPort() {
		err := fmt.Errorf("via: %s is not an IP address, and srpinit's own RoCE needs one", p.cfg.Via)
		err = errcode.Wrap(errcode.BadInput, err, "Give an address of this machine, or use the kernel frontend.")
		return l, p.AdviseVerbs(err)
	}
	l.Peer, err = p.LookUp(ctx, host)
	if err != nil {
		return l, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	local, err = p.sourceLocked(local, l.Peer)
	if err != nil {
		return l, err
	}
	if local == l.Peer {
		err := fmt.Errorf("%v is this machine's own address, and each end needs UDP port 4791", local)
		return l, errcode.Wrap(errcode.BadInput, err,
			"Pick another local address with --via. For a target in 127.0.0.0/8, leave --via out.")
	}
	l.Local = local
	l.Endpoint, err = p.Endpoint(local)
	return l, err
}

// LookUp returns the address of a host name. It prefers the IP version of --via, or else IPv4.
func (p *Ports) LookUp(ctx context.Context, host string) (netip.Addr, error) {
	return LookUp(ctx, host, p.via.Addr.Is6())
}

// LookUp returns the address of a host name, preferring one version of IP.
func LookUp(ctx context.Context, host string, v6 bool) (netip.Addr, error) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return netip.Addr{}, errcode.Wrap(errcode.NotFound, err, "Check the name, or give the target's IP address.")
	}
	i := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Unmap().Is6() == v6 })
	return addrs[max(i, 0)].Unmap(), nil
}

// sourceLocked chooses the local address for peer: the one given, that of --via, or that of the route.
func (p *Ports) sourceLocked(local, peer netip.Addr) (_ netip.Addr, err error) {
	switch {
	case local.IsValid():
	case p.via.Addr.IsValid():
		local = p.via.Addr
	case lacksInterface(peer):
		err := fmt.Errorf("%v is a link-local address or an InfiniBand GID", peer)
		return local, p.AdviseVerbs(errcode.Wrap(errcode.BadInput, err,
			"On RoCE, add an interface of this machine, as in fe80::2%eth0, or use --via. "+
				"On InfiniBand, use the kernel frontend."))
	case peer.Is4() && peer.IsLoopback():
		if !p.loopback.IsValid() {
			p.loopback, err = roce.Source(peer)
		}
		local = p.loopback
	default:
		local, err = roce.Source(peer)
	}
	switch {
	case err != nil:
		return local, errcode.Wrap(errcode.Failed, err, "Check the address, and that the interface towards it is up.")
	case local.Is4() != peer.Is4():
		return local, errcode.Wrap(errcode.BadInput, fmt.Errorf("the local address %v cannot reach %v", local, peer),
			"Use addresses of one IP version.")
	}
	return local, nil
}

// addressOfVia returns an address of the named port from which to reach peer: the route's, if it is one of them.
func (p *Ports) addressOfVia(peer netip.Addr) (netip.Addr, error) {
	if routed, err := roce.Source(peer); err == nil && p.Owner(routed) != nil {
		return routed, nil
	}
	var down error
	for _, a := range p.Adapters() {
		if !p.via.names(a.ID()) {
			continue
		}
		if down == nil {
			down = a.Check()
		}
		for addr := range a.addrs {
			if addr.Is4() == peer.Is4() && addr.IsLinkLocalUnicast() == peer.IsLinkLocalUnicast() {
				return addr.WithZone(peer.Zone()), nil
			}
		}
	}
	if down != nil {
		return netip.Addr{}, down
	}
	err := fmt.Errorf("%s has no address from which to reach %v", p.cfg.Via, peer)
	return netip.Addr{}, errcode.Wrap(errcode.BadInput, err, "Add one to its network interface, or leave --via out.")
}

// lacksInterface reports whether addr is link-local, and names no interface that exists.
func lacksInterface(addr netip.Addr) bool {
	if !addr.Is6() || !addr.IsLinkLocalUnicast() {
		return false
	}
	_, nameErr := net.InterfaceByName(addr.Zone())
	_, indexErr := strconv.Atoi(addr.Zone())
	return nameErr != nil && indexErr != nil
}
