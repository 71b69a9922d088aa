package scsi

import "github.com/srpinit/srpinit/internal/wire"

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
