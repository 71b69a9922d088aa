package aio

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Channel is a connection that a driver can run.
type Channel interface {
	// Hold delays what is queued from now on, so that Release can send it together.
	Hold()
	Release()
	// Port returns the channel's [*Handoff], or nil if a driver cannot poll the channel.
	Port() Port
}

// Port is a socket that one driver at a time may poll in place of the socket's own reader goroutine.
// The reader takes the socket back unless the driver keeps calling Borrow, so an idle or stuck driver blocks nobody.
type Port interface {
	// Borrow starts or extends the driver's polling, unless another driver polls the port.
	// The port is then in the set.
	Borrow(set Epoll)
	// Return gives the port back to its reader, if it is in the set.
	Return(set Epoll)
	// Poll handles the packets that have come.
	// It leaves lone acknowledgements to Flush, as a command may soon carry them.
	Poll()
	Flush()
}

// yieldPeriod is how often a driver yields its processor.
// After 10 ms without that, Go's monitor takes the processor away, and then polls every 20 µs.
const yieldPeriod = 8 * time.Millisecond

// maxPorts is our choice: how many ports a driver polls. On an adapter, each channel is a port.
const maxPorts = 16

// spare counts the processors that have been added to the runtime.
var spare struct {
	sync.Mutex
	added int
}

// addProcessor raises GOMAXPROCS by one, as a driver keeps a processor while it waits. It does so for four drivers.
// Further ones share, which makes other goroutines wait for the monitor only if all drivers are busy.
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
	wakeFD int // an eventfd, which Wake writes

	woken, asleep atomic.Bool

	*driven // behind a pointer, since the released API has a Driver that is comparable
	yielded time.Time
}

// driven is what a driver runs.
type driven struct {
	held   []Channel
	ports  []*Handoff // the one that was added last is last
	polled []*Handoff // and not flushed
	events [2 + maxPorts]unix.EpollEvent
}

// NewDriver returns a driver that also wakes when fd is readable, unless that is negative.
func NewDriver(fd int) (*Driver, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	d := &Driver{set: Epoll(set), driven: new(driven), yielded: time.Now()}
	d.wakeFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("eventfd", err), unix.Close(set))
	}
	if err := d.set.Add(d.wakeFD, unix.EPOLLIN|unix.EPOLLET, 0); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	if fd >= 0 {
		if err := d.set.Add(fd, unix.EPOLLIN, 0); err != nil {
			return nil, errors.Join(err, d.Close())
		}
	}
	addProcessor()
	return d, nil
}

// Hold delays what is queued on c until the next Wait, and starts polling its port.
// It takes no lock that is held during callbacks.
func (d *Driver) Hold(c Channel) {
	if slices.Contains(d.held, c) {
		return
	}
	c.Hold()
	d.held = append(d.held, c)
	port, ok := c.Port().(*Handoff)
	if !ok {
		return
	}
	if !slices.Contains(d.ports, port) {
		d.addPort(port)
	}
	port.Borrow(d.set)
}

// addPort makes room by leaving the oldest port.
func (d *Driver) addPort(port *Handoff) {
	if len(d.ports) == maxPorts {
		d.ports[0].Return(d.set)
		d.ports = slices.Delete(d.ports, 0, 1)
	}
	d.ports = append(d.ports, port)
}

// send sends the held commands, and then the acknowledgements that those have not carried.
func (d *Driver) send() {
	for _, c := range d.held {
		c.Release()
	}
	clear(d.held)
	d.held = d.held[:0]
	for _, port := range d.polled {
		port.Flush()
	}
	clear(d.polled)
	d.polled = d.polled[:0]
}

// Wait sends what is held, waits for Wake, the descriptor or a port, and handles the ports' packets.
// It may return early.
func (d *Driver) Wait() error {
	d.send()
	if time.Since(d.yielded) > yieldPeriod {
		runtime.Gosched()
		d.yielded = time.Now()
	}
	timeout := -1
	// Wait and Wake each set their own flag before they read the other, so no wake-up is lost.
	d.asleep.Store(true)
	if d.woken.Load() {
		timeout = 0
	}
	n, err := unix.EpollWait(int(d.set), d.events[:], timeout)
	d.asleep.Store(false)
	if err != nil && !errors.Is(err, unix.EINTR) {
		return os.NewSyscallError("epoll_wait", err)
	}
	for _, event := range d.events[:max(n, 0)] {
		if i := slices.IndexFunc(d.ports, func(p *Handoff) bool { return p.event == event.Fd }); i >= 0 {
			d.polled = append(d.polled, d.ports[i])
			d.ports[i].Poll()
		}
	}
	d.woken.Store(false)
	return nil
}

// Wake makes the current or the next Wait return. It must not be called after Close.
func (d *Driver) Wake() {
	d.woken.Store(true)
	wasAsleep := d.asleep.Swap(false)
	if wasAsleep {
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		_, _ = unix.Write(d.wakeFD, one[:]) // it fails only after 2⁶⁴ writes
	}
}

// Close sends what is held, and gives the ports back.
func (d *Driver) Close() error {
	d.send()
	for _, port := range d.ports {
		port.Return(d.set)
	}
	return errors.Join(unix.Close(d.wakeFD), unix.Close(int(d.set)))
}
