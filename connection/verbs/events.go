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
	home aio.Epoll // or closed
}

const closed aio.Epoll = -1

func newCompletionEvents(channel int) (*completionEvents, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	e := &completionEvents{channel: channel, home: aio.Epoll(set)}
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
	if e.home == closed {
		return net.ErrClosed
	}
	if err := set.Add(e.channel, unix.EPOLLIN, data); err != nil {
		return err
	}
	_ = e.home.Change(e.channel, 0) // it allocates nothing in the kernel, so it does not fail
	return nil
}

// TakeBack also wakes the reader, because the driver may have left the queue unarmed.
func (e *completionEvents) TakeBack(set aio.Epoll) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.home == closed { // and so is the channel, or it is about to be. That takes it from any set.
		return
	}
	_ = set.Remove(e.channel)
	_ = e.home.Change(e.channel, unix.EPOLLIN)
	e.Wake()
}

// close ends the reader. It must come before the channel is closed, and may be called again.
func (e *completionEvents) close() {
	e.mu.Lock()
	home := e.home
	e.home = closed
	e.mu.Unlock()
	if home != closed {
		_ = e.Close() // nothing is written through either
		_ = unix.Close(int(home))
	}
}
