//go:build verbs

package verbs

import (
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
	"github.com/srpinit/srpinit/internal/aio"
)

// completionEvents wakes either a link's reader or a driver when the completion channel has an event.
// The reader waits on an epoll set, from which the channel can be taken. It implements [aio.Lender].
type completionEvents struct {
	*rdma.Waiter
	channel int

	mu   sync.Mutex
	home aio.Epoll // or none, once it is closed
	lent aio.Epoll // the driver's set, or none
}

const none aio.Epoll = -1

func newCompletionEvents(channel int) (*completionEvents, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	e := &completionEvents{channel: channel, home: aio.Epoll(set), lent: none}
	err = e.home.Add(channel, unix.EPOLLIN, 0)
	if err == nil {
		e.Waiter, err = rdma.NewWaiter(set)
	}
	if err != nil {
		_ = unix.Close(set) // the first failure is the one to report
		return nil, err
	}
	return e, nil
}

func (e *completionEvents) Lend(set aio.Epoll, data int32) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.home == none {
		return net.ErrClosed
	}
	if err := set.Add(e.channel, unix.EPOLLIN, data); err != nil {
		return err
	}
	e.lent = set
	_ = e.home.Change(e.channel, 0) // it allocates nothing in the kernel, so it does not fail
	return nil
}

// TakeBack also wakes the reader, because the driver may have left the queue unarmed.
func (e *completionEvents) TakeBack(aio.Epoll) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.home != none {
		e.leaveDriverLocked()
		_ = e.home.Change(e.channel, unix.EPOLLIN)
		e.Wake()
	}
}

func (e *completionEvents) leaveDriverLocked() {
	if e.lent != none {
		_ = e.lent.Remove(e.channel) // it is in that set
		e.lent = none
	}
}

// close ends the reader, and takes the channel from any driver, which would otherwise keep waking for its last event.
// It must come before the channel is closed, and may be called again.
func (e *completionEvents) close() {
	e.mu.Lock()
	e.leaveDriverLocked()
	home := e.home
	e.home = none
	e.mu.Unlock()
	if home != none {
		_ = e.Close() // nothing is written through either
		_ = unix.Close(int(home))
	}
}
