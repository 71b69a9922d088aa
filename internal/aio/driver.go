package aio

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Channel is a connection that a driver can run.
type Channel interface {
	// Hold keeps back what is queued, so that Release can send it together.
	Hold()
	Release()
	// Port returns nil if the channel's port cannot be lent.
	Port() Port
}

// Port is a socket with a reader of its own, for which one driver at a time may stand in.
// A loan lapses unless it is renewed, so a driver that is idle or stuck holds nobody up for long.
type Port interface {
	// Borrow makes or renews a loan, if no other driver has one. The port is then in the set, with [PortEvent].
	Borrow(set Epoll)
	// Return ends the set's loan, if it has one.
	Return(set Epoll)
	// Poll handles the packets that have come. It keeps lone acknowledgements for Flush, as a command may soon carry them.
	Poll()
	Flush()
}

// yieldPeriod is within the 10 ms after which Go's monitor takes a goroutine's processor away, and then polls every 20 µs.
const yieldPeriod = 8 * time.Millisecond

// spare counts the processors that have been added to the runtime.
var spare struct {
	sync.Mutex
	added int
}

// addProcessor makes up for the one that a driver keeps while it waits. Further drivers
// share, which costs other goroutines a wait for the monitor only if all of them are busy.
// From then on, the runtime no longer follows changes of the cgroup's limit.
func addProcessor() {
	const most = 4
	spare.Lock()
	defer spare.Unlock()
	if spare.added < most {
		spare.added++
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1)
	}
}

// Driver is one goroutine's event loop. Only Wake may be called by others.
type Driver struct {
	set    Epoll
	bell   int // an eventfd
	events [3]unix.EpollEvent

	woken, asleep atomic.Bool

	held    Channel
	port    Port
	polled  bool // and not flushed
	yielded time.Time
}

// NewDriver returns a driver that also wakes when fd is readable.
func NewDriver(fd int) (*Driver, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	d := &Driver{set: Epoll(set), yielded: time.Now()}
	if d.bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, errors.Join(os.NewSyscallError("eventfd", err), unix.Close(set))
	}
	if err := errors.Join(d.set.Add(d.bell, unix.EPOLLIN|unix.EPOLLET, 0), d.set.Add(fd, unix.EPOLLIN, 0)); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	addProcessor()
	return d, nil
}

// Hold has what is queued on c wait for the next Wait, and borrows its port. It takes no lock that is held during callbacks.
func (d *Driver) Hold(c Channel) {
	if c == d.held {
		return
	}
	d.release()
	c.Hold()
	d.held = c
	if port := c.Port(); port != d.port {
		d.leavePort()
		d.port = port
	}
	if d.port != nil {
		d.port.Borrow(d.set)
	}
}

func (d *Driver) release() {
	if d.held != nil {
		d.held.Release()
		d.held = nil
	}
}

func (d *Driver) send() {
	if d.release(); d.polled {
		d.polled = false
		d.port.Flush()
	}
}

// leavePort leaves kept acknowledgements to the port, which sends them when the loan would have lapsed.
func (d *Driver) leavePort() {
	if d.port != nil {
		d.port.Return(d.set)
	}
	d.port, d.polled = nil, false
}

// Wait sends what is held, waits for Wake, the descriptor or the port, and handles the port's packets. It may return early.
func (d *Driver) Wait() error {
	d.send()
	if time.Since(d.yielded) > yieldPeriod {
		runtime.Gosched()
		d.yielded = time.Now()
	}
	timeout := -1
	if d.asleep.Store(true); d.woken.Load() {
		timeout = 0
	}
	n, err := unix.EpollWait(int(d.set), d.events[:], timeout)
	d.asleep.Store(false)
	if err != nil && !errors.Is(err, unix.EINTR) {
		return os.NewSyscallError("epoll_wait", err)
	}
	for i := range n {
		if d.events[i].Fd == PortEvent {
			d.polled = true
			d.port.Poll()
		}
	}
	d.woken.Store(false)
	return nil
}

// Wake makes the current or the next Wait return. It must not be called after Close.
func (d *Driver) Wake() {
	if d.woken.Store(true); d.asleep.Swap(false) {
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		_, _ = unix.Write(d.bell, one[:]) // it fails only after 2⁶⁴ writes
	}
}

// Close sends what is held, and gives the port back.
func (d *Driver) Close() error {
	d.send()
	d.leavePort()
	return errors.Join(unix.Close(d.bell), unix.Close(int(d.set)))
}
