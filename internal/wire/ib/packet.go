package ib

import (
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire"
)

// Opcode is the BTH's operation code.
type Opcode uint8

// The opcodes that SRP uses. All but the last two belong to the reliable connection service.
const (
	SendFirst          Opcode = 0x00
	SendMiddle         Opcode = 0x01
	SendLast           Opcode = 0x02
	SendOnly           Opcode = 0x04
	WriteFirst         Opcode = 0x06
	WriteMiddle        Opcode = 0x07
	WriteLast          Opcode = 0x08
	WriteOnly          Opcode = 0x0a
	ReadRequest        Opcode = 0x0c
	ReadResponseFirst  Opcode = 0x0d
	ReadResponseMiddle Opcode = 0x0e
	ReadResponseLast   Opcode = 0x0f
	ReadResponseOnly   Opcode = 0x10
	Acknowledge        Opcode = 0x11
	UDSendOnly         Opcode = 0x64
	CNP                Opcode = 0x81
)

// Reliable reports whether o belongs to the reliable connection service.
func (o Opcode) Reliable() bool { return o < 0x20 }

// Response reports whether o travels from responder to requester.
func (o Opcode) Response() bool { return o >= ReadResponseFirst && o <= Acknowledge }

func (o Opcode) hasRETH() bool { return o == WriteFirst || o == WriteOnly || o == ReadRequest }
func (o Opcode) hasAETH() bool { return o.Response() && o != ReadResponseMiddle }

func (o Opcode) headerLen() int {
	switch {
	case o.hasRETH():
		return bthLen + 16
	case o.hasAETH():
		return bthLen + 4
	case o == UDSendOnly:
		return bthLen + 8
	case o == CNP:
		return bthLen + 16 // reserved
	}
	return bthLen
}

// Syndrome is the AETH's verdict on a request.
type Syndrome uint8

// The syndromes. ACK carries no credit count; RNRNAK is added to a timer code.
const (
	ACK               Syndrome = 0x1f
	RNRNAK            Syndrome = 0x20
	NAKSequence       Syndrome = 0x60
	NAKInvalidRequest Syndrome = 0x61
	NAKRemoteAccess   Syndrome = 0x62
)

// IsACK reports whether s is positive, whatever its credit count.
func (s Syndrome) IsACK() bool { return s&0x60 == 0 }

// IsRNR reports whether s says that the receiver was not ready.
func (s Syndrome) IsRNR() bool { return s&0x60 == RNRNAK }

// RNRDelay returns the wait that an RNR NAK asks for. From code 2 on, the
// waits alternate between 20 and 30 µs times a power of two; code 0 counts as 32.
func (s Syndrome) RNRDelay() time.Duration {
	code := s & 0x1f
	switch code {
	case 0:
		code = 32
	case 1:
		return 10 * time.Microsecond
	}
	return time.Duration(20+10*(code&1)) * time.Microsecond << (code/2 - 1)
}

const (
	bthLen = 12
	// ICRCLen is the size of the checksum that ends every packet.
	ICRCLen = 4
	// MaxPacketLen is the largest UDP payload: BTH, RETH, 4096 bytes and the ICRC.
	MaxPacketLen = bthLen + 16 + 4096 + ICRCLen
	// LinkOverhead is what a link must carry besides the path MTU, over IPv6.
	LinkOverhead = 40 + 8 + bthLen + 16 + ICRCLen
)

// RETH names remote memory.
type RETH struct {
	Addr uint64
	Key  RKey
	Len  uint32
}

// AETH answers a request.
type AETH struct {
	Syndrome Syndrome
	MSN      uint32
}

// DETH addresses a datagram.
type DETH struct {
	QKey  uint32
	SrcQP QPN
}

// Packet is a transport packet. The opcode says which extended headers count.
type Packet struct {
	Opcode  Opcode
	AckReq  bool
	PKey    PKey
	DestQP  QPN
	PSN     PSN
	RETH    RETH
	AETH    AETH
	DETH    DETH
	Payload []byte
}

// Len returns the size of p on the wire, with padding and ICRC.
func (p *Packet) Len() int { return p.Opcode.headerLen() + len(p.Payload) + p.pad() + ICRCLen }

// Append encodes p, leaving a zero ICRC for ICRC.Seal.
func (p *Packet) Append(b []byte) []byte {
	b, _ = wire.Extend(append(p.appendHeader(b), p.Payload...), p.pad()+ICRCLen)
	return b
}

func (p *Packet) pad() int { return -len(p.Payload) & 3 }

func (p *Packet) appendHeader(b []byte) []byte {
	b, h := wire.Extend(b, p.Opcode.headerLen())
	h[0] = byte(p.Opcode)
	h[1] = byte(p.pad() << 4)
	be.PutUint16(h[2:], uint16(p.PKey))
	h[4] = wire.Bit(p.Opcode == CNP, 0x40) // BECN
	put24(h[5:], uint32(p.DestQP))
	h[8] = wire.Bit(p.AckReq, 0x80)
	put24(h[9:], uint32(p.PSN))
	switch x := h[bthLen:]; {
	case p.Opcode.hasRETH():
		be.PutUint64(x, p.RETH.Addr)
		be.PutUint32(x[8:], uint32(p.RETH.Key))
		be.PutUint32(x[12:], p.RETH.Len)
	case p.Opcode.hasAETH():
		x[0] = byte(p.AETH.Syndrome)
		put24(x[1:], p.AETH.MSN)
	case p.Opcode == UDSendOnly:
		be.PutUint32(x, p.DETH.QKey)
		put24(x[5:], uint32(p.DETH.SrcQP))
	}
	return b
}

// Parse decodes a UDP payload without checking its ICRC.
// The extended headers of an unknown opcode end up in Payload.
func (p *Packet) Parse(b []byte) error {
	if err := wire.Need("BTH", b, bthLen); err != nil {
		return err
	}
	op, pad := Opcode(b[0]), int(b[1]>>4&3)
	if err := wire.Need("packet", b, op.headerLen()+pad+ICRCLen); err != nil {
		return err
	}
	if version := b[1] & 0xf; version != 0 || len(b)%4 != 0 {
		return fmt.Errorf("packet of %d bytes, version %d: %w", len(b), version, wire.ErrMalformed)
	}
	*p = Packet{
		Opcode:  op,
		AckReq:  b[8]&0x80 != 0,
		PKey:    PKey(be.Uint16(b[2:])),
		DestQP:  QPN(get24(b[5:])),
		PSN:     PSN(get24(b[9:])),
		Payload: b[op.headerLen() : len(b)-pad-ICRCLen],
	}
	switch x := b[bthLen:]; {
	case op.hasRETH():
		p.RETH = RETH{be.Uint64(x), RKey(be.Uint32(x[8:])), be.Uint32(x[12:])}
	case op.hasAETH():
		p.AETH = AETH{Syndrome(x[0]), get24(x[1:])}
	case op == UDSendOnly:
		p.DETH = DETH{be.Uint32(x), QPN(get24(x[5:]))}
	}
	return nil
}
