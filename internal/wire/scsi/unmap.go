package scsi

import "github.com/srpinit/srpinit/internal/wire"

// UnmapList is UNMAP's parameter list.
type UnmapList struct {
	Extents []Extent
}

// Append encodes l.
func (l *UnmapList) Append(b []byte) []byte {
	n := uint16(16 * len(l.Extents))
	b = be.AppendUint16(b, n+6)
	b = be.AppendUint16(b, n)
	b = append(b, 0, 0, 0, 0)
	for _, e := range l.Extents {
		b = be.AppendUint64(b, uint64(e.LBA))
		b = be.AppendUint32(b, e.Blocks)
		b = append(b, 0, 0, 0, 0)
	}
	return b
}

// Parse decodes a parameter list.
func (l *UnmapList) Parse(b []byte) error {
	if err := wire.Need("UNMAP list", b, 8); err != nil {
		return err
	}
	end := 8 + int(be.Uint16(b[2:]))
	if err := wire.Need("UNMAP list", b, end); err != nil {
		return err
	}
	l.Extents = nil
	for b = b[8:end]; len(b) >= 16; b = b[16:] {
		l.Extents = append(l.Extents, Extent{LBA(be.Uint64(b)), be.Uint32(b[8:])})
	}
	return nil
}
