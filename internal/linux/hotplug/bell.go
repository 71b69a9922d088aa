package hotplug

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Bell sends on a channel shortly after the running kernel has announced a device, changed a mount or changed an
// entry of some directories. With one, a daemon need not wake up to ask a [Watcher].
type Bell struct {
	// C gets one value for each burst of changes.
	C <-chan struct{}

	stop, uevents, entries, mounts int
	listener                       sync.WaitGroup
}

// NewBell returns a Bell that sends delay after the first change of a burst.
func NewBell(delay time.Duration, dirs ...string) (*Bell, error) {
	const kernelGroup, entryEvents = 1, unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_TO
	ring := make(chan struct{}, 1)
	b := &Bell{C: ring}
	errs := make([]error, 4)
	b.stop, errs[0] = unix.Eventfd(0, unix.EFD_CLOEXEC)
	const socketType = unix.SOCK_DGRAM | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
	b.uevents, errs[1] = unix.Socket(unix.AF_NETLINK, socketType, unix.NETLINK_KOBJECT_UEVENT)
	b.entries, errs[2] = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	b.mounts, errs[3] = openMounts()
	errs = append(errs, unix.Bind(b.uevents, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: kernelGroup}))
	for _, dir := range dirs {
		_, err := unix.InotifyAddWatch(b.entries, dir, entryEvents)
		errs = append(errs, err)
	}
	if err := errors.Join(errs...); err != nil {
		b.Close()
		return nil, err
	}
	b.listener.Go(func() { b.listen(delay, ring) })
	return b, nil
}

func (b *Bell) listen(delay time.Duration, ring chan<- struct{}) {
	fds := []unix.PollFd{
		{Fd: int32(b.stop), Events: unix.POLLIN},
		{Fd: int32(b.uevents), Events: unix.POLLIN},
		{Fd: int32(b.entries), Events: unix.POLLIN},
		{Fd: int32(b.mounts), Events: unix.POLLPRI},
	}
	buf := make([]byte, 8192)
	for {
		// A failure, such as by a signal, only causes one needless notification.
		_, _ = unix.Poll(fds, -1)
		_, _ = unix.Poll(fds[:1], int(delay.Milliseconds()))
		if fds[0].Revents != 0 {
			return
		}
		for _, fd := range []int{b.uevents, b.entries} {
			const most = 4096 // our choice: a flood must not hold up the notification
			for range most {
				if _, err := unix.Read(fd, buf); errors.Is(err, unix.EAGAIN) {
					break
				}
			}
		}
		if len(ring) == 0 {
			ring <- struct{}{}
		}
	}
}

// Close stops b, and waits for its goroutine.
func (b *Bell) Close() {
	_, _ = unix.Write(b.stop, []byte{1, 1, 1, 1, 1, 1, 1, 1}) // any count but zero
	b.listener.Wait()
	for _, fd := range []int{b.stop, b.uevents, b.entries, b.mounts} {
		_ = unix.Close(fd) // one that could not be opened is -1
	}
}
