package scsi

import (
	"encoding/hex"
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// Page is a vital product data page.
type Page uint8

// The pages.
const (
	PageSupported      Page = 0x00
	PageSerial         Page = 0x80
	PageIdentification Page = 0x83
	PageBlockLimits    Page = 0xb0
	PageProvisioning   Page = 0xb2
)

// VPD is a page with its header taken off.
type VPD struct {
	Page Page
	Body []byte
}

// VPDHeaderLen is what precedes a page's body.
const VPDHeaderLen = 4

// Append encodes v as from a disk.
func (v *VPD) Append(b []byte) []byte {
	b = append(b, byte(PeripheralDisk), byte(v.Page))
	b = be.AppendUint16(b, uint16(len(v.Body)))
	return append(b, v.Body...)
}

// VPDLen returns the size of the whole page that starts in b, or 0 without a header.
func VPDLen(b []byte) int {
	if len(b) < VPDHeaderLen {
		return 0
	}
	return VPDHeaderLen + int(be.Uint16(b[2:]))
}

// Parse decodes a whole page.
func (v *VPD) Parse(b []byte) error {
	if err := wire.Need("VPD page", b, max(VPDLen(b), VPDHeaderLen)); err != nil {
		return err
	}
	*v = VPD{Page(b[1]), b[VPDHeaderLen:VPDLen(b)]}
	return nil
}

// The designator types that can name a unit.
const (
	designatorT10  = 1
	designatorEUI  = 2
	designatorNAA  = 3
	designatorName = 8
)

// AppendNAA encodes the body of an identification page with one NAA designator.
func AppendNAA(b, naa []byte) []byte {
	return append(append(b, 1, designatorNAA, 0, byte(len(naa))), naa...)
}

// ParseWWID returns the best name of the unit itself in the body of an identification page,
// spelled as in Linux's sysfs, or "" if there is none. The result is printable.
func ParseWWID(b []byte) (string, error) {
	best, bestRank := "", 0
	for len(b) > 0 {
		if len(b) < 4 || len(b) < 4+int(b[3]) {
			return "", fmt.Errorf("designator: %w", wire.ErrTruncated)
		}
		association, kind, id := b[1]>>4&3, b[1]&0xf, b[4:4+int(b[3])]
		b = b[4+len(id):]
		if association != 0 || len(id) == 0 { // a port's name differs from path to path
			continue
		}
		name, rank := "", 0
		switch kind {
		case designatorNAA:
			name, rank = "naa."+hex.EncodeToString(id), 4<<8+len(id)
		case designatorEUI:
			name, rank = "eui."+hex.EncodeToString(id), 3<<8+len(id)
		case designatorName:
			name, rank = wire.Text(id), 2<<8
		case designatorT10:
			name, rank = "t10."+wire.Text(id), 1<<8
		}
		if rank > bestRank {
			best, bestRank = name, rank
		}
	}
	return best, nil
}
