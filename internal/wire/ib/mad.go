package ib

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// Every management datagram has MADLen bytes and starts with the common header.
const (
	MADLen       = 256
	MADHeaderLen = 24
	MADDataLen   = MADLen - MADHeaderLen
)

type (
	// Class is a management class.
	Class uint8
	// Method is a management method.
	Method uint8
	// Attribute identifies an attribute within its class.
	Attribute uint16
	// TID is a transaction ID.
	TID uint64
	// Status is a response's status word.
	Status uint16
)

// Classes, with the versions that we speak.
const (
	ClassSA Class = 0x03
	ClassDM Class = 0x06
	ClassCM Class = 0x07

	VersionSA = 2
	VersionDM = 1
	VersionCM = 2
)

// Methods. Every response has the bit MethodResponse.
const (
	MethodGet      Method = 0x01
	MethodSet      Method = 0x02
	MethodSend     Method = 0x03
	MethodReport   Method = 0x06
	MethodGetTable Method = 0x12
	MethodResponse Method = 0x80
	MethodGetResp  Method = 0x81
)

// Busy and redirect are flags. The rest are values of the three bits in StatusCodeMask.
const (
	StatusBusy         Status = 0x0001
	StatusRedirect     Status = 0x0002
	StatusBadVersion   Status = 0x0004
	StatusBadMethod    Status = 0x0008
	StatusBadAttribute Status = 0x000c
	StatusBadValue     Status = 0x001c
	StatusCodeMask     Status = 0x001c
)

func (s Status) String() string {
	meaning := "class-specific error"
	switch code := s & StatusCodeMask; {
	case s == 0:
		meaning = "success"
	case s&StatusBusy != 0:
		meaning = "busy"
	case s&StatusRedirect != 0:
		meaning = "redirected"
	case code == StatusBadVersion:
		meaning = "class version not supported"
	case code == StatusBadMethod:
		meaning = "method not supported"
	case code == StatusBadAttribute:
		meaning = "attribute not supported"
	case code == StatusBadValue:
		meaning = "invalid value"
	}
	return fmt.Sprintf("0x%04x (%s)", uint16(s), meaning)
}

// MAD is a management datagram. Data is all that follows the common header.
type MAD struct {
	Class     Class
	Version   uint8
	Method    Method
	Status    Status
	TID       TID
	Attribute Attribute
	Modifier  uint32
	Data      []byte
}

// ClassHeaderLen returns where a class's attribute starts within MAD.Data.
func ClassHeaderLen(c Class) int {
	const deviceAdministration, bootInformation, firstWithOUI, lastWithOUI = 0x10, 0x12, 0x30, 0x4f
	switch {
	case c == ClassSA:
		return SAHeaderLen
	case c == ClassDM || c == deviceAdministration || c == bootInformation:
		return 64 - MADHeaderLen
	case c >= firstWithOUI && c <= lastWithOUI:
		return 40 - MADHeaderLen
	default:
		return 0
	}
}

// IsResponse reports whether m's method has the response bit.
func (m *MAD) IsResponse() bool { return m.Method&MethodResponse != 0 }

// Append encodes m, padded to MADLen. Data must not exceed MADDataLen.
func (m *MAD) Append(b []byte) []byte {
	b, p := wire.Extend(b, MADLen)
	p[0] = 1
	p[1] = byte(m.Class)
	p[2] = m.Version
	p[3] = byte(m.Method)
	be.PutUint16(p[4:], uint16(m.Status))
	be.PutUint64(p[8:], uint64(m.TID))
	be.PutUint16(p[16:], uint16(m.Attribute))
	be.PutUint32(p[20:], m.Modifier)
	copy(p[MADHeaderLen:], m.Data)
	return b
}

// Parse decodes a datagram. Data always has MADDataLen bytes.
func (m *MAD) Parse(b []byte) error {
	if err := wire.Need("MAD", b, MADLen); err != nil {
		return err
	}
	if b[0] != 1 {
		return fmt.Errorf("MAD base version %d: %w", b[0], wire.ErrMalformed)
	}
	*m = MAD{
		Class:     Class(b[1]),
		Version:   b[2],
		Method:    Method(b[3]),
		Status:    Status(be.Uint16(b[4:])),
		TID:       TID(be.Uint64(b[8:])),
		Attribute: Attribute(be.Uint16(b[16:])),
		Modifier:  be.Uint32(b[20:]),
		Data:      b[MADHeaderLen:MADLen],
	}
	return nil
}
