package umad

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// header is struct ib_user_mad_hdr, which precedes every datagram. The byte arrays are big-endian.
type header struct {
	Agent, Status, TimeoutMS, Retries, Length uint32
	QPN, QKey                                 [4]byte
	LID                                       [2]byte
	SL, PathBits                              uint8
	GRH, GIDIndex, HopLimit, TrafficClass     uint8
	GID                                       ib.GID
	FlowLabel                                 [4]byte
	PKeyIndex                                 uint16
	_                                         [6]byte
}

const headerLen = int(unsafe.Sizeof(header{}))

func (h *header) packet(datagram []byte) []byte {
	b, _ := binary.Append(make([]byte, 0, headerLen+len(datagram)), binary.NativeEndian, h) // its size is fixed
	return append(b, datagram...)
}

// registration is struct ib_user_mad_reg_req2.
type registration struct {
	agent, qpn     uint32
	class, version uint8
	_              uint16
	flags          uint32
	methods        [2]uint64
	_              uint32 // the OUI of a vendor class
	rmppVersion    uint8
	_              [3]uint8
}

// register adds an agent that receives the responses to what it sends, and unsolicited methods.
// As a descriptor's first request, it also selects the header that has a P_Key index.
func register(fd uintptr, c agentClass, methods []ib.Method) (agent uint32, err error) {
	const registerAgent2, userRMPP = 0xc0281b04, 1
	r := registration{qpn: uint32(ib.GSIQPN), class: uint8(c.class), version: c.version}
	if c.class.HasRMPP() { // the kernel then hands over raw segments, even those that it cannot match
		r.flags, r.rmppVersion = userRMPP, ib.RMPPVersion
	}
	for _, m := range methods {
		r.methods[m/64%2] |= 1 << (m % 64)
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, registerAgent2, uintptr(unsafe.Pointer(&r))); errno != 0 {
		return 0, errno
	}
	return r.agent, nil
}
