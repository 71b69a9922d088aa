package ib

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"sync"

	"github.com/srpinit/srpinit/internal/support/crc"
)

// Flow is the part of the IP and UDP headers that the ICRC covers and a socket shows.
type Flow struct {
	Src, Dst netip.AddrPort
}

// ICRC computes RoCEv2's invariant CRC. It holds scratch space, so it serves one goroutine.
type ICRC struct {
	masked [8 + 40 + 8 + vectorStart]byte
}

// vectorStart is how much of a packet is summed with the masked headers,
// so that they are long enough for the vector code.
const vectorStart = bthLen + 16

// Seal fills in the last four bytes of an encoded packet.
// Over IPv4 the packet must leave with DF set and this identification.
func (c *ICRC) Seal(f Flow, id uint16, packet []byte) {
	binary.LittleEndian.PutUint32(packet[len(packet)-ICRCLen:], c.sum(f, id, packet))
}

// Encode fills datagram, which has p.Len() bytes, with p and its ICRC. It equals Append and Seal,
// but fetches the payload from memory only once.
func (c *ICRC) Encode(f Flow, id uint16, p *Packet, datagram []byte) {
	header := p.appendHeader(datagram[:0])
	start := datagram[:min(len(header)+len(p.Payload), vectorStart)]
	copy(start[len(header):], p.Payload)
	rest := p.Payload[len(start)-len(header):]
	sum := crc.Copy(c.begin(f, id, start, len(datagram)), datagram[len(start):], rest)
	pad := datagram[len(start)+len(rest) : len(datagram)-ICRCLen]
	clear(pad)
	binary.LittleEndian.PutUint32(datagram[len(datagram)-ICRCLen:], crc.Update(sum, pad))
}

// Check reports whether packet is intact. A UDP socket hides the IPv4 identification, so
// any of its 65,536 values is accepted: 16 of the CRC's 32 bits remain to catch damage.
func (c *ICRC) Check(f Flow, packet []byte) bool {
	if len(packet) < bthLen+ICRCLen || len(packet) > MaxPacketLen {
		return false
	}
	diff := c.sum(f, 0, packet) ^ binary.LittleEndian.Uint32(packet[len(packet)-ICRCLen:])
	if diff == 0 || !f.Src.Addr().Is4() {
		return diff == 0
	}
	// A CRC is linear, so diff is the identification's own contribution, shifted through
	// every byte from that field on. Shifted back, it must fit the field.
	return multiply(diff, unshift()[idToPacket+len(packet)-ICRCLen])>>16 == 0
}

// idToPacket is the distance from the IPv4 identification to the UDP payload.
const idToPacket = 16 + 8

func (c *ICRC) sum(f Flow, id uint16, packet []byte) uint32 {
	covered := packet[:len(packet)-ICRCLen]
	split := min(len(covered), vectorStart)
	return crc.Update(c.begin(f, id, covered[:split], len(packet)), covered[split:])
}

// begin sums the masked headers of a packet of n bytes, and its start, which holds at least the BTH.
func (c *ICRC) begin(f Flow, id uint16, start []byte, n int) uint32 {
	const udp, ones = 17, 0xff
	udpLen := uint16(8 + n)
	h := be.AppendUint64(c.masked[:0], 1<<64-1)
	if f.Src.Addr().Is4() {
		src := f.Src.Addr().As4()
		dst := f.Dst.Addr().As4()
		h = be.AppendUint16(be.AppendUint16(append(h, 0x45, ones), 20+udpLen), id)
		h = append(append(append(h, 0x40, 0, ones, udp, ones, ones), src[:]...), dst[:]...)
	} else {
		src := f.Src.Addr().As16()
		dst := f.Dst.Addr().As16()
		h = be.AppendUint16(append(h, 0x6f, ones, ones, ones), udpLen)
		h = append(append(append(h, udp, ones), src[:]...), dst[:]...)
	}
	h = be.AppendUint16(be.AppendUint16(h, f.Src.Port()), f.Dst.Port())
	h = append(append(be.AppendUint16(h, udpLen), ones, ones), start...)
	h[len(h)-len(start)+4] = ones // congestion marks
	return crc.Update(0, h)
}

// Polynomials here are bit-reversed, as in the CRC's register: the top bit is x⁰.
const one = 1 << 31

// unshift()[n] is x^(-8n) modulo the CRC's polynomial.
var unshift = sync.OnceValue(func() []uint32 {
	table := make([]uint32, idToPacket+MaxPacketLen)
	v := uint32(one)
	for n := range table {
		table[n] = v
		for range 8 {
			carry := v >> 31
			v = (v^crc32.IEEE&-carry)<<1 | carry
		}
	}
	return table
})

// multiply returns a × b modulo the CRC's polynomial.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.IEEE&-(b&1)
	}
	return product
}
