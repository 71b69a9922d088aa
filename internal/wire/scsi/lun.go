package scsi

import (
	"math/bits"

	"github.com/srpinit/srpinit/internal/wire"
)

// LUN is a logical unit's address, which goes back to the target exactly as it came.
type LUN [8]byte

// NewLUN returns the address that Number maps to n.
func NewLUN(n uint64) (l LUN) {
	be.PutUint64(l[:], reverseLevels(n))
	return l
}

// Number returns the number that Linux shows for l: the first level is in the low 16 bits.
func (l LUN) Number() uint64 { return reverseLevels(be.Uint64(l[:])) }

func reverseLevels(n uint64) uint64 {
	const low = 0x0000ffff_0000ffff
	n = bits.RotateLeft64(n, 32)
	return n&low<<16 | n>>16&low
}

// LUNList is the answer to REPORT LUNS.
type LUNList struct {
	LUNs []LUN
	// Total is how many units the target has, which may be more than fitted.
	Total int
}

// LUNListLen returns the size of a list of n units.
func LUNListLen(n int) int { return 8 + 8*n }

// Append encodes l.
func (l *LUNList) Append(b []byte) []byte {
	b = append(be.AppendUint32(b, uint32(8*l.Total)), 0, 0, 0, 0)
	for _, lun := range l.LUNs {
		b = append(b, lun[:]...)
	}
	return b
}

// Parse decodes as much of the list as b holds.
func (l *LUNList) Parse(b []byte) error {
	if err := wire.Need("LUN list", b, 8); err != nil {
		return err
	}
	*l = LUNList{Total: int(be.Uint32(b) / 8)}
	for b = b[8:]; len(b) >= 8 && len(l.LUNs) < l.Total; b = b[8:] {
		l.LUNs = append(l.LUNs, LUN(b))
	}
	return nil
}
