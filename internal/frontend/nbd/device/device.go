// Package device serves an export to the kernel as /dev/nbdN. The device outlives
// the process: its I/O waits, and a successor takes it over by its backend's name.
package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// Config describes a device.
type Config struct {
	// Backend names it among all of the machine's.
	Backend string
	Export  *nbd.Export
	Pool    *bufpool.Bounded
	// MaxTransfer is the largest request that the kernel should make.
	MaxTransfer int
	// Patience is how long I/O waits for a successor. Zero is for ever.
	Patience time.Duration
	Log      zerolog.Logger
}

// Device is a device that is being served.
type Device struct {
	cfg   Config
	index uint32
	open  context.Context //nolint:containedctx // a stop signal
	stop  context.CancelFunc
	done  chan struct{}
}

// ErrGone says that there is no device to take over.
var ErrGone = errors.New("the device has been removed")

// Load loads the module if need be.
func Load(ctx context.Context) error {
	if sysfs.At("/sys/module").Has("nbd") {
		return nil
	}
	return kmod.Load(ctx, "nbd")
}

// Create makes a device. [Load] must have succeeded.
func Create(cfg Config) (*Device, error) {
	const year = 365 * 24 * time.Hour
	conn, index, err := callWithSocket(cmdConnect, func(a *netlink.AttributeEncoder) {
		a.Uint64(attrSize, 0) // see finish
		a.Uint64(attrBlockSize, uint64(cfg.Export.BlockSize))
		a.Uint64(attrServerFlags, uint64(cfg.Export.Flags()))
		a.Uint64(attrTimeout, 0) // any other would drop the socket during an outage
		a.Uint64(attrDeadTimeout, uint64(max(cmp.Or(cfg.Patience, year), time.Minute)/time.Second))
		a.String(attrBackend, cfg.Backend)
	})
	if err != nil {
		return nil, fmt.Errorf("make an NBD device with blocks of %d bytes: %w", cfg.Export.BlockSize, err)
	}
	d := start(cfg, index, conn)
	if err := machine.keep(nameOf(index), cfg.Backend); err != nil {
		disconnectErr := d.disconnect()
		d.Leave()
		d.Wait()
		return nil, errors.Join(fmt.Errorf("note whose device %s is: %w", d.Path(), err), disconnectErr)
	}
	return d.finish()
}

// finish tunes a device that has no size yet, and then gives it its size. It removes the device if that fails.
// Each of those steps waits for I/O in flight, and udev reads a new device at once. An empty device gets no I/O.
func (d *Device) finish() (*Device, error) {
	dir := directory(d.index)
	if dir.Number("size") > 0 {
		return d, nil
	}
	// Both only add speed. The kernel repeats what a dead process had in flight when this timer fires.
	_ = dir.Write("queue/io_timeout", "5000")
	_ = dir.Write("queue/max_sectors_kb", strconv.Itoa(max(d.cfg.MaxTransfer, os.Getpagesize())/1024))
	if err := Resize(d.Path(), d.cfg.Export.Len()); err != nil {
		removeErr := d.Remove()
		d.Wait()
		return nil, errors.Join(fmt.Errorf("set the size of %s: %w", d.Path(), err), removeErr)
	}
	return d, nil
}

// TakeOver serves the device that a predecessor has left.
func TakeOver(cfg Config) (*Device, error) {
	for _, path := range Find(cfg.Backend) {
		d := Device{cfg: cfg, index: indexOf(path)}
		conn, err := d.reconnect()
		if err == nil {
			return start(cfg, d.index, conn).finish() // the predecessor may have died before it did
		}
		if !errors.Is(err, ErrGone) {
			return nil, fmt.Errorf("take %s over: %w", path, err)
		}
	}
	_ = machine.forget(cfg.Backend) // a note that stays fits no device
	return nil, ErrGone
}

func start(cfg Config, index uint32, conn net.Conn) *Device {
	d := &Device{cfg: cfg, index: index, done: make(chan struct{})}
	d.open, d.stop = context.WithCancel(context.Background())
	go d.serve(conn)
	return d
}

func nameOf(index uint32) string { return fmt.Sprint("nbd", index) }

func directory(index uint32) *sysfs.Dir { return sysfs.At(machine.block, nameOf(index)) }

func indexOf(path string) uint32 {
	n, _ := strconv.ParseUint(strings.TrimPrefix(path, "/dev/nbd"), 10, 32) // the kernel made that name
	return uint32(n)
}

// Find returns the paths of the devices that have a backend. A removed one may keep it for as long as it is open.
func Find(backend string) (paths []string) {
	for _, name := range machine.find(backend) {
		paths = append(paths, "/dev/"+name)
	}
	return paths
}

// Path returns the device's node.
func (d *Device) Path() string { return "/dev/" + nameOf(d.index) }

// ours reports whether the device at our index is still the one that we serve.
func (d *Device) ours() bool { return machine.of(nameOf(d.index)) == d.cfg.Backend }

// reconnect gives the device a new socket, and returns our end.
func (d *Device) reconnect() (net.Conn, error) {
	if !machine.keptByKernel(nameOf(d.index)) && !d.ours() { // otherwise the kernel checks that
		return nil, ErrGone
	}
	conn, _, err := callWithSocket(cmdReconfigure, func(a *netlink.AttributeEncoder) {
		a.Uint32(attrIndex, d.index)
		a.String(attrBackend, d.cfg.Backend)
	})
	if errors.Is(err, unix.EINVAL) { // it has been disconnected, but is still open somewhere
		return nil, ErrGone
	}
	return conn, err
}

// serve answers the kernel's requests, and gives it a new socket whenever it closes one.
// The kernel closes a new socket unused for as long as it believes that the old one works.
func (d *Device) serve(conn net.Conn) {
	defer close(d.done)
	for {
		err := nbd.ServeKernel(d.open, conn, d.cfg.Export, d.cfg.Pool, d.cfg.Log)
		for conn = nil; conn == nil; {
			if err == nil || errors.Is(err, ErrGone) {
				return
			}
			select {
			case <-d.open.Done():
				return
			case <-time.After(50 * time.Millisecond):
			}
			conn, err = d.reconnect()
		}
	}
}

// Err says why serving has ended, if it has.
func (d *Device) Err() error {
	select {
	case <-d.done:
		return errors.New("another program has disconnected its device")
	default:
		return nil
	}
}

// Leave stops answering at once, so that a successor gets what is in flight again.
func (d *Device) Leave() { d.stop() }

// Wait returns after Leave, once the export's disk has finished or failed all that is in flight.
func (d *Device) Wait() { <-d.done }

// Remove disconnects the device, and stops serving it. What is in flight fails.
// The export must not be holding I/O back.
func (d *Device) Remove() (err error) {
	defer d.Leave()
	if d.ours() {
		err = d.disconnect()
	}
	if err != nil {
		return err
	}
	return machine.forget(d.cfg.Backend)
}

func (d *Device) disconnect() error {
	_, err := call(cmdDisconnect, func(a *netlink.AttributeEncoder) { a.Uint32(attrIndex, d.index) })
	return err
}

// Resize raises a device's size. It waits for I/O in flight, so the process that serves the device may call it only
// while the device is empty.
func Resize(path string, size int64) error {
	index := indexOf(path)
	dir := directory(index)
	if int64(dir.Number("size"))*512 >= size {
		return nil
	}
	_, err := call(cmdReconfigure, func(a *netlink.AttributeEncoder) {
		a.Uint32(attrIndex, index)
		a.String(attrBackend, machine.of(nameOf(index)))
		a.Uint64(attrSize, uint64(size))
	})
	return err
}

// FindPartitions has the kernel read the partition table of a device that shows no partition, if it may have skipped
// that. The kernels that keep no backend do so when udev has the device open as it gets its size.
// It waits for I/O, so the process that serves the device must not call it.
func FindPartitions(path string) error {
	name := nameOf(indexOf(path))
	if machine.keptByKernel(name) || len(sysfs.At(machine.block).List(name, name+"p*")) > 0 {
		return nil
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	// It fails if the device is in use as a whole, or if the module allows no partitions. Neither is a fault.
	_ = unix.IoctlSetInt(int(f.Fd()), unix.BLKRRPART, 0)
	return nil
}
