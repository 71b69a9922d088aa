// Package scsi encodes and decodes the SCSI commands and data that a disk needs.
package scsi

import (
	"encoding/binary"
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

var be = binary.BigEndian

// Opcode is a CDB's first byte.
type Opcode uint8

// The operations.
const (
	OpTestUnitReady   Opcode = 0x00
	OpInquiry         Opcode = 0x12
	OpModeSense6      Opcode = 0x1a
	OpReadCapacity10  Opcode = 0x25
	OpRead10          Opcode = 0x28
	OpWrite10         Opcode = 0x2a
	OpSyncCache10     Opcode = 0x35
	OpUnmap           Opcode = 0x42
	OpLogSelect       Opcode = 0x4c
	OpReserveIn       Opcode = 0x5e
	OpReserveOut      Opcode = 0x5f
	OpRead16          Opcode = 0x88
	OpWrite16         Opcode = 0x8a
	OpSyncCache16     Opcode = 0x91
	OpWriteSame16     Opcode = 0x93
	OpServiceActionIn Opcode = 0x9e
	OpReportLUNs      Opcode = 0xa0
	OpMaintenanceIn   Opcode = 0xa3
	OpMaintenanceOut  Opcode = 0xa4

	// ActionReadCapacity16 is a service action of OpServiceActionIn.
	ActionReadCapacity16 = 0x10
)

var opcodeNames = map[Opcode]string{
	OpTestUnitReady:   "TEST UNIT READY",
	OpInquiry:         "INQUIRY",
	OpModeSense6:      "MODE SENSE",
	OpReadCapacity10:  "READ CAPACITY",
	OpRead10:          "READ",
	OpWrite10:         "WRITE",
	OpSyncCache10:     "SYNCHRONIZE CACHE",
	OpUnmap:           "UNMAP",
	OpLogSelect:       "LOG SELECT",
	OpReserveIn:       "PERSISTENT RESERVE IN",
	OpReserveOut:      "PERSISTENT RESERVE OUT",
	OpRead16:          "READ",
	OpWrite16:         "WRITE",
	OpSyncCache16:     "SYNCHRONIZE CACHE",
	OpWriteSame16:     "WRITE SAME",
	OpServiceActionIn: "READ CAPACITY",
	OpReportLUNs:      "REPORT LUNS",
	OpMaintenanceIn:   "REPORT TARGET PORT GROUPS",
	OpMaintenanceOut:  "SET TARGET PORT GROUPS",
}

func (o Opcode) String() string {
	if name, ok := opcodeNames[o]; ok {
		return name
	}
	return fmt.Sprintf("opcode 0x%02x", uint8(o))
}

// LBA is a logical block address.
type LBA uint64

// Extent is a run of blocks.
type Extent struct {
	LBA    LBA
	Blocks uint32
}

// CDB is a command descriptor block, padded with zeroes.
type CDB [16]byte

const (
	flagFUA   = 0x08
	flagUnmap = 0x08
)

// Read returns a READ of e.
func Read(e Extent) CDB { return transfer(OpRead10, OpRead16, e) }

// Write returns a WRITE of e.
func Write(e Extent, fua bool) CDB {
	c := transfer(OpWrite10, OpWrite16, e)
	c[1] = wire.Bit(fua, flagFUA)
	return c
}

// transfer returns a READ or WRITE. It prefers the 10-byte form, which is all that old disks know.
func transfer(short, long Opcode, e Extent) (c CDB) {
	if e.LBA+LBA(e.Blocks) <= 1<<32 && e.Blocks < 1<<16 {
		c[0] = byte(short)
		be.PutUint32(c[2:], uint32(e.LBA))
		be.PutUint16(c[7:], uint16(e.Blocks))
		return c
	}
	c[0] = byte(long)
	be.PutUint64(c[2:], uint64(e.LBA))
	be.PutUint32(c[10:], e.Blocks)
	return c
}

// WriteSame returns a WRITE SAME (16) of e, whose data is one block. With unmap, the unit may free the blocks if they
// then read the same. It has no FUA. e must not be empty: some units take that for the rest of the disk.
func WriteSame(e Extent, unmap bool) CDB {
	c := CDB{byte(OpWriteSame16), wire.Bit(unmap, flagUnmap)}
	be.PutUint64(c[2:], uint64(e.LBA))
	be.PutUint32(c[10:], e.Blocks)
	return c
}

// SyncCache returns a SYNCHRONIZE CACHE of the whole unit.
func SyncCache() CDB { return CDB{byte(OpSyncCache10)} }

// Unmap returns an UNMAP with a parameter list of n bytes.
func Unmap(n uint16) CDB { return CDB{byte(OpUnmap), 7: byte(n >> 8), 8: byte(n)} }

// Inquiry asks for n bytes of standard INQUIRY data.
func Inquiry(n uint16) CDB { return CDB{byte(OpInquiry), 3: byte(n >> 8), 4: byte(n)} }

// InquiryVPD asks for n bytes of a vital product data page.
func InquiryVPD(page Page, n uint16) CDB {
	c := Inquiry(n)
	c[1], c[2] = 1, byte(page)
	return c
}

// ModeSenseCaching asks for n bytes of the caching page, without block descriptors.
func ModeSenseCaching(n uint8) CDB { return CDB{byte(OpModeSense6), 0x08, ModePageCaching, 0, n} }

// ModeSenseControl asks for n bytes of the control page, without block descriptors.
func ModeSenseControl(n uint8) CDB { return CDB{byte(OpModeSense6), 0x08, ModePageControl, 0, n} }

// LogSelect returns a LOG SELECT that has no parameters and resets none, and so changes nothing.
func LogSelect() CDB { return CDB{byte(OpLogSelect)} }

// ReadCapacity10 returns the short READ CAPACITY.
func ReadCapacity10() CDB { return CDB{byte(OpReadCapacity10)} }

// ReadCapacity16 returns the long READ CAPACITY.
func ReadCapacity16() CDB {
	return CDB{byte(OpServiceActionIn), ActionReadCapacity16, 13: Capacity16Len}
}

// ReportLUNs asks for n bytes of the list of units.
func ReportLUNs(n uint32) CDB {
	c := CDB{byte(OpReportLUNs)}
	be.PutUint32(c[6:], n)
	return c
}

// Opcode returns the operation.
func (c *CDB) Opcode() Opcode { return Opcode(c[0]) }

// ServiceAction returns the action of a command that has several.
func (c *CDB) ServiceAction() uint8 { return c[1] & 0x1f }

// FUA reports whether a WRITE must reach the medium before it completes.
func (c *CDB) FUA() bool { return c[1]&flagFUA != 0 }

// Unmaps reports whether a WRITE SAME may free its blocks.
func (c *CDB) Unmaps() bool { return c[1]&flagUnmap != 0 }

// VPD returns the page that an INQUIRY asks for, if any.
func (c *CDB) VPD() (Page, bool) { return Page(c[2]), c[1]&1 != 0 }

// ModePage returns the page that a MODE SENSE asks for.
func (c *CDB) ModePage() uint8 { return c[2] & 0x3f }

// Extent returns the blocks of a READ, WRITE or WRITE SAME.
func (c *CDB) Extent() Extent {
	if op := c.Opcode(); op == OpRead16 || op == OpWrite16 || op == OpWriteSame16 {
		return Extent{LBA(be.Uint64(c[2:])), be.Uint32(c[10:])}
	}
	return Extent{LBA(be.Uint32(c[2:])), uint32(be.Uint16(c[7:]))}
}

// AllocationLen returns the most that a command which reports data may return.
func (c *CDB) AllocationLen() uint32 {
	switch c.Opcode() {
	case OpInquiry:
		return uint32(be.Uint16(c[3:]))
	case OpModeSense6:
		return uint32(c[4])
	case OpReadCapacity10:
		return Capacity10Len
	case OpServiceActionIn:
		return be.Uint32(c[10:])
	case OpReserveIn:
		return uint32(be.Uint16(c[7:]))
	case OpReportLUNs, OpMaintenanceIn:
		return be.Uint32(c[6:])
	default:
		return 0
	}
}
