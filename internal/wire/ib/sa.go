package ib

import "github.com/srpinit/srpinit/internal/wire"

// The attributes of subnet administration. Every class has ClassPortInfo.
const (
	AttrClassPortInfo  Attribute = 0x0001
	AttrNotice         Attribute = 0x0002
	AttrInformInfo     Attribute = 0x0003
	AttrNodeRecord     Attribute = 0x0011
	AttrPortInfoRecord Attribute = 0x0012
	AttrPathRecord     Attribute = 0x0035
)

// The SA's own statuses.
const (
	StatusNoResources    Status = 0x0100
	StatusNoRecords      Status = 0x0300
	StatusTooManyRecords Status = 0x0400
)

// ComponentMask says which fields of a query's record count.
type ComponentMask uint64

// SAHeader is the class header of subnet administration, with room for the RMPP header.
type SAHeader struct {
	// Stride is the distance between a table's records, in bytes. An empty table may have none.
	Stride int
	Mask   ComponentMask
}

// SAHeaderLen is where the records start within MAD.Data.
const SAHeaderLen = 32

// Append encodes h.
func (h *SAHeader) Append(b []byte) []byte {
	b, p := wire.Extend(b, SAHeaderLen)
	be.PutUint16(p[20:], uint16(h.Stride/8))
	be.PutUint64(p[24:], uint64(h.Mask))
	return b
}

// Parse decodes the start of MAD.Data.
func (h *SAHeader) Parse(b []byte) error {
	if err := wire.Need("SA header", b, SAHeaderLen); err != nil {
		return err
	}
	*h = SAHeader{8 * int(be.Uint16(b[20:])), ComponentMask(be.Uint64(b[24:]))}
	return nil
}

// ClassPortInfo is what a class can do, and where it sends its traps. See also [Redirect].
type ClassPortInfo struct {
	Capabilities uint16
	TrapGID      GID
	TrapLID      LID
}

// SAMatchesCapabilities is the SA's capability to match only the set bits of a port's CapabilityMask.
const SAMatchesCapabilities = 1 << 13

// Append encodes c.
func (c *ClassPortInfo) Append(b []byte) []byte {
	b, p := wire.Extend(b, classPortInfoLen)
	be.PutUint16(p[2:], c.Capabilities)
	copy(p[40:], c.TrapGID[:])
	be.PutUint16(p[60:], uint16(c.TrapLID))
	return b
}

// Parse decodes a ClassPortInfo.
func (c *ClassPortInfo) Parse(b []byte) error {
	if err := wire.Need("ClassPortInfo", b, classPortInfoLen); err != nil {
		return err
	}
	*c = ClassPortInfo{be.Uint16(b[2:]), GID(b[40:]), LID(be.Uint16(b[60:]))}
	return nil
}
