// Package srp encodes and decodes the information units (IUs) of the SCSI RDMA Protocol.
package srp

import (
	"encoding/binary"
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

var be = binary.BigEndian

// Type is an IU's first byte.
type Type uint8

// The IU types.
const (
	TypeLoginReq Type = 0x00
	TypeTskMgmt  Type = 0x01
	TypeCmd      Type = 0x02
	TypeILogout  Type = 0x03
	TypeCredRsp  Type = 0x41
	TypeAERRsp   Type = 0x42
	TypeTLogout  Type = 0x80
	TypeCredReq  Type = 0x81
	TypeAERReq   Type = 0x82
	TypeLoginRsp Type = 0xc0
	TypeRsp      Type = 0xc1
	TypeLoginRej Type = 0xc2
)

// Tag pairs a request with its response.
type Tag uint64

// headerLen covers the type and the tag, which every IU has at the same place.
const headerLen = 16

// Peek returns the type and the tag of any IU.
func Peek(b []byte) (Type, Tag, error) {
	if err := wire.Need("IU", b, headerLen); err != nil {
		return 0, 0, err
	}
	return Type(b[0]), Tag(be.Uint64(b[8:])), nil
}

// AppendBare encodes an IU that has only a type and a tag: CRED_RSP, AER_RSP or I_LOGOUT.
func AppendBare(b []byte, t Type, tag Tag) []byte {
	b, _ = start(b, t, tag, headerLen)
	return b
}

func start(b []byte, t Type, tag Tag, n int) (whole, iu []byte) {
	b, p := wire.Extend(b, n)
	p[0] = byte(t)
	be.PutUint64(p[8:], uint64(tag))
	return b, p
}

// expect checks that b is an IU of type t with at least n bytes, and returns its tag.
func expect(name string, b []byte, t Type, n int) (Tag, error) {
	if err := wire.Need(name, b, n); err != nil {
		return 0, err
	}
	if Type(b[0]) != t {
		return 0, fmt.Errorf("%s has type 0x%02x: %w", name, b[0], wire.ErrMalformed)
	}
	return Tag(be.Uint64(b[8:])), nil
}

// take splits n bytes off b, where n came from the wire.
func take(name string, b []byte, n uint32) (field, rest []byte, err error) {
	if uint64(n) > uint64(len(b)) {
		return nil, nil, fmt.Errorf("%s: %d of %d bytes: %w", name, len(b), n, wire.ErrTruncated)
	}
	return b[:n], b[n:], nil
}
