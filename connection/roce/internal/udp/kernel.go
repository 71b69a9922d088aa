package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// socketBuffer is our choice: room for the windows of several busy peers.
const socketBuffer = 4 << 20

// kernelSocket uses recvmmsg and sendmmsg. It calls them itself,
// because x/net's batch calls allocate an address for every datagram.
type kernelSocket struct {
	*net.UDPConn
	raw           syscall.RawConn
	local         unix.Sockaddr
	receiveBuffer int
	segments      atomic.Bool
	receiver      *receiveScratch
}

func newKernelSocket(conn *net.UDPConn) (*kernelSocket, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := &kernelSocket{UDPConn: conn, raw: raw, receiver: newReceiveScratch()}
	var optErr error
	if err := errors.Join(raw.Control(func(fd uintptr) { optErr = s.configure(int(fd)) }), optErr); err != nil {
		return nil, fmt.Errorf("set up the UDP socket: %w", err)
	}
	return s, nil
}

func (s *kernelSocket) configure(fd int) (err error) {
	if s.local, err = unix.Getsockname(fd); err != nil {
		return err
	}
	set := func(level, option, value int) error { return unix.SetsockoptInt(fd, level, option, value) }
	// The ICRC covers DF and the identification, which only this mode makes predictable.
	if _, v4 := s.local.(*unix.SockaddrInet4); v4 {
		err = set(unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO)
	} else {
		err = errors.Join(
			set(unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO),
			set(unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1), // RoCE peers send no UDP checksum
		)
	}
	if err != nil {
		return err
	}
	// The rest is for speed, so we take what this kernel and our privileges give.
	if set(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
		_ = set(unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer)
	}
	if set(unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer) != nil {
		_ = set(unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer)
	}
	_ = set(unix.IPPROTO_UDP, unix.UDP_GRO, 1)
	s.segments.Store(set(unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0) == nil)
	s.receiveBuffer, err = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	return err
}

func (s *kernelSocket) Segments() bool     { return s.segments.Load() }
func (s *kernelSocket) ReceiveBuffer() int { return s.receiveBuffer }

// mmsghdr is Linux's struct of that name.
type mmsghdr struct {
	unix.Msghdr
	n uint32
}

// sizeMessage is a control message with a segment size: 16 bits when sent, 32 when received.
type sizeMessage struct {
	unix.Cmsghdr
	data [8]byte
}

// sockaddr holds a raw address of either family.
type sockaddr unix.RawSockaddrInet6

func (a *sockaddr) v4() *unix.RawSockaddrInet4 { return (*unix.RawSockaddrInet4)(unsafe.Pointer(a)) }
func (a *sockaddr) port() *[2]byte             { return (*[2]byte)(unsafe.Pointer(&a.Port)) }

func (a *sockaddr) get() netip.AddrPort {
	addr := netip.AddrFrom16(a.Addr)
	if a.Family == unix.AF_INET {
		addr = netip.AddrFrom4(a.v4().Addr)
	}
	return netip.AddrPortFrom(addr, uint16(a.port()[0])<<8|uint16(a.port()[1]))
}

func (a *sockaddr) set(to netip.AddrPort, zone uint32) {
	if to.Addr().Is4() {
		*a.v4() = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: to.Addr().As4()}
	} else {
		*a = sockaddr{Family: unix.AF_INET6, Addr: to.Addr().As16(), Scope_id: zone}
	}
	*a.port() = [2]byte{byte(to.Port() >> 8), byte(to.Port())}
}

// mmsg makes one batched call on a non-blocking socket. It does not tell the runtime, whose monitor would wake for it.
func mmsg(call, fd uintptr, headers []mmsghdr) (int, syscall.Errno) {
	for {
		n, _, errno := unix.RawSyscall6(call, fd, uintptr(unsafe.Pointer(&headers[0])), uintptr(len(headers)), 0, 0, 0)
		if errno != unix.EINTR {
			return int(n), errno
		}
	}
}
