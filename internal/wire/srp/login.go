package srp

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// Formats is the mask of buffer descriptor formats in a login. A command uses Format codes.
type Formats uint16

// The bits of Formats.
const (
	FormatsDirect   Formats = 2
	FormatsIndirect Formats = 4
)

const (
	flagMultichannel = 0x01
	flagImmediate    = 0x80

	loginReqLen     = 64
	loginReqRDMALen = 56
	loginRspLen     = 52
	loginRejLen     = 32
)

// LoginReq opens a channel.
type LoginReq struct {
	Tag      Tag
	MaxIULen uint32
	Formats  Formats
	// Multichannel keeps other channels between the same two ports; otherwise they are closed.
	Multichannel bool
	// Immediate asks for immediate data, which will start ImmediateOffset bytes into a command.
	Immediate       bool
	ImmediateOffset uint16
	Initiator       PortID
	Target          PortID
}

func (r *LoginReq) flags() byte {
	return wire.Bit(r.Multichannel, flagMultichannel) | wire.Bit(r.Immediate, flagImmediate)
}

// Append encodes r for IB CM.
func (r *LoginReq) Append(b []byte) []byte {
	b, p := start(b, TypeLoginReq, r.Tag, loginReqLen)
	be.PutUint32(p[16:], r.MaxIULen)
	be.PutUint16(p[24:], uint16(r.Formats))
	p[26] = r.flags()
	be.PutUint16(p[28:], r.ImmediateOffset)
	copy(p[32:], r.Initiator[:])
	copy(p[48:], r.Target[:])
	return b
}

// Parse decodes a request that came over IB CM.
func (r *LoginReq) Parse(b []byte) error {
	tag, err := expect("SRP_LOGIN_REQ", b, TypeLoginReq, loginReqLen)
	if err != nil {
		return err
	}
	*r = LoginReq{
		Tag:             tag,
		MaxIULen:        be.Uint32(b[16:]),
		Formats:         Formats(be.Uint16(b[24:])),
		Multichannel:    b[26]&flagMultichannel != 0,
		Immediate:       b[26]&flagImmediate != 0,
		ImmediateOffset: be.Uint16(b[28:]),
		Initiator:       PortID(b[32:]),
		Target:          PortID(b[48:]),
	}
	return nil
}

// LoginReqRDMA is a LoginReq in the shorter layout that fits behind RDMA CM's header.
type LoginReqRDMA LoginReq

// Append encodes r.
func (r *LoginReqRDMA) Append(b []byte) []byte {
	b, p := wire.Extend(b, loginReqRDMALen)
	be.PutUint64(p, uint64(r.Tag))
	be.PutUint16(p[8:], uint16(r.Formats))
	p[10] = (*LoginReq)(r).flags()
	p[11] = byte(TypeLoginReq)
	be.PutUint32(p[12:], r.MaxIULen)
	copy(p[16:], r.Initiator[:])
	copy(p[32:], r.Target[:])
	be.PutUint16(p[48:], r.ImmediateOffset)
	return b
}

// Parse decodes a request that came over RDMA CM.
func (r *LoginReqRDMA) Parse(b []byte) error {
	if err := wire.Need("SRP_LOGIN_REQ", b, loginReqRDMALen); err != nil {
		return err
	}
	if Type(b[11]) != TypeLoginReq {
		return fmt.Errorf("SRP_LOGIN_REQ has type 0x%02x: %w", b[11], wire.ErrMalformed)
	}
	*r = LoginReqRDMA{
		Tag:             Tag(be.Uint64(b)),
		Formats:         Formats(be.Uint16(b[8:])),
		Multichannel:    b[10]&flagMultichannel != 0,
		Immediate:       b[10]&flagImmediate != 0,
		MaxIULen:        be.Uint32(b[12:]),
		Initiator:       PortID(b[16:]),
		Target:          PortID(b[32:]),
		ImmediateOffset: be.Uint16(b[48:]),
	}
	return nil
}

// LoginRsp accepts a login.
type LoginRsp struct {
	Tag          Tag
	RequestLimit int32
	// MaxITIULen limits IUs from initiator to target, and MaxTIIULen those the other way.
	MaxITIULen uint32
	MaxTIIULen uint32
	Formats    Formats
	Immediate  bool
}

// Append encodes r.
func (r *LoginRsp) Append(b []byte) []byte {
	b, p := start(b, TypeLoginRsp, r.Tag, loginRspLen)
	be.PutUint32(p[4:], uint32(r.RequestLimit))
	be.PutUint32(p[16:], r.MaxITIULen)
	be.PutUint32(p[20:], r.MaxTIIULen)
	be.PutUint16(p[24:], uint16(r.Formats))
	p[26] = wire.Bit(r.Immediate, flagImmediate)
	return b
}

// Parse decodes an SRP_LOGIN_RSP.
func (r *LoginRsp) Parse(b []byte) error {
	tag, err := expect("SRP_LOGIN_RSP", b, TypeLoginRsp, loginRspLen)
	if err != nil {
		return err
	}
	*r = LoginRsp{
		Tag:          tag,
		RequestLimit: int32(be.Uint32(b[4:])),
		MaxITIULen:   be.Uint32(b[16:]),
		MaxTIIULen:   be.Uint32(b[20:]),
		Formats:      Formats(be.Uint16(b[24:])),
		Immediate:    b[26]&flagImmediate != 0,
	}
	return nil
}

// RejectReason is why a target refused a login.
type RejectReason uint32

// The reasons, by their names in the standard.
const (
	RejectUnableToEstablish RejectReason = 0x0001_0000 + iota
	RejectInsufficientResources
	RejectIUTooLarge
	RejectUnableToAssociate
	RejectUnsupportedFormat
	RejectMultichannelUnsupported
	RejectChannelLimit
)

var rejectText = map[RejectReason]string{
	RejectUnableToEstablish:       "unable to establish the channel",
	RejectInsufficientResources:   "insufficient resources",
	RejectIUTooLarge:              "requested IU length too large",
	RejectUnableToAssociate:       "unable to associate the channel",
	RejectUnsupportedFormat:       "unsupported descriptor format",
	RejectMultichannelUnsupported: "multiple channels not supported",
	RejectChannelLimit:            "channel limit reached",
}

func (r RejectReason) String() string { return coded(uint32(r), rejectText[r]) }

func coded(code uint32, meaning string) string {
	if meaning == "" {
		return fmt.Sprintf("0x%08x", code)
	}
	return fmt.Sprintf("0x%08x (%s)", code, meaning)
}

// LoginRej refuses a login.
type LoginRej struct {
	Tag     Tag
	Reason  RejectReason
	Formats Formats
}

// Append encodes r.
func (r *LoginRej) Append(b []byte) []byte {
	b, p := start(b, TypeLoginRej, r.Tag, loginRejLen)
	be.PutUint32(p[4:], uint32(r.Reason))
	be.PutUint16(p[24:], uint16(r.Formats))
	return b
}

// Parse decodes an SRP_LOGIN_REJ.
func (r *LoginRej) Parse(b []byte) error {
	tag, err := expect("SRP_LOGIN_REJ", b, TypeLoginRej, loginRejLen)
	if err != nil {
		return err
	}
	*r = LoginRej{tag, RejectReason(be.Uint32(b[4:])), Formats(be.Uint16(b[24:]))}
	return nil
}
