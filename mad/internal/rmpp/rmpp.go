// Package rmpp holds the two ends of a reliable multi-packet transfer, without lock, clock or port.
//
// A message is an [ib.MAD] whose Data has any length. Its class header, which starts with
// room for the RMPP header, is repeated in every segment.
package rmpp

import (
	"slices"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Window is how many segments a receiver allows at once. It is our choice: half of
// Linux's receive queue. Linux's sender repairs one window every 2 s, so small ones are slow under loss.
const Window = 256

// Check returns what is wrong with an active header, or zero.
func Check(h ib.RMPPHeader) ib.RMPPStatus {
	switch {
	case h.Version != ib.RMPPVersion:
		return ib.RMPPBadVersion
	case h.Type < ib.RMPPData || h.Type > ib.RMPPAbort:
		return ib.RMPPBadType
	case h.Type <= ib.RMPPAck && h.Status != 0:
		return ib.RMPPBadStatus
	case h.Type == ib.RMPPData && (h.Segment == 0 || h.First != (h.Segment == 1)):
		return ib.RMPPBadSegment
	case h.Type == ib.RMPPAck && h.Length < h.Segment:
		return ib.RMPPWindowTooSmall
	}
	return 0
}

// Reverse returns the headers of m as the other end sends them.
func Reverse(m ib.MAD) ib.MAD {
	m.Method ^= ib.MethodResponse
	return m
}

// End returns the STOP or ABORT that ends a transfer, with the headers of m.
func End(m ib.MAD, status ib.RMPPStatus) ib.MAD {
	if status == ib.RMPPNoResources {
		return frame(m, ib.RMPPHeader{Type: ib.RMPPStop, Status: status}, nil)
	}
	return frame(m, ib.RMPPHeader{Type: ib.RMPPAbort, Status: status}, nil)
}

// Switch returns the ACK of segment 0, by which the sender of request becomes the receiver of its response.
func Switch(request ib.MAD) ib.MAD {
	return frame(request, ib.RMPPHeader{Type: ib.RMPPAck, Length: Window}, nil)
}

// frame returns one datagram with the headers of m, whose Data must hold its class header.
func frame(m ib.MAD, h ib.RMPPHeader, payload []byte) ib.MAD {
	h.Version, h.Active = ib.RMPPVersion, true
	m.Data = slices.Concat(h.Append(nil), m.Data[ib.RMPPHeaderLen:ib.ClassHeaderLen(m.Class)], payload)
	return m
}

// sizes returns a class's share of each segment's PayloadLength, and the room that is left.
func sizes(c ib.Class) (header, room int) {
	header = ib.ClassHeaderLen(c) - ib.RMPPHeaderLen
	return header, ib.RMPPPayloadLen - header
}
