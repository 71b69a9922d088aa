package udp

import (
	"cmp"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
)

func (s *kernelSocket) Serve(drain func() error) error {
	raw, err := s.home.SyscallConn()
	if err == nil {
		// Read fails only when home is closed.
		_ = raw.Read(func(uintptr) bool {
			err = drain()
			return err != nil
		})
	}
	return cmp.Or(err, net.ErrClosed)
}

func (s *kernelSocket) Mute()   { s.mute(1) }
func (s *kernelSocket) Unmute() { s.mute(-1) }

func (s *kernelSocket) mute(change int) {
	s.muting.Lock()
	defer s.muting.Unlock()
	s.mutes += change
	_ = s.ifOpen(func() error { // neither call allocates in the kernel, so neither fails
		if s.mutes > 0 {
			return s.homeSet.Change(s.fd, 0)
		}
		// A change wakes nobody while the socket is on the set's ready list from an earlier datagram.
		// Polling the set takes it off.
		var event [1]unix.EpollEvent
		_, _, _ = unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.homeSet), uintptr(unsafe.Pointer(&event)), 1, 0, 0, 0)
		return s.homeSet.Change(s.fd, unix.EPOLLIN)
	})
}

func (s *kernelSocket) Lend(set aio.Epoll, data int32) error {
	err := s.ifOpen(func() error { return set.Add(s.fd, unix.EPOLLIN, data) })
	if err == nil {
		s.Mute()
	}
	return err
}

func (s *kernelSocket) TakeBack(set aio.Epoll) {
	_ = s.ifOpen(func() error { return set.Remove(s.fd) }) // a closed socket is in no set
	s.Unmute()
}

func (s *kernelSocket) ifOpen(f func() error) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.fd < 0 {
		return net.ErrClosed
	}
	return f()
}
