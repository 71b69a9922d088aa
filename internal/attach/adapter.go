package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// adapter is an RDMA port that the kernel owns.
type adapter struct{ umad.Info }

// addrs yields its IP addresses, without zones.
func (a *adapter) addrs(yield func(netip.Addr) bool) {
	if !a.RoCE {
		slices.Values(ipoibAddresses(a.GID.GUID()))(yield)
		return
	}
	a.Addresses()(func(gid mad.GID) bool { return yield(netip.AddrFrom16(gid).Unmap()) })
}

func (a *adapter) has(local netip.Addr) bool {
	for addr := range a.addrs {
		if addr == local.WithZone("") {
			return true
		}
	}
	return false
}

func (a *adapter) port() ibsrp.Port { return ibsrp.Port{Device: a.Device, Number: a.Number} }

// check fails unless the port is active.
func (a *adapter) check() error {
	if err := a.Err(); err != nil {
		return fmt.Errorf("%v: %w", a, err)
	}
	return nil
}

func (h *Host) readAdapters() (adapters []adapter) {
	ports, err := umad.Ports(h.driver.Root)
	if err != nil {
		h.log.Warn().Err(err).Msg("cannot read an RDMA port")
	}
	for _, info := range ports {
		adapters = append(adapters, adapter{info})
	}
	return adapters
}

// ipoibAddresses finds a port's interfaces by their 20-byte link addresses, which end in its GUID.
func ipoibAddresses(port mad.GUID) (addrs []netip.Addr) {
	interfaces, _ := net.Interfaces() // without them, the port has no address
	for _, i := range interfaces {
		if len(i.HardwareAddr) != 20 || mad.GID(i.HardwareAddr[4:]).GUID() != port {
			continue
		}
		prefixes, _ := i.Addrs()
		for _, p := range prefixes {
			if prefix, err := netip.ParsePrefix(p.String()); err == nil {
				addrs = append(addrs, prefix.Addr())
			}
		}
	}
	return addrs
}

// owner returns the port that has a local address, or nil if the kernel has no RDMA there.
func (h *Host) owner(local netip.Addr) *adapter {
	for _, a := range h.adapters() {
		if h.via.names(a.Device, a.Number) && a.has(local) {
			return &a
		}
	}
	return nil
}

// kernelLink is the way to an IP address through a port of the kernel's.
type kernelLink struct {
	local, peer netip.Addr
	pinned      bool     // the user has chosen local, not the route
	adapter     *adapter // nil if the kernel has no RDMA on local
}

func (h *Host) kernelLink(ctx context.Context, local netip.Addr, host string) (l kernelLink, err error) {
	if h.via.sim != 0 {
		return l, Fail(BadInput, errors.New("the simulated subnet has no IP addresses"), "Leave out the host, or --via.")
	}
	if l.peer, err = h.resolve(ctx, host); err != nil {
		return l, err
	}
	l.pinned = local.IsValid() || h.via != via{}
	if !local.IsValid() && h.via.device != "" {
		if local, err = h.addressOfVia(l.peer); err != nil {
			return l, err
		}
	}
	h.mu.Lock()
	l.local, err = h.sourceLocked(local, l.peer)
	h.mu.Unlock()
	if err != nil || l.peer.IsLoopback() {
		return l, err
	}
	if l.adapter = h.owner(l.local); l.adapter == nil {
		return l, nil
	}
	return l, l.adapter.check()
}

// addressOfVia returns an address of the named port from which to reach peer: the route's, if it is one of them.
func (h *Host) addressOfVia(peer netip.Addr) (netip.Addr, error) {
	if routed, err := roce.Source(peer); err == nil && h.owner(routed) != nil {
		return routed, nil
	}
	var down error
	for _, a := range h.adapters() {
		if !h.via.names(a.Device, a.Number) {
			continue
		}
		down = cmp.Or(down, a.check())
		for addr := range a.addrs {
			if addr.Is4() == peer.Is4() && addr.IsLinkLocalUnicast() == peer.IsLinkLocalUnicast() {
				return addr.WithZone(peer.Zone()), nil
			}
		}
	}
	return netip.Addr{}, cmp.Or(down, Fail(BadInput, fmt.Errorf("%s has no address from which to reach %v", h.cfg.Via, peer),
		"Add one to its network interface, or leave --via out."))
}

// openUmad loads ib_umad if need be.
func (h *Host) openUmad(ctx context.Context, info umad.Info, source mad.GID) (PortDevice, error) {
	port, err := h.openPort(info, source)
	if errors.Is(err, umad.ErrNoDevice) {
		if failure := h.loadUmad(ctx); failure != nil {
			return nil, fmt.Errorf("%w: %w", err, failure)
		}
		port, err = h.openPort(info, source)
	}
	return port, needsRoot(err)
}

// loadUmad tries only once, because a watch asks again and again.
func (h *Host) loadUmad(ctx context.Context) error {
	h.umadModule.Do(func() { h.umadModule.err = h.driver.Load(ctx, "ib_umad") })
	return h.umadModule.err
}

func (h *Host) newEngine(port mad.Port, local mad.Addr) *mad.Engine {
	mads := mad.New(port, h.cfg.MAD)
	h.trace.Record(mads, local)
	return mads
}
