package nbd

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
)

// interest is what a wait is for, as epoll's events.
type interest uint32

const (
	readable interest = unix.EPOLLIN
	writable interest = unix.EPOLLOUT
)

// stream is a client's connection after the handshake. Only Wait blocks.
// Any goroutine may call Wake, HangUp and Process at any time. The rest is for the one that serves the client.
type stream interface {
	// Drive must precede Wait. It returns the driver that Wait runs, if there is one.
	Drive() (*aio.Driver, error)
	// Read and Write return 0 where they would have to wait.
	Read(p []byte) (int, error)
	Write(parts [][]byte) (int, error)
	// Wait returns when the connection is ready, or after Wake or HangUp. It may return early.
	Wait(want interest) error
	Wake()
	// HangUp ends the connection in both directions.
	HangUp()
	// HungUp reports whether either side has done that, so that no reply can arrive.
	HungUp() bool
	// Process returns the process that has made the connection, or 0.
	Process() int
	Close() error
}

// sendBuffer is our choice: with room for a large reply, the client and we need not take turns within it.
const sendBuffer = 1 << 20

// socket is a stream that runs the disk's transport while it waits. It keeps its descriptor out of the runtime's
// poller, which would wake another thread for every request and every reply.
type socket struct {
	fd      int
	process int
	set     aio.Epoll // has fd, unless watched is 0
	watched interest
	vector  []unix.Iovec
	ended   atomic.Bool

	mu     sync.Mutex // keeps Wake and HangUp from what Close has closed
	driver *aio.Driver
	closed bool
}

// takeSocket takes over the socket of conn, and closes conn.
func takeSocket(conn net.Conn) (stream, error) {
	defer conn.Close()
	original, ok := conn.(syscall.Conn)
	if !ok {
		return nil, fmt.Errorf("a %T has no socket", conn)
	}
	raw, err := original.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := &socket{set: -1}
	var dupErr error
	err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err != nil || dupErr != nil {
		return nil, cmp.Or(err, os.NewSyscallError("fcntl", dupErr))
	}
	if peer, err := unix.GetsockoptUcred(s.fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
		s.process = int(peer.Pid)
	}
	_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, sendBuffer) // it only adds speed
	return s, nil
}

func (s *socket) Process() int { return s.process }

func (s *socket) Drive() (*aio.Driver, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	s.set = aio.Epoll(set)
	driver, err := aio.NewDriver(set)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.driver = driver
	return driver, err
}

func (s *socket) Read(p []byte) (int, error) {
	n, errno := s.transfer(unix.SYS_RECVMSG, p)
	if n == 0 && errno == nil && len(p) > 0 {
		return 0, io.EOF
	}
	return n, unlessWaiting(errno)
}

func (s *socket) Write(parts [][]byte) (int, error) {
	n, errno := s.transfer(unix.SYS_SENDMSG, parts...)
	return n, unlessWaiting(errno)
}

func unlessWaiting(err error) error {
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		return nil
	}
	return err
}

// transfer calls recvmsg or sendmsg. As that does not wait, it does not tell the runtime, whose monitor would wake.
func (s *socket) transfer(call uintptr, parts ...[]byte) (int, error) {
	if s.ended.Load() { // the kernel would still hand out what has come
		return 0, net.ErrClosed
	}
	s.vector = s.vector[:0]
	for _, part := range parts {
		v := unix.Iovec{Base: unsafe.SliceData(part)}
		v.SetLen(len(part))
		s.vector = append(s.vector, v)
	}
	defer clear(s.vector)
	message := unix.Msghdr{Iov: unsafe.SliceData(s.vector)}
	message.SetIovlen(len(s.vector))
	const flags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL
	n, _, errno := unix.RawSyscall(call, uintptr(s.fd), uintptr(unsafe.Pointer(&message)), flags)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

func (s *socket) Wait(want interest) error {
	if err := s.watch(want); err != nil {
		return err
	}
	return s.driver.Wait()
}

// watch takes a socket of no interest out of the set, which would otherwise report a hang-up again and again.
func (s *socket) watch(want interest) (err error) {
	switch {
	case want == s.watched:
	case want == 0:
		err = s.set.Remove(s.fd)
	case s.watched == 0:
		err = s.set.Add(s.fd, uint32(want), 0)
	default:
		err = s.set.Change(s.fd, uint32(want))
	}
	if err == nil {
		s.watched = want
	}
	return err
}

func (s *socket) Wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.driver != nil && !s.closed {
		s.driver.Wake()
	}
}

// HangUp needs no Wake: it makes the socket ready for whatever a Wait wants of it.
func (s *socket) HangUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended.Store(true)
	if !s.closed {
		_ = unix.Shutdown(s.fd, unix.SHUT_RDWR) // it fails only if there is no connection to end
	}
}

func (s *socket) HungUp() bool {
	state := [1]unix.PollFd{{Fd: int32(s.fd)}}
	_, _ = unix.Poll(state[:], 0) // it does not block, and leaves the state empty on failure
	return state[0].Revents&unix.POLLHUP != 0 || s.ended.Load()
}

func (s *socket) Close() (err error) {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	if s.driver != nil {
		err = s.driver.Close()
	}
	if s.set >= 0 {
		err = errors.Join(err, unix.Close(int(s.set)))
	}
	return errors.Join(err, unix.Close(s.fd))
}
