package scsi

import "github.com/srpinit/srpinit/internal/wire"

// BlockLimits is the body of the block limits page. Sizes are in blocks; zero is unstated.
type BlockLimits struct {
	// OptimalGranularity is the size of which a transfer should be a multiple.
	OptimalGranularity uint16
	MaxTransfer        uint32
	OptimalTransfer    uint32
	MaxUnmap           uint32
	MaxUnmapExtents    uint32
	// UnmapGranularity is the size in which the unit frees space. One such piece starts at UnmapAlignment.
	UnmapGranularity uint32
	UnmapAlignment   uint32
	MaxWriteSame     uint64
}

// alignmentValid is the UGAVALID bit.
const alignmentValid = 1 << 31

// Append encodes l. It sets WSNZ: a WRITE SAME of no blocks is an error.
func (l *BlockLimits) Append(b []byte) []byte {
	b, p := wire.Extend(b, 60)
	p[0] = 1
	be.PutUint16(p[2:], l.OptimalGranularity)
	be.PutUint32(p[4:], l.MaxTransfer)
	be.PutUint32(p[8:], l.OptimalTransfer)
	be.PutUint32(p[16:], l.MaxUnmap)
	be.PutUint32(p[20:], l.MaxUnmapExtents)
	be.PutUint32(p[24:], l.UnmapGranularity)
	if l.UnmapAlignment != 0 {
		be.PutUint32(p[28:], alignmentValid|l.UnmapAlignment)
	}
	be.PutUint64(p[32:], l.MaxWriteSame)
	return b
}

// Parse decodes the body, which is short on an old unit.
func (l *BlockLimits) Parse(b []byte) error {
	if err := wire.Need("block limits", b, 8); err != nil {
		return err
	}
	*l = BlockLimits{OptimalGranularity: be.Uint16(b[2:]), MaxTransfer: be.Uint32(b[4:])}
	if len(b) >= 12 {
		l.OptimalTransfer = be.Uint32(b[8:])
	}
	if len(b) >= 24 {
		l.MaxUnmap, l.MaxUnmapExtents = be.Uint32(b[16:]), be.Uint32(b[20:])
	}
	if len(b) >= 40 {
		l.UnmapGranularity, l.MaxWriteSame = be.Uint32(b[24:]), be.Uint64(b[32:])
		if alignment := be.Uint32(b[28:]); alignment&alignmentValid != 0 {
			l.UnmapAlignment = alignment &^ alignmentValid
		}
	}
	return nil
}

// Provisioning is the body of the logical block provisioning page.
type Provisioning struct {
	Unmap bool
	// WriteSame is the LBPWS bit: WRITE SAME (16) can free the blocks that it writes.
	WriteSame bool
	// ReadsZeroes is the LBPRZ field: a freed block reads as zeroes.
	ReadsZeroes bool
}

// Append encodes p as from a thin unit.
func (p *Provisioning) Append(b []byte) []byte {
	flags := wire.Bit(p.Unmap, 0x80) | wire.Bit(p.WriteSame, 0x40) | wire.Bit(p.ReadsZeroes, 0x04)
	return append(b, 0, flags, 2, 0)
}

// Parse decodes the body.
func (p *Provisioning) Parse(b []byte) error {
	if err := wire.Need("provisioning page", b, 4); err != nil {
		return err
	}
	*p = Provisioning{Unmap: b[1]&0x80 != 0, WriteSame: b[1]&0x40 != 0, ReadsZeroes: b[1]&0x04 != 0}
	return nil
}
