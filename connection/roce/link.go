package roce

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// loopbackGUID is the EUI-64 of the MAC address 00:00:00:00:00:01. ACLs name it, so it never changes.
const loopbackGUID mad.GUID = 0x020000fffe000001

// Source returns the local address from which to reach peer. An IPv4 loopback peer holds
// port 4791 of its own address, so it gets another one from 127.0.0.0/8, chosen at random.
func Source(peer netip.Addr) (netip.Addr, error) {
	peer = peer.Unmap()
	if peer.Is4() && peer.IsLoopback() {
		random := [4]byte{127, 128 | byte(rand.Uint()), byte(rand.Uint()), 1 + byte(rand.UintN(254))}
		return netip.AddrFrom4(random), nil
	}
	r, err := lookUpRoute(netip.Addr{}, peer)
	return r.source, err
}

// PortGUID returns the GUID that an endpoint on local has, without opening one.
func PortGUID(local netip.Addr) (mad.GUID, error) {
	l, err := hostLink(local.Unmap())
	return l.guid, err
}

type route struct {
	source netip.Addr
	mtu    int
}

// lookUpRoute asks the kernel by connecting a UDP socket, which sends nothing.
func lookUpRoute(local, peer netip.Addr) (r route, err error) {
	conn, err := net.DialUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(local, 0)),
		net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, ib.RoCEPort)))
	if err != nil {
		return r, fmt.Errorf("find a route to %v: %w", peer, errors.Unwrap(err))
	}
	defer conn.Close()
	if source, ok := conn.LocalAddr().(*net.UDPAddr); ok {
		r.source = source.AddrPort().Addr().Unmap()
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return r, err
	}
	level, option := unix.IPPROTO_IPV6, unix.IPV6_MTU
	if peer.Is4() {
		level, option = unix.IPPROTO_IP, unix.IP_MTU
	}
	var optErr error
	err = raw.Control(func(fd uintptr) { r.mtu, optErr = unix.GetsockoptInt(int(fd), level, option) })
	if errors.Is(optErr, unix.ENOPROTOOPT) || errors.Is(optErr, unix.EOPNOTSUPP) { // as under QEMU's user-mode emulation
		r.mtu, optErr = routeMTU(peer)
	}
	return r, errors.Join(err, optErr)
}

func routeMTU(peer netip.Addr) (int, error) {
	routes, err := netlink.RouteGetWithOptions(peer.AsSlice(), &netlink.RouteGetOptions{Oif: peer.Zone()})
	if err != nil || len(routes) == 0 {
		return 0, fmt.Errorf("find the MTU towards %v: %w", peer, cmp.Or[error](err, unix.ENETUNREACH))
	}
	device, err := net.InterfaceByIndex(routes[0].LinkIndex)
	if err != nil {
		return 0, err
	}
	return cmp.Or(routes[0].MTU, device.MTU), nil
}

// link is the network interface that an endpoint uses.
type link struct {
	guid mad.GUID
	addr netip.Addr // with its zone; invalid if the endpoint is not on this machine's network
}

func hostLink(local netip.Addr) (link, error) {
	if local.IsLoopback() {
		return link{loopbackGUID, local}, nil
	}
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return link{}, fmt.Errorf("list local addresses: %w", err)
	}
	for _, a := range addrs {
		if !a.IP.Equal(local.AsSlice()) {
			continue
		}
		device, err := netlink.LinkByIndex(a.LinkIndex)
		if err != nil {
			return link{}, fmt.Errorf("find the interface of %v: %w", local, err)
		}
		attrs := device.Attrs()
		if zone := local.Zone(); zone == "" || zone == attrs.Name || zone == fmt.Sprint(attrs.Index) {
			return link{macGUID(attrs.PermHWAddr, attrs.HardwareAddr), local}, nil
		}
	}
	return link{addr: local}, nil
}

// macGUID returns the EUI-64 of the first real MAC address. A virtual interface has no permanent one.
func macGUID(candidates ...net.HardwareAddr) mad.GUID {
	for _, mac := range candidates {
		if len(mac) == 6 && [6]byte(mac) != [6]byte{} {
			return ib.MACGUID([6]byte(mac))
		}
	}
	return 0
}

// pathMTU returns the largest payload, up to limit, that a packet to peer can carry.
func (l link) pathMTU(peer netip.Addr, limit int) (int, error) {
	if l.addr.IsValid() {
		r, err := lookUpRoute(l.addr, peer.WithZone(l.addr.Zone()))
		if err != nil {
			return 0, err
		}
		limit = min(limit, r.mtu-ib.LinkOverhead)
	}
	mtu := ib.MTUWithin(limit)
	if !mtu.Valid() {
		return 0, fmt.Errorf("the path to %v carries %d bytes a packet, and RoCE needs 256", peer, limit)
	}
	return mtu.Bytes(), nil
}
