package ib

import "github.com/srpinit/srpinit/internal/wire"

// Redirect is the part of ClassPortInfo that says where a class is served.
type Redirect struct {
	GID  GID
	SL   uint8
	LID  LID
	PKey PKey
	QPN  QPN
	QKey uint32
}

const classPortInfoLen = 72

// Append encodes a ClassPortInfo that holds only r.
func (r *Redirect) Append(b []byte) []byte {
	b, p := wire.Extend(b, classPortInfoLen)
	p[0] = 1
	copy(p[8:], r.GID[:])
	p[25] = r.SL << 4
	be.PutUint16(p[28:], uint16(r.LID))
	be.PutUint16(p[30:], uint16(r.PKey))
	put24(p[33:], uint32(r.QPN))
	be.PutUint32(p[36:], r.QKey)
	return b
}

// Parse decodes a ClassPortInfo.
func (r *Redirect) Parse(b []byte) error {
	if err := wire.Need("ClassPortInfo", b, classPortInfoLen); err != nil {
		return err
	}
	*r = Redirect{
		GID:  GID(b[8:]),
		SL:   b[25] >> 4,
		LID:  LID(be.Uint16(b[28:])),
		PKey: PKey(be.Uint16(b[30:])),
		QPN:  QPN(get24(b[33:])),
		QKey: be.Uint32(b[36:]),
	}
	return nil
}
