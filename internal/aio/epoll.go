package aio

import (
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Epoll is the descriptor of an epoll set.
type Epoll int

// Add watches fd.
func (e Epoll) Add(fd int, events uint32, data int32) error {
	event := unix.EpollEvent{Events: events, Fd: data}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(int(e), unix.EPOLL_CTL_ADD, fd, &event))
}

// Change sets the events that fd is watched for, and clears their data.
func (e Epoll) Change(fd int, events uint32) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(int(e), unix.EPOLL_CTL_MOD, fd, &unix.EpollEvent{Events: events}))
}

// Remove stops watching fd.
func (e Epoll) Remove(fd int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(int(e), unix.EPOLL_CTL_DEL, fd, nil))
}

// forever is the timeout of a wait that has none.
const forever time.Duration = -1

// wait fills in events. A raw wait must be short, as it keeps its processor. But then the runtime's monitor never
// takes that away, after which it would wake every 20 µs.
func (e Epoll) wait(events []unix.EpollEvent, timeout time.Duration, raw bool) (int, error) {
	milliseconds := -1
	if timeout != forever {
		milliseconds = int((timeout + time.Millisecond - 1) / time.Millisecond)
	}
	if !raw {
		n, err := unix.EpollWait(int(e), events, milliseconds)
		return max(n, 0), err
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT,
		uintptr(e), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), uintptr(milliseconds), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
