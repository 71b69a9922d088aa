package ib

import "github.com/srpinit/srpinit/internal/wire"

// The connection manager's messages. Each fills a MAD's data.
const (
	AttrREQ  Attribute = 0x0010
	AttrMRA  Attribute = 0x0011
	AttrREJ  Attribute = 0x0012
	AttrREP  Attribute = 0x0013
	AttrRTU  Attribute = 0x0014
	AttrDREQ Attribute = 0x0015
	AttrDREP Attribute = 0x0016
)

// CommID names one end of a connection.
type CommID uint32

// CommIDs opens every CM message, and is all that we use of RTU and DREP.
// Local is always the sender's ID. A REQ has no Remote.
type CommIDs struct {
	Local, Remote CommID
}

// Append encodes an RTU or a DREP.
func (c *CommIDs) Append(b []byte) []byte {
	b, _ = c.start(b)
	return b
}

func (c *CommIDs) start(b []byte) (whole, message []byte) {
	b, p := wire.Extend(b, MADDataLen)
	be.PutUint32(p, uint32(c.Local))
	be.PutUint32(p[4:], uint32(c.Remote))
	return b, p
}

// Parse decodes the IDs of any CM message.
func (c *CommIDs) Parse(b []byte) error {
	if err := wire.Need("CM message", b, MADDataLen); err != nil {
		return err
	}
	*c = CommIDs{CommID(be.Uint32(b)), CommID(be.Uint32(b[4:]))}
	return nil
}

// DREQ asks to disconnect.
type DREQ struct {
	CommIDs
	// RemoteQPN is the recipient's queue pair.
	RemoteQPN QPN
}

// Append encodes d.
func (d *DREQ) Append(b []byte) []byte {
	b, p := d.start(b)
	put24(p[8:], uint32(d.RemoteQPN))
	return b
}

// Parse decodes a DREQ.
func (d *DREQ) Parse(b []byte) error {
	if err := d.CommIDs.Parse(b); err != nil {
		return err
	}
	d.RemoteQPN = QPN(get24(b[8:]))
	return nil
}

// Subject says which message an MRA or a REJ answers.
type Subject uint8

// The subjects.
const (
	SubjectREQ Subject = iota
	SubjectREP
	SubjectOther
)

// MRA says that a message arrived and its answer will take a while.
type MRA struct {
	CommIDs
	Subject        Subject
	ServiceTimeout Timeout
}

// Append encodes m.
func (m *MRA) Append(b []byte) []byte {
	b, p := m.start(b)
	p[8], p[9] = byte(m.Subject)<<6, byte(m.ServiceTimeout)<<3
	return b
}

// Parse decodes an MRA.
func (m *MRA) Parse(b []byte) error {
	if err := m.CommIDs.Parse(b); err != nil {
		return err
	}
	m.Subject = Subject(b[8] >> 6)
	m.ServiceTimeout = Timeout(b[9] >> 3)
	return nil
}
