package attach

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/srpinit/srpinit/connection/roce"
)

// resolve returns the address of a host name, preferring one that the local address can reach, then IPv4.
func (h *Host) resolve(ctx context.Context, host string) (netip.Addr, error) {
	return Resolve(ctx, host, h.via.addr.Is6())
}

// Resolve returns the address of a host name, preferring one version of IP.
func Resolve(ctx context.Context, host string, v6 bool) (netip.Addr, error) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return netip.Addr{}, Fail(NotFound, err, "Check the name, or give the target's IP address.")
	}
	i := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Unmap().Is6() == v6 })
	return addrs[max(i, 0)].Unmap(), nil
}

// link is this machine's end of the way to a peer.
type link struct {
	local, peer netip.Addr
	endpoint    *roce.Endpoint
}

// link finds the way to host. local may be invalid, to leave the choice open.
// After an error, the result holds as much as was found.
func (h *Host) link(ctx context.Context, local netip.Addr, host string) (l link, err error) {
	if h.via.isPort() {
		return l, Fail(BadInput, fmt.Errorf("--via %s is not an IP address, and srpinit's own sessions need one", h.cfg.Via),
			"Give an address of this machine, or use the kernel frontend.")
	}
	if l.peer, err = h.resolve(ctx, host); err != nil {
		return l, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if local, err = h.sourceLocked(local, l.peer); err != nil {
		return l, err
	}
	if local == l.peer {
		return l, Fail(BadInput, fmt.Errorf("%v is this machine's own address, and each end needs UDP port 4791", local),
			"Pick another local address with --via. For a target in 127.0.0.0/8, leave --via out.")
	}
	l.local = local
	l.endpoint, err = h.lease.endpoint(local)
	return l, err
}

func (h *Host) sourceLocked(local, peer netip.Addr) (_ netip.Addr, err error) {
	switch {
	case local.IsValid():
	case h.via.addr.IsValid():
		local = h.via.addr
	case lacksInterface(peer):
		return local, Fail(BadInput, fmt.Errorf("%v is a link-local address or an InfiniBand GID", peer),
			"On RoCE, add an interface of this machine, as in fe80::2%eth0, or use --via. InfiniBand needs the kernel frontend.")
	case peer.Is4() && peer.IsLoopback():
		if !h.loopback.IsValid() {
			h.loopback, err = roce.Source(peer)
		}
		local = h.loopback
	default:
		local, err = roce.Source(peer)
	}
	switch {
	case err != nil:
		return local, Fail(Failed, err, "Check the address, and that the interface towards it is up.")
	case local.Is4() != peer.Is4():
		return local, Fail(BadInput, fmt.Errorf("the local address %v cannot reach %v", local, peer), "Use addresses of one IP version.")
	}
	return local, nil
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
