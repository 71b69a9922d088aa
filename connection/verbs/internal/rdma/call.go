//go:build verbs

package rdma

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// failure returns the error of a call that has failed. Some libraries fail without setting errno.
func failure(call string, errno error) error {
	if errno == nil {
		errno = unix.EIO
	}
	return os.NewSyscallError(call, errno)
}

// result returns the error of a call whose result is 0 or an errno.
func result[T ~int32](call string, code T) error {
	if code == 0 {
		return nil
	}
	return failure(call, unix.Errno(max(code, -code)))
}

// Waiter lets a goroutine sleep until a descriptor is readable, without holding a thread.
type Waiter struct {
	file *os.File
	raw  syscall.RawConn
}

// ErrWoken says that [Waiter.Wake] has been called, or that a deadline has passed.
var ErrWoken = os.ErrDeadlineExceeded

// NewWaiter makes fd one that does not block. It waits on a duplicate, so fd stays the caller's.
func NewWaiter(fd int) (*Waiter, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	w := &Waiter{file: os.NewFile(uintptr(duplicate), "rdma")}
	w.raw, err = w.file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, w.Close())
	}
	return w, nil
}

// Until calls try at once, and again whenever the descriptor has become readable, until try returns true.
func (w *Waiter) Until(try func() bool) error {
	return w.raw.Read(func(uintptr) bool { return try() })
}

// SetDeadline makes Until fail with [ErrWoken] from then on. The zero time is never.
func (w *Waiter) SetDeadline(t time.Time) {
	_ = w.file.SetReadDeadline(t) // it fails only after Close
}

// Wake makes Until fail with [ErrWoken], until the next SetDeadline.
func (w *Waiter) Wake() { w.SetDeadline(time.Unix(1, 0)) }

// Close makes Until fail for good, and waits until it has.
func (w *Waiter) Close() error { return w.file.Close() }
