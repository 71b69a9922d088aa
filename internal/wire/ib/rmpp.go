package ib

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// The RMPP header opens MAD.Data. PayloadLength counts what follows it, class header included.
const (
	RMPPVersion    = 1
	RMPPHeaderLen  = 12
	RMPPPayloadLen = MADDataLen - RMPPHeaderLen
)

// RMPPType says what an RMPP datagram is.
type RMPPType uint8

// The types.
const (
	RMPPData RMPPType = 1 + iota
	RMPPAck
	RMPPStop
	RMPPAbort
)

// RMPPStatus says why a transfer ended early.
type RMPPStatus uint8

// RMPPNoResources is the one status of a STOP. The others are those of an ABORT.
const (
	RMPPNoResources    RMPPStatus = 1
	RMPPTooLong        RMPPStatus = 118
	RMPPBadLength      RMPPStatus = 119
	RMPPBadSegment     RMPPStatus = 120
	RMPPBadType        RMPPStatus = 121
	RMPPWindowTooSmall RMPPStatus = 122
	RMPPSegmentTooBig  RMPPStatus = 123
	RMPPBadStatus      RMPPStatus = 124
	RMPPBadVersion     RMPPStatus = 125
	RMPPTooManyRetries RMPPStatus = 126
	RMPPUnspecified    RMPPStatus = 127
)

var rmppMeanings = map[RMPPStatus]string{
	RMPPNoResources:    "too large for the receiver",
	RMPPTooLong:        "total time too long",
	RMPPBadLength:      "bad length",
	RMPPBadSegment:     "First flag and segment number disagree",
	RMPPBadType:        "bad type",
	RMPPWindowTooSmall: "window below the segment",
	RMPPSegmentTooBig:  "segment number too big",
	RMPPBadStatus:      "bad status",
	RMPPBadVersion:     "version not supported",
	RMPPTooManyRetries: "too many retries",
}

func (s RMPPStatus) String() string {
	if meaning, ok := rmppMeanings[s]; ok {
		return fmt.Sprintf("%d (%s)", uint8(s), meaning)
	}
	return fmt.Sprintf("%d (unspecified)", uint8(s))
}

// RMPPHeader counts only if Active is set.
type RMPPHeader struct {
	Version             uint8
	Type                RMPPType
	Active, First, Last bool
	Status              RMPPStatus
	Segment             uint32
	// Length is PayloadLength in DATA, and NewWindowLast in an ACK.
	Length uint32
}

// Append encodes h.
func (h *RMPPHeader) Append(b []byte) []byte {
	const noResponseTime = 0x1f << 3
	b, p := wire.Extend(b, RMPPHeaderLen)
	p[0] = h.Version
	p[1] = byte(h.Type)
	p[3] = byte(h.Status)
	p[2] = noResponseTime | wire.Bit(h.Active, 1) | wire.Bit(h.First, 2) | wire.Bit(h.Last, 4)
	be.PutUint32(p[4:], h.Segment)
	be.PutUint32(p[8:], h.Length)
	return b
}

// Parse decodes the start of MAD.Data.
func (h *RMPPHeader) Parse(b []byte) error {
	if err := wire.Need("RMPP header", b, RMPPHeaderLen); err != nil {
		return err
	}
	*h = RMPPHeader{
		Version: b[0], Type: RMPPType(b[1]), Active: b[2]&1 != 0, First: b[2]&2 != 0, Last: b[2]&4 != 0,
		Status: RMPPStatus(b[3]), Segment: be.Uint32(b[4:]), Length: be.Uint32(b[8:]),
	}
	return nil
}

// HasRMPP reports whether the class's datagrams carry an RMPP header.
func (c Class) HasRMPP() bool { return ClassHeaderLen(c) > 0 }

// RMPP returns m's RMPP header, which is not Active if its class has none.
func (m *MAD) RMPP() (h RMPPHeader) {
	if m.Class.HasRMPP() && h.Parse(m.Data) == nil {
		return h
	}
	return RMPPHeader{}
}
