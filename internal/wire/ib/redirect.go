package ib

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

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

// Addr is where datagrams go. On RoCE it has no LID.
type Addr struct {
	LID  LID
	GID  GID
	QPN  QPN
	PKey PKey
	SL   uint8
}

// Redirected returns where a ClassPortInfo sends requests that went to a.
func (a Addr) Redirected(classPortInfo []byte) (Addr, error) {
	var r Redirect
	if err := r.Parse(classPortInfo); err != nil {
		return a, err
	}
	if r.QKey != 0 && r.QKey != GSIQKey {
		return a, fmt.Errorf("queue pair 1 cannot use Q_Key 0x%08x", r.QKey)
	}
	to := Addr{LID: r.LID, GID: r.GID, QPN: r.QPN, PKey: r.PKey, SL: r.SL}
	if r.GID == (GID{}) && (r.LID == 0 || a.LID == 0) { // another queue pair of the same port
		to.GID, to.LID = a.GID, a.LID
	} else if a.LID == 0 {
		to.LID = 0 // a port without LIDs goes by the GID alone
	}
	return to, nil
}
