package scsi

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// Peripheral is INQUIRY's first byte: a qualifier and a device type.
type Peripheral uint8

// A connected disk, one that the port cannot reach now, and an address with nothing behind it.
const (
	PeripheralDisk        Peripheral = 0x00
	PeripheralUnreachable Peripheral = 0x20
	PeripheralNone        Peripheral = 0x7f
)

// MayBeDisk reports whether the unit is a disk, even one that the port cannot reach now (qualifier 001b).
func (p Peripheral) MayBeDisk() bool { return p == PeripheralDisk || p == PeripheralUnreachable }

// InquiryLen covers all of InquiryData.
const InquiryLen = 36

// InquiryData is the standard answer to INQUIRY. Its strings are printable after Parse.
type InquiryData struct {
	Peripheral                Peripheral
	TPGS                      TPGS
	Vendor, Product, Revision string
}

// Append encodes d as from an SPC-4 device that queues commands.
func (d *InquiryData) Append(b []byte) []byte {
	b = append(b, byte(d.Peripheral), 0, 6, 2, InquiryLen-5, byte(d.TPGS)<<4, 0, 2)
	return fmt.Appendf(b, "%-8.8s%-16.16s%-4.4s", d.Vendor, d.Product, d.Revision)
}

// Parse decodes standard INQUIRY data.
func (d *InquiryData) Parse(b []byte) error {
	if err := wire.Need("INQUIRY data", b, InquiryLen); err != nil {
		return err
	}
	*d = InquiryData{
		Peripheral: Peripheral(b[0]), TPGS: TPGS(b[5] >> 4 & 3),
		Vendor: wire.Text(b[8:16]), Product: wire.Text(b[16:32]), Revision: wire.Text(b[32:36]),
	}
	return nil
}
