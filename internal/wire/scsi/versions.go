package scsi

import "github.com/srpinit/srpinit/internal/wire"

// InquiryVersionsLen covers standard INQUIRY data up to the end of its version descriptors.
const InquiryVersionsLen = 74

const versionsOffset = 58

// Versions is the version descriptors of standard INQUIRY data: the standards that a unit claims. Unused ones are 0.
type Versions [8]uint16

// Extend adds v to what [InquiryData.Append] has put in an empty buffer.
func (v *Versions) Extend(inquiry []byte) []byte {
	b, _ := wire.Extend(inquiry, versionsOffset-InquiryLen)
	for _, version := range v {
		b = be.AppendUint16(b, version)
	}
	b[4] = InquiryVersionsLen - 5
	return b
}

// Parse decodes standard INQUIRY data, which may end before any descriptor.
func (v *Versions) Parse(b []byte) error {
	if err := wire.Need("INQUIRY data", b, InquiryLen); err != nil {
		return err
	}
	*v = Versions{}
	end := min(len(b), 5+int(b[4]), InquiryVersionsLen)
	for i := 0; versionsOffset+2*i+2 <= end; i++ {
		v[i] = be.Uint16(b[versionsOffset+2*i:])
	}
	return nil
}
