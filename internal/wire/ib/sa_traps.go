package ib

import "github.com/srpinit/srpinit/internal/wire"

// Trap is the number of a generic trap.
type Trap uint16

// The traps that tell of ports.
const (
	TrapInService    Trap = 64
	TrapOutOfService Trap = 65
	TrapCapabilities Trap = 144
)

// InformInfo subscribes queue pair 1 to a generic trap from any port, or ends that.
type InformInfo struct {
	Trap      Trap
	Subscribe bool
}

const informInfoLen = 36

// Append encodes i.
func (i *InformInfo) Append(b []byte) []byte {
	const anyLID, anyType, anyProducer, oneSecond = 0xffff, 0xffff, 0xffffff, 18
	b, p := wire.Extend(b, informInfoLen)
	be.PutUint16(p[16:], anyLID)
	p[22] = 1
	p[23] = wire.Bit(i.Subscribe, 1)
	be.PutUint16(p[24:], anyType)
	be.PutUint16(p[26:], uint16(i.Trap))
	put24(p[28:], uint32(GSIQPN))
	p[31] = oneSecond
	put24(p[33:], anyProducer)
	return b
}

// Parse decodes an InformInfo.
func (i *InformInfo) Parse(b []byte) error {
	if err := wire.Need("InformInfo", b, informInfoLen); err != nil {
		return err
	}
	*i = InformInfo{Trap(be.Uint16(b[26:])), b[23] != 0}
	return nil
}

// Notice is a reported trap. A vendor's notice is the zero value.
type Notice struct {
	Trap Trap
	// GID is the port of traps 64 and 65.
	GID GID
	// LID is the port of trap 144, and Capabilities its new mask.
	LID          LID
	Capabilities Capabilities
}

const noticeLen, noticeGeneric = 80, 0x80

// Append encodes n.
func (n *Notice) Append(b []byte) []byte {
	b, p := wire.Extend(b, noticeLen)
	p[0] = noticeGeneric
	be.PutUint16(p[4:], uint16(n.Trap))
	copy(p[16:], n.GID[:])
	if n.Trap == TrapCapabilities {
		be.PutUint16(p[12:], uint16(n.LID))
		be.PutUint32(p[16:], uint32(n.Capabilities))
	}
	return b
}

// Parse decodes a Notice.
func (n *Notice) Parse(b []byte) error {
	if err := wire.Need("Notice", b, noticeLen); err != nil {
		return err
	}
	*n = Notice{}
	if b[0]&noticeGeneric == 0 {
		return nil
	}
	n.Trap = Trap(be.Uint16(b[4:]))
	switch n.Trap {
	case TrapInService, TrapOutOfService:
		n.GID = GID(b[16:])
	case TrapCapabilities:
		n.LID = LID(be.Uint16(b[12:]))
		n.Capabilities = Capabilities(be.Uint32(b[16:]))
	}
	return nil
}
