package ib

import "github.com/srpinit/srpinit/internal/wire"

// AppendDatagramFrame encodes a management datagram as an InfiniBand link carries it, but with
// zero checksums. It is for captures. Addresses without a LID go in a global route header.
func AppendDatagramFrame(b []byte, from, to Addr, mad []byte) []byte {
	const lrhLen, grhLen, vcrcLen, nextBTH, nextGRH, transportHeader = 8, 40, 2, 2, 3, 0x1b
	packet := Packet{Opcode: UDSendOnly, PKey: to.PKey, DestQP: to.QPN, DETH: DETH{GSIQKey, from.QPN}, Payload: mad}
	global := to.LID == 0
	b, h := wire.Extend(b, lrhLen+int(wire.Bit(global, grhLen)))
	h[1] = to.SL<<4 | nextBTH
	be.PutUint16(h[2:], uint16(to.LID))
	be.PutUint16(h[4:], uint16((len(h)+packet.Len())/4))
	be.PutUint16(h[6:], uint16(from.LID))
	if global {
		h[1] |= nextGRH
		grh := h[lrhLen:]
		grh[0], grh[6] = 6<<4, transportHeader
		be.PutUint16(grh[4:], uint16(packet.Len()))
		copy(grh[8:], from.GID[:])
		copy(grh[24:], to.GID[:])
	}
	b, _ = wire.Extend(packet.Append(b), vcrcLen)
	return b
}
