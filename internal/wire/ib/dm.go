package ib

import "github.com/srpinit/srpinit/internal/wire"

// The device management attributes.
const (
	AttrIOUnitInfo          Attribute = 0x0010
	AttrIOControllerProfile Attribute = 0x0011
	AttrServiceEntries      Attribute = 0x0012
)

// Slot is a controller's position in its I/O unit, from 1.
type Slot uint8

// IOUnitInfo says which slots hold a controller.
type IOUnitInfo struct {
	ChangeID uint16
	Slots    uint8
	Present  []Slot
}

const ioUnitInfoLen = 4 + 128

// nibble locates a slot's state: slot 1 is the high half of the list's first byte.
func (s Slot) nibble() (index, shift int) { return 4 + int(s-1)/2, int(s%2) * 4 }

// Append encodes u.
func (u *IOUnitInfo) Append(b []byte) []byte {
	b, p := wire.Extend(b, ioUnitInfoLen)
	be.PutUint16(p, u.ChangeID)
	p[2] = u.Slots
	for _, slot := range u.Present {
		i, shift := slot.nibble()
		p[i] |= 1 << shift
	}
	return b
}

// Parse decodes an IOUnitInfo.
func (u *IOUnitInfo) Parse(b []byte) error {
	if err := wire.Need("IOUnitInfo", b, ioUnitInfoLen); err != nil {
		return err
	}
	*u = IOUnitInfo{ChangeID: be.Uint16(b), Slots: b[2]}
	for n := range u.Slots {
		if i, shift := Slot(n + 1).nibble(); b[i]>>shift&0xf == 1 {
			u.Present = append(u.Present, Slot(n+1))
		}
	}
	return nil
}

// IOClass is a controller's I/O class.
type IOClass uint16

// IOControllerProfile describes one controller.
type IOControllerProfile struct {
	GUID GUID
	// VendorID is the whole word, because targets disagree on which 24 bits hold it.
	VendorID        uint32
	DeviceID        uint32
	IOClass         IOClass
	IOSubclass      uint16
	Protocol        uint16
	ProtocolVersion uint16
	SendQueueDepth  uint16
	RDMAReadDepth   uint8
	SendSize        uint32
	RDMASize        uint32
	Operations      uint8
	ServiceEntries  uint8
	// IDString is printable after Parse.
	IDString string
}

const profileLen = 128

// Append encodes c.
func (c *IOControllerProfile) Append(b []byte) []byte {
	b, p := wire.Extend(b, profileLen)
	be.PutUint64(p, uint64(c.GUID))
	be.PutUint32(p[8:], c.VendorID)
	be.PutUint32(p[12:], c.DeviceID)
	be.PutUint16(p[28:], uint16(c.IOClass))
	be.PutUint16(p[30:], c.IOSubclass)
	be.PutUint16(p[32:], c.Protocol)
	be.PutUint16(p[34:], c.ProtocolVersion)
	be.PutUint16(p[40:], c.SendQueueDepth)
	p[43] = c.RDMAReadDepth
	be.PutUint32(p[44:], c.SendSize)
	be.PutUint32(p[48:], c.RDMASize)
	p[52], p[54] = c.Operations, c.ServiceEntries
	copy(p[64:], c.IDString)
	return b
}

// Parse decodes an IOControllerProfile.
func (c *IOControllerProfile) Parse(b []byte) error {
	if err := wire.Need("IOControllerProfile", b, profileLen); err != nil {
		return err
	}
	*c = IOControllerProfile{
		GUID:            GUID(be.Uint64(b)),
		VendorID:        be.Uint32(b[8:]),
		DeviceID:        be.Uint32(b[12:]),
		IOClass:         IOClass(be.Uint16(b[28:])),
		IOSubclass:      be.Uint16(b[30:]),
		Protocol:        be.Uint16(b[32:]),
		ProtocolVersion: be.Uint16(b[34:]),
		SendQueueDepth:  be.Uint16(b[40:]),
		RDMAReadDepth:   b[43],
		SendSize:        be.Uint32(b[44:]),
		RDMASize:        be.Uint32(b[48:]),
		Operations:      b[52],
		ServiceEntries:  b[54],
		IDString:        wire.Text(b[64:profileLen]),
	}
	return nil
}

// A ServiceEntries attribute holds up to EntriesPerQuery entries, ServiceEntryLen bytes apart.
const (
	EntriesPerQuery = 4
	ServiceEntryLen = 48
)

// EntryRange is the modifier of a ServiceEntries query. The indices are inclusive, from 0.
type EntryRange struct {
	Slot        Slot
	First, Last uint8
}

// Modifier encodes r.
func (r EntryRange) Modifier() uint32 {
	return uint32(r.Slot)<<16 | uint32(r.Last)<<8 | uint32(r.First)
}

// ParseEntryRange decodes a modifier.
func ParseEntryRange(modifier uint32) EntryRange {
	return EntryRange{Slot: Slot(modifier >> 16), Last: uint8(modifier >> 8), First: uint8(modifier)}
}

// ServiceEntry names one service of a controller.
type ServiceEntry struct {
	// Name is printable after Parse.
	Name string
	ID   ServiceID
}

// Append encodes e.
func (e *ServiceEntry) Append(b []byte) []byte {
	b, p := wire.Extend(b, ServiceEntryLen)
	copy(p[:40], e.Name)
	be.PutUint64(p[40:], uint64(e.ID))
	return b
}

// Parse decodes one entry.
func (e *ServiceEntry) Parse(b []byte) error {
	if err := wire.Need("service entry", b, ServiceEntryLen); err != nil {
		return err
	}
	*e = ServiceEntry{wire.Text(b[:40]), ServiceID(be.Uint64(b[40:]))}
	return nil
}
