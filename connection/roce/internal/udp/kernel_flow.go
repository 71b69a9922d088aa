package udp

import (
	"errors"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// RoCEv2's source ports are the dynamic ones.
const (
	firstFlowPort = 0xc000
	flowPorts     = 0x4000
)

// kernelSender is the sending half of a socket.
type kernelSender struct {
	mu sync.RWMutex // held exclusively to close
	fd int          // or -1

	local    unix.Sockaddr
	segments *atomic.Bool // shared by a socket and its flows, which use the same device
}

func (s *kernelSocket) NewFlow(tos TOS) (Flow, uint16, error) {
	family := unix.AF_INET6
	if s.v4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, 0, os.NewSyscallError("socket", err)
	}
	f := &kernelSender{fd: fd, local: s.local, segments: s.segments}
	_ = f.set(unix.SOL_SOCKET, unix.SO_RCVBUF, 0) // nobody reads it, so it gets the least
	port, err := f.bindRandomPort()
	if err = errors.Join(err, f.configure(tos)); err != nil {
		return nil, 0, errors.Join(err, f.Close())
	}
	return f, port, nil
}

func (s *kernelSender) bindRandomPort() (port uint16, err error) {
	const attempts = 16
	for range attempts {
		port = firstFlowPort + rand.N[uint16](flowPorts)
		switch local := s.local.(type) {
		case *unix.SockaddrInet4:
			err = unix.Bind(s.fd, &unix.SockaddrInet4{Addr: local.Addr, Port: int(port)})
		case *unix.SockaddrInet6:
			err = unix.Bind(s.fd, &unix.SockaddrInet6{Addr: local.Addr, Port: int(port), ZoneId: local.ZoneId})
		}
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return port, os.NewSyscallError("bind", err)
}

func (s *kernelSender) v4() bool {
	_, v4 := s.local.(*unix.SockaddrInet4)
	return v4
}

func (s *kernelSender) set(level, option, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(s.fd, level, option, value))
}

// setIP sets an option that each version of IP has under its own name.
func (s *kernelSender) setIP(v4, v6, value int) error {
	if s.v4() {
		return s.set(unix.IPPROTO_IP, v4, value)
	}
	return s.set(unix.IPPROTO_IPV6, v6, value)
}

func (s *kernelSender) configure(tos TOS) error {
	// The ICRC covers DF and the identification, which only this mode makes predictable.
	if err := s.setIP(unix.IP_MTU_DISCOVER, unix.IPV6_MTU_DISCOVER, unix.IP_PMTUDISC_DO); err != nil {
		return err
	}
	if tos != 0 {
		if err := s.setIP(unix.IP_TOS, unix.IPV6_TCLASS, int(tos)); err != nil {
			return err
		}
	}
	if s.set(unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer) != nil {
		_ = s.set(unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer) // it is only for speed
	}
	// A sender may be a frontend's only thread, so a link that stays full counts as a loss.
	err := unix.SetsockoptTimeval(s.fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 1})
	return os.NewSyscallError("setsockopt", err)
}

func (s *kernelSender) Segments() bool { return s.segments.Load() }

// Close releases the port before it returns.
func (s *kernelSender) Close() error {
	s.mu.RLock()
	_ = unix.Shutdown(s.fd, unix.SHUT_WR) // it wakes a Write that waits for room, and then reports ENOTCONN
	s.mu.RUnlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	err := unix.Close(s.fd)
	s.fd = -1
	return err
}
