package srp

import (
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// The I/O classes of SRP controllers, and the rest of an SRP profile.
const (
	ClassRev16 ib.IOClass = 0x0100
	ClassRev10 ib.IOClass = 0xff00

	Subclass        = 0x609e
	Protocol        = 0x0108
	ProtocolVersion = 1
)

// Extension is the half of a port ID that is not a GUID: id_ext or initiator_ext.
type Extension uint64

func (e Extension) String() string { return ib.GUID(e).String() }

// PortID names an initiator port or a target port.
type PortID [16]byte

func (p PortID) String() string { return hex.EncodeToString(p[:]) }

// NewPortID orders the two halves as class demands. It fails for a class that SRP does not define.
func NewPortID(class ib.IOClass, ext Extension, guid ib.GUID) (id PortID, ok bool) {
	first, second := uint64(ext), uint64(guid)
	switch class {
	case ClassRev16:
	case ClassRev10:
		first, second = second, first
	default:
		return id, false
	}
	be.PutUint64(id[:], first)
	be.PutUint64(id[8:], second)
	return id, true
}

const servicePrefix = "SRP.T10:"

// ServiceName returns the name under which device management lists a target port.
func ServiceName(ext Extension) string { return fmt.Sprintf("%s%016X", servicePrefix, uint64(ext)) }

// ParseServiceName returns the id_ext in a service name, and its digits as the target spelled them.
func ParseServiceName(name string) (ext Extension, digits string, ok bool) {
	digits, ok = strings.CutPrefix(name, servicePrefix)
	digits = digits[:min(len(digits), 16)]
	n, err := strconv.ParseUint(digits, 16, 64)
	if !ok || err != nil {
		return 0, "", false
	}
	return Extension(n), digits, true
}
