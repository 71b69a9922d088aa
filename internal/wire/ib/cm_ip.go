package ib

import (
	"fmt"
	"net/netip"

	"github.com/srpinit/srpinit/internal/wire"
)

// IPHeaderLen is what RDMA CM takes from the start of a REQ's private data.
const IPHeaderLen = 36

const tcpPortSpace ServiceID = 0x0106_0000

// PortService returns the service ID of an RDMA-CM port.
func PortService(port uint16) ServiceID { return tcpPortSpace + ServiceID(port) }

// IsPortService reports whether id belongs to RDMA CM.
func IsPortService(id ServiceID) bool { return id&^0xffff == tcpPortSpace }

// IPHeader is RDMA CM's addressing. Both addresses are of one family.
type IPHeader struct {
	Src netip.AddrPort
	Dst netip.Addr
}

// Append encodes h.
func (h *IPHeader) Append(b []byte) []byte {
	b, p := wire.Extend(b, IPHeaderLen)
	p[1] = 6 << 4
	if h.Dst.Is4() {
		p[1] = 4 << 4
	}
	be.PutUint16(p[2:], h.Src.Port())
	// Unlike in a GID, only zeroes precede an IPv4 address.
	src := h.Src.Addr().AsSlice()
	dst := h.Dst.AsSlice()
	copy(p[20-len(src):], src)
	copy(p[36-len(dst):], dst)
	return b
}

// Parse decodes the start of a REQ's private data.
func (h *IPHeader) Parse(b []byte) error {
	if err := wire.Need("RDMA CM header", b, IPHeaderLen); err != nil {
		return err
	}
	var src, dst netip.Addr
	switch major, ip := b[0]>>4, b[1]>>4; {
	case major == 0 && ip == 4:
		src = netip.AddrFrom4([4]byte(b[16:]))
		dst = netip.AddrFrom4([4]byte(b[32:]))
	case major == 0 && ip == 6:
		src = netip.AddrFrom16([16]byte(b[4:]))
		dst = netip.AddrFrom16([16]byte(b[20:]))
	default:
		return fmt.Errorf("RDMA CM header version %d for IPv%d: %w", major, ip, wire.ErrMalformed)
	}
	*h = IPHeader{netip.AddrPortFrom(src, be.Uint16(b[2:])), dst}
	return nil
}
