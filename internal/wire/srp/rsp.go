package srp

import (
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const (
	rspLen = 36

	flagResponse = 1 << 0
	flagSense    = 1 << 1
	flagOutOver  = 1 << 2
	flagOutUnder = 1 << 3
	flagInOver   = 1 << 4
	flagInUnder  = 1 << 5
)

// ResponseCode is byte 3 of an SRP_RSP's response data.
type ResponseCode uint8

// The response codes.
const (
	ResponseOK            ResponseCode = 0
	ResponseInvalidFields ResponseCode = 2
	ResponseUnsupported   ResponseCode = 4
	ResponseFailed        ResponseCode = 5
)

// Residual counts the bytes of a buffer that a command left unused
// or, if negative, those that it needed beyond the buffer.
type Residual int64

// Used returns how many bytes of a buffer of that size the command has moved.
func (r Residual) Used(size int) int { return int(max(Residual(size)-max(r, 0), 0)) }

// Overrun returns how many bytes the command needed beyond its buffer.
func (r Residual) Overrun() int { return int(max(-r, 0)) }

func parseResidual(b []byte, flags, under, over byte) Residual {
	switch n := Residual(be.Uint32(b)); {
	case flags&under != 0:
		return n
	case flags&over != 0:
		return -n
	}
	return 0
}

func (r Residual) put(b []byte, under, over byte) (flags byte) {
	be.PutUint32(b, uint32(max(r, -r)))
	return wire.Bit(r > 0, under) | wire.Bit(r < 0, over)
}

// Rsp answers a command or a task management request.
type Rsp struct {
	Tag     Tag
	Credits int32
	Status  scsi.Status
	Out, In Residual
	// Code counts if HasCode is set.
	HasCode bool
	Code    ResponseCode
	Sense   []byte
}

// Append encodes r.
func (r *Rsp) Append(b []byte) []byte {
	b, p := start(b, TypeRsp, r.Tag, rspLen)
	be.PutUint32(p[4:], uint32(r.Credits))
	p[18] = r.Out.put(p[20:], flagOutUnder, flagOutOver) | r.In.put(p[24:], flagInUnder, flagInOver) |
		wire.Bit(r.HasCode, flagResponse) | wire.Bit(len(r.Sense) > 0, flagSense)
	p[19] = byte(r.Status)
	be.PutUint32(p[28:], uint32(len(r.Sense)))
	if r.HasCode {
		be.PutUint32(p[32:], 4)
		b = append(b, 0, 0, 0, byte(r.Code))
	}
	return append(b, r.Sense...)
}

// Parse decodes an SRP_RSP.
func (r *Rsp) Parse(b []byte) error {
	tag, err := expect("SRP_RSP", b, TypeRsp, rspLen)
	if err != nil {
		return err
	}
	flags, rest := b[18], b[rspLen:]
	*r = Rsp{
		Tag:     tag,
		Credits: int32(be.Uint32(b[4:])),
		Status:  scsi.Status(b[19]),
		Out:     parseResidual(b[20:], flags, flagOutUnder, flagOutOver),
		In:      parseResidual(b[24:], flags, flagInUnder, flagInOver),
	}
	// The response data comes first, although its length comes second.
	if flags&flagResponse != 0 {
		var data []byte
		data, rest, err = take("response data", rest, be.Uint32(b[32:]))
		if err != nil {
			return err
		}
		if err := wire.Need("response data", data, 4); err != nil {
			return err
		}
		r.HasCode = true
		r.Code = ResponseCode(data[3])
	}
	if flags&flagSense != 0 {
		r.Sense, _, err = take("sense data", rest, be.Uint32(b[28:]))
	}
	return err
}
