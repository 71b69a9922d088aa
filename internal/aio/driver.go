package aio

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"slices"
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

// busyTime is how long a driver must wait in vain to count as idle. The value is our choice.
const busyTime = 5 * time.Millisecond

// maxPorts is our choice: how many ports a driver polls. On an adapter, each channel is a port.
const maxPorts = 16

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

	// A driver is busy from a Hold until it is idle. Meanwhile it keeps Go's other threads asleep.
	busy         bool
	expecting    bool
	hasProcessor bool
	watched      watchList
	pruned       time.Time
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
	d.work()
	if timed, ok := c.(Timed); ok {
		d.watched.add(timed)
	}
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
	now := time.Now()
	if now.Sub(d.yielded) > yieldPeriod {
		d.yield(now)
	}
	timeout := forever
	if d.busy {
		timeout = d.watched.tick(now, busyTime)
	}
	// Wait and Wake each set their own flag before they read the other, so no wake-up is lost.
	d.asleep.Store(true)
	if d.woken.Load() {
		timeout = 0
	}
	n, err := d.set.wait(d.events[:], timeout, d.hasProcessor)
	d.asleep.Store(false)
	if err != nil && !errors.Is(err, unix.EINTR) {
		return os.NewSyscallError("epoll_wait", err)
	}
	if err == nil && n == 0 && timeout == busyTime {
		d.rest()
	}
	for _, event := range d.events[:n] {
		if i := slices.IndexFunc(d.ports, func(p *Handoff) bool { return p.event == event.Fd }); i >= 0 {
			d.poll(d.ports[i])
		}
	}
	d.woken.Store(false)
	return nil
}

func (d *Driver) poll(port *Handoff) {
	if d.expecting {
		d.work()
		port.Borrow(d.set)
	}
	d.polled = append(d.polled, port)
	port.Poll()
}

// Expect says whether the driver's requests are waiting for packets. If so, those count as its work. It then keeps
// its ports through a transfer that takes longer than an idle driver may keep them.
func (d *Driver) Expect(packets bool) { d.expecting = packets }

// yield lets the runtime see that the goroutine makes progress. It is also the time for rare work.
func (d *Driver) yield(now time.Time) {
	runtime.Gosched()
	d.yielded = time.Now()
	if now.Sub(d.pruned) > handoffTime {
		d.pruned = now
		d.watched.prune()
	}
}

// work makes the driver busy.
func (d *Driver) work() {
	if !d.busy {
		d.busy = true
		d.hasProcessor = claimProcessor()
	}
}

// rest makes the driver idle.
func (d *Driver) rest() {
	d.watched.clear()
	if d.hasProcessor {
		releaseProcessor()
	}
	d.busy, d.hasProcessor = false, false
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
	d.rest()
	for _, port := range d.ports {
		port.Return(d.set)
	}
	return errors.Join(unix.Close(d.wakeFD), unix.Close(int(d.set)))
}
