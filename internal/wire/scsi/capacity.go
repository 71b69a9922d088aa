package scsi

import (
	"math"

	"github.com/srpinit/srpinit/internal/wire"
)

// The sizes of the two answers to READ CAPACITY.
const (
	Capacity10Len = 8
	Capacity16Len = 32
)

// Capacity is the answer to READ CAPACITY (16).
type Capacity struct {
	LastLBA   LBA
	BlockSize uint32
	Thin      bool
	// ReadsZeroes says that an unmapped block reads as zeros.
	ReadsZeroes bool
	// A physical block has 2^PhysicalShift blocks. LowestAligned is the first block that starts one.
	PhysicalShift uint8
	LowestAligned LBA
}

const (
	physicalShiftMask = 0x0f
	lowestAlignedMask = 0x3fff
)

// Append encodes c.
func (c *Capacity) Append(b []byte) []byte {
	b, p := wire.Extend(b, Capacity16Len)
	be.PutUint64(p, uint64(c.LastLBA))
	be.PutUint32(p[8:], c.BlockSize)
	p[13] = c.PhysicalShift & physicalShiftMask
	be.PutUint16(p[14:], uint16(c.LowestAligned&lowestAlignedMask))
	p[14] |= wire.Bit(c.Thin, 0x80) | wire.Bit(c.ReadsZeroes, 0x40)
	return b
}

// Parse decodes the long answer.
func (c *Capacity) Parse(b []byte) error {
	if err := wire.Need("capacity", b, 16); err != nil {
		return err
	}
	*c = Capacity{
		LastLBA: LBA(be.Uint64(b)), BlockSize: be.Uint32(b[8:]), Thin: b[14]&0x80 != 0, ReadsZeroes: b[14]&0x40 != 0,
		PhysicalShift: b[13] & physicalShiftMask, LowestAligned: LBA(be.Uint16(b[14:]) & lowestAlignedMask),
	}
	return nil
}

// Capacity10 is the answer to READ CAPACITY (10). A LastLBA of 32 ones means that it did not fit.
type Capacity10 Capacity

// Append encodes c.
func (c *Capacity10) Append(b []byte) []byte {
	b = be.AppendUint32(b, uint32(min(c.LastLBA, math.MaxUint32)))
	return be.AppendUint32(b, c.BlockSize)
}

// Parse decodes the short answer.
func (c *Capacity10) Parse(b []byte) error {
	if err := wire.Need("capacity", b, Capacity10Len); err != nil {
		return err
	}
	*c = Capacity10{LastLBA: LBA(be.Uint32(b)), BlockSize: be.Uint32(b[4:])}
	return nil
}
