package ibsrp

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/rdma_netlink.h. The netlink package has no call for this.
const (
	cmdConnections = 11
	attrKernelName = 29
	attrTable      = 30
	attrDest       = 34
)

// Peers implements Kernel.
func (Linux) Peers(port Port) []netip.AddrPort {
	return slices.Compact(slices.SortedFunc(slices.Values(connections(port)), netip.AddrPort.Compare))
}

// connections returns the destination of each of ib_srp's RDMA-CM connections on a port.
// It asks what `rdma resource show cm_id` does, and returns nothing if it cannot.
func connections(port Port) (peers []netip.AddrPort) {
	link, err := netlink.RdmaLinkByName(port.Device)
	if err != nil {
		return nil
	}
	request := nl.NewNetlinkRequest(nl.RDMA_NL_NLDEV<<nl.RDMA_NL_GET_CLIENT_SHIFT|cmdConnections, unix.NLM_F_DUMP)
	request.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_DEV_INDEX, nl.Uint32Attr(link.Attrs.Index)))
	request.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_PORT_INDEX, nl.Uint32Attr(uint32(port.Number))))
	messages, _ := request.Execute(unix.NETLINK_RDMA, 0)
	for _, message := range messages {
		entries, _ := nl.ParseRouteAttr(attribute(message, attrTable))
		for _, entry := range entries {
			peer := socketAddress(attribute(entry.Value, attrDest))
			if unix.ByteSliceToString(attribute(entry.Value, attrKernelName)) == "ib_srp" && peer.IsValid() {
				peers = append(peers, peer)
			}
		}
	}
	return peers
}

func attribute(b []byte, kind uint16) []byte {
	attributes, _ := nl.ParseRouteAttr(b)
	for _, a := range attributes {
		if a.Attr.Type&nl.NLA_TYPE_MASK == kind {
			return a.Value
		}
	}
	return nil
}

func socketAddress(b []byte) netip.AddrPort {
	if len(b) < unix.SizeofSockaddrInet6 {
		return netip.AddrPort{}
	}
	var addr netip.Addr
	switch binary.NativeEndian.Uint16(b) {
	case unix.AF_INET:
		addr = netip.AddrFrom4([4]byte(b[4:]))
	case unix.AF_INET6:
		addr = netip.AddrFrom16([16]byte(b[8:]))
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(b[2:]))
}
