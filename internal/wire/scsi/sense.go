package scsi

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// Status is how a command ended.
type Status uint8

// The status codes.
const (
	Good                Status = 0x00
	CheckCondition      Status = 0x02
	Busy                Status = 0x08
	ReservationConflict Status = 0x18
	TaskSetFull         Status = 0x28
	TaskAborted         Status = 0x40
)

var statusNames = map[Status]string{
	Good:                "GOOD",
	CheckCondition:      "CHECK CONDITION",
	Busy:                "BUSY",
	ReservationConflict: "RESERVATION CONFLICT",
	TaskSetFull:         "TASK SET FULL",
	TaskAborted:         "TASK ABORTED",
}

func (s Status) String() string {
	if name, ok := statusNames[s]; ok {
		return name
	}
	return fmt.Sprintf("status 0x%02x", uint8(s))
}

// SenseKey is the class of a CHECK CONDITION.
type SenseKey uint8

// The keys that we send or act on.
const (
	RecoveredError SenseKey = 0x1
	NotReady       SenseKey = 0x2
	MediumError    SenseKey = 0x3
	HardwareError  SenseKey = 0x4
	IllegalRequest SenseKey = 0x5
	UnitAttention  SenseKey = 0x6
	DataProtect    SenseKey = 0x7
	AbortedCommand SenseKey = 0xb
)

func (k SenseKey) String() string {
	return [16]string{
		"NO SENSE", "RECOVERED ERROR", "NOT READY", "MEDIUM ERROR",
		"HARDWARE ERROR", "ILLEGAL REQUEST", "UNIT ATTENTION", "DATA PROTECT",
		"BLANK CHECK", "VENDOR SPECIFIC", "COPY ABORTED", "ABORTED COMMAND",
		"RESERVED", "VOLUME OVERFLOW", "MISCOMPARE", "COMPLETED",
	}[k&0xf]
}

// SenseCode is the additional sense code (high byte) with its qualifier.
type SenseCode uint16

// The codes that we send, act on or explain.
const (
	BecomingReady          SenseCode = 0x0401
	ALUATransition         SenseCode = 0x040a
	ALUAStandby            SenseCode = 0x040b
	ALUAUnavailable        SenseCode = 0x040c
	ALUAOffline            SenseCode = 0x0412
	CommunicationFailure   SenseCode = 0x0800
	WriteError             SenseCode = 0x0c00
	ReadError              SenseCode = 0x1100
	InvalidOpcode          SenseCode = 0x2000
	LBAOutOfRange          SenseCode = 0x2100
	InvalidField           SenseCode = 0x2400
	LUNNotSupported        SenseCode = 0x2500
	InvalidParameter       SenseCode = 0x2600
	InvalidRelease         SenseCode = 0x2604
	WriteProtected         SenseCode = 0x2700
	OutOfSpace             SenseCode = 0x2707
	PowerOnReset           SenseCode = 0x2900
	PowerOn                SenseCode = 0x2901
	ReservationsPreempted  SenseCode = 0x2a03
	ReservationsReleased   SenseCode = 0x2a04
	RegistrationsPreempted SenseCode = 0x2a05
	AccessStateChanged     SenseCode = 0x2a06
	TransitionFailed       SenseCode = 0x2a07
	CapacityChanged        SenseCode = 0x2a09
	LUNsChanged            SenseCode = 0x3f0e
	TooManyRegistrations   SenseCode = 0x5504
	SetPortGroupsFailed    SenseCode = 0x670a
)

var senseText = map[SenseCode]string{
	BecomingReady:        "becoming ready",
	ALUATransition:       "changing its access state",
	ALUAStandby:          "this path is on standby",
	CommunicationFailure: "the target cannot reach its backing store",
	WriteError:           "write error",
	ReadError:            "unrecovered read error",
	InvalidOpcode:        "command not supported",
	LBAOutOfRange:        "block address out of range",
	InvalidField:         "invalid field in the command",
	LUNNotSupported:      "no such LUN",
	InvalidParameter:     "invalid parameter",
	WriteProtected:       "write protected",
	OutOfSpace:           "out of space",
	PowerOnReset:         "power on or reset",
	CapacityChanged:      "capacity changed",
	LUNsChanged:          "the list of LUNs changed",
}

func (c SenseCode) String() string {
	code := fmt.Sprintf("%02x/%02x", uint8(c>>8), uint8(c))
	if text, ok := senseText[c]; ok {
		return code + " (" + text + ")"
	}
	return code
}

// Sense explains a CHECK CONDITION.
type Sense struct {
	Key  SenseKey
	Code SenseCode
	// Deferred says that the error is that of an earlier command; this one did not run.
	Deferred bool
}

// Append encodes s in the fixed format.
func (s *Sense) Append(b []byte) []byte {
	b, p := wire.Extend(b, 18)
	p[0], p[2], p[7] = 0x70|wire.Bit(s.Deferred, 1), byte(s.Key), 10
	be.PutUint16(p[12:], uint16(s.Code))
	return b
}

// Parse decodes the fixed or the descriptor format. Fixed data may end before its code.
func (s *Sense) Parse(b []byte) error {
	if err := wire.Need("sense data", b, 4); err != nil {
		return err
	}
	*s = Sense{Deferred: b[0]&1 != 0}
	switch b[0] & 0x7e {
	case 0x70:
		s.Key = SenseKey(b[2] & 0xf)
		if len(b) >= 14 {
			s.Code = SenseCode(be.Uint16(b[12:]))
		}
	case 0x72:
		s.Key, s.Code = SenseKey(b[1]&0xf), SenseCode(be.Uint16(b[2:]))
	default:
		return fmt.Errorf("sense format 0x%02x: %w", b[0], wire.ErrMalformed)
	}
	return nil
}
