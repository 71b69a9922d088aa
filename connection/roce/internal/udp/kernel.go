package udp

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
)

// socketBuffer is the limit of the kernel's buffers. It is our choice: room for all the reads of a busy session.
const socketBuffer = 16 << 20

// kernelSocket uses recvmmsg and sendmmsg.
// It calls them itself, because x/net's batch calls allocate an address for every datagram.
//
// The runtime's poller would wake a thread for every datagram sent or received, whoever is reading.
// So it watches only an epoll set, from which the socket can be taken.
type kernelSocket struct {
	kernelSender

	home    *os.File
	homeSet aio.Epoll
	muting  sync.Mutex
	mutes   int

	receiveBuffer int
	receiver      *receiveScratch
}

// newKernelSocket takes over the socket of conn, and closes conn if it succeeds.
func newKernelSocket(conn *net.UDPConn, opts Options) (*kernelSocket, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := &kernelSocket{kernelSender: kernelSender{fd: -1, segments: new(atomic.Bool)}, receiver: newReceiveScratch()}
	var openErr error
	err = raw.Control(func(fd uintptr) { openErr = s.open(fd, opts) })
	err = cmp.Or(err, openErr)
	if err != nil {
		_ = s.Close() // of as much as there is
		return nil, fmt.Errorf("set up the UDP socket: %w", err)
	}
	_ = conn.Close() // the socket lives on in its duplicate
	return s, nil
}

func (s *kernelSocket) open(original uintptr, opts Options) (err error) {
	s.fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(set, true) // which has the runtime poll it
	s.home = os.NewFile(uintptr(set), "epoll")
	s.homeSet = aio.Epoll(set)
	if err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	if err := s.homeSet.Add(s.fd, unix.EPOLLIN, 0); err != nil {
		return err
	}
	if err := unix.SetNonblock(s.fd, false); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	return s.configure(opts)
}

// Close releases the port before it returns.
func (s *kernelSocket) Close() error { return errors.Join(s.kernelSender.Close(), s.home.Close()) }

func (s *kernelSocket) configure(opts Options) (err error) {
	s.local, err = unix.Getsockname(s.fd)
	if err != nil {
		return err
	}
	if err := s.kernelSender.configure(opts.TOS); err != nil {
		return err
	}
	if !s.v4() {
		if err := s.set(unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1); err != nil { // RoCE peers send no UDP checksum
			return err
		}
	}
	// The rest is for speed, so we take what this kernel and our privileges give.
	if s.set(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
		_ = s.set(unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer)
	}
	if opts.ECN {
		_ = s.setIP(unix.IP_RECVTOS, unix.IPV6_RECVTCLASS, 1)
	}
	_ = s.set(unix.IPPROTO_UDP, unix.UDP_GRO, 1)
	s.segments.Store(!opts.NoGSO && s.set(unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0) == nil)
	s.receiveBuffer, err = unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	return err
}

func (s *kernelSocket) ReceiveBuffer() int { return s.receiveBuffer }

// mmsghdr is Linux's struct of that name.
type mmsghdr struct {
	unix.Msghdr
	n uint32
}

// controlMessage is one with a small value: a TOS, or a segment size of 16 bits when sent and 32 when received.
type controlMessage struct {
	unix.Cmsghdr
	data [unix.SizeofPtr]byte // the kernel pads each message to a word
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

// mmsg makes one batched call. Unless that may wait, it does not tell the runtime, whose monitor would wake for it.
func (s *kernelSender) mmsg(call uintptr, headers []mmsghdr, wait bool) (int, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for s.fd >= 0 {
		var n uintptr
		var errno unix.Errno
		fd, count := uintptr(s.fd), uintptr(len(headers))
		if wait {
			n, _, errno = unix.Syscall6(call, fd, uintptr(unsafe.Pointer(&headers[0])), count, unix.MSG_NOSIGNAL, 0, 0)
		} else {
			n, _, errno = unix.RawSyscall6(call, fd, uintptr(unsafe.Pointer(&headers[0])), count, unix.MSG_DONTWAIT, 0, 0)
		}
		switch errno {
		case 0:
			return int(n), nil
		case unix.EAGAIN:
			if wait {
				return 0, os.ErrDeadlineExceeded
			}
			return 0, nil
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
	return 0, net.ErrClosed
}
