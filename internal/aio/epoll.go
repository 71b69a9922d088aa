package aio

import (
	"os"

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
