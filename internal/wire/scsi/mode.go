package scsi

import "github.com/srpinit/srpinit/internal/wire"

// Mode pages.
const (
	ModePageCaching = 0x08
	ModePageControl = 0x0a
	ModePageAll     = 0x3f
)

// Mode is the answer to MODE SENSE (6) for the caching page.
type Mode struct {
	WriteProtected bool
	// FUA is the DPOFUA bit: the unit accepts FUA writes.
	FUA bool
	// WriteThrough is set only if the caching page is there and has WCE off.
	WriteThrough bool
}

// Append encodes m.
func (m *Mode) Append(b []byte) []byte {
	b, p := wire.Extend(b, 24)
	p[0], p[2] = 23, wire.Bit(m.WriteProtected, 0x80)|wire.Bit(m.FUA, 0x10)
	p[4], p[5], p[6] = ModePageCaching, 18, wire.Bit(!m.WriteThrough, 0x04)
	return b
}

// Parse decodes the header and, if it follows, the caching page.
func (m *Mode) Parse(b []byte) error {
	if err := wire.Need("mode data", b, 4); err != nil {
		return err
	}
	*m = Mode{WriteProtected: b[2]&0x80 != 0, FUA: b[2]&0x10 != 0}
	page, end := 4+int(b[3]), min(len(b), 1+int(b[0]))
	if page+3 <= end && b[page]&0x7f == ModePageCaching {
		m.WriteThrough = b[page+2]&0x04 == 0
	}
	return nil
}
