package ublk

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"runtime"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/frontend/ublk/uring"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

const (
	controlNode = "/dev/ublk-control"
	blockPrefix = "/dev/ublkb"

	needed = featureUserRecovery | featureUserRecoveryReissue | featureIoctlEncode | featureUserCopy
)

// control runs a command of the driver's. If ctx ends first, it is interrupted or finishes unobserved.
func control(ctx context.Context, op uint32, cmd ctrlCmd) error {
	node, err := os.OpenFile(controlNode, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer node.Close()
	ring, err := takeRing()
	if err != nil {
		return err
	}
	runtime.LockOSThread() // or a queue might get this thread, and end it
	defer runtime.UnlockOSThread()
	cmd.queue = noQueue
	uring.Push(ring, int(node.Fd()), op, 0, cmd)
	var c uring.Completion
	err = ring.Submit()
	if err == nil {
		c, err = ring.Await(ctx)
	}
	if err != nil {
		_ = ring.Close() // which cancels the command
		return err
	}
	keepRing(ring)
	return c.Err()
}

// idleRings have no command. Making and ending a ring costs the kernel more than most commands do.
var idleRings = make(chan *uring.Ring, 16)

func takeRing() (*uring.Ring, error) {
	select {
	case ring := <-idleRings:
		return ring, nil
	default:
		return uring.New(1)
	}
}

func keepRing(ring *uring.Ring) {
	select {
	case idleRings <- ring:
	default:
		_ = ring.Close() // it is idle
	}
}

// exchange runs a command that reads or writes v, and so cannot be abandoned.
func exchange[T devInfo | params | features](op uint32, dev devID, v *T) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(v)
	cmd := ctrlCmd{dev: dev, addr: uint64(uintptr(unsafe.Pointer(v))), len: uint16(unsafe.Sizeof(*v))}
	return control(context.Background(), op, cmd)
}

func (id devID) info() (info devInfo, err error) {
	err = exchange(cmdGetDevInfo, id, &info)
	return info, err
}

func (id devID) path() string { return fmt.Sprint(blockPrefix, id) }

func (id devID) name() string { return fmt.Sprint("ublkb", id) }

func (id devID) directory() *sysfs.Dir { return sysfs.At("/sys/block", id.name()) }

func parseID(name, prefix string) devID {
	n, _ := strconv.ParseUint(strings.TrimPrefix(name, prefix), 10, 32) // the kernel made that name
	return devID(n)
}

// Load loads the module if need be. It fails unless this process can make devices.
func Load(ctx context.Context) error {
	if bits.UintSize < 64 {
		return errors.New("ublk needs a 64-bit srpinit")
	}
	if !sysfs.At("/sys/class/misc").Has("ublk-control") {
		if err := kmod.Load(ctx, "ublk_drv"); err != nil {
			return err
		}
	}
	var have features
	// Each device needs a new ring. An idle one proves nothing, as it still works after io_uring has been disabled.
	ring, err := uring.New(1)
	if err == nil {
		keepRing(ring)
		err = exchange(cmdGetFeatures, anyDev, &have)
	}
	_, ringFailed := errors.AsType[*os.SyscallError](err)
	_, openFailed := errors.AsType[*os.PathError](err)
	switch {
	case ringFailed:
		return fmt.Errorf("ublk needs io_uring, which is disabled or missing: %w", err)
	case openFailed || errors.Is(err, unix.EPERM):
		return fmt.Errorf("ask the ublk driver for its features: %w", err)
	case err != nil || have&needed != needed:
		return errors.New("this kernel's ublk is too old: srpinit needs Linux 6.5 or later")
	}
	return nil
}

// ErrFixedSize says that a device stays smaller than its disk.
var ErrFixedSize = errors.New("a ublk device cannot grow before Linux 6.16")

// Adjust gives a device its size, timer and scheduler.
// It waits for I/O in flight, so the process that serves the device must not call it.
func Adjust(ctx context.Context, path string, size int64) error {
	id := parseID(path, blockPrefix)
	dir := id.directory()
	// When this timer fires, the kernel notices a server that has died with every tag busy. It fails no request.
	// Both settings only add speed, so errors are ignored.
	const timer, milliseconds = "queue/io_timeout", "2000"
	if dir.Text(timer) != milliseconds {
		_ = dir.Write(timer, milliseconds)
		// The target has its own scheduler. This is set only once, so that an operator may choose another.
		_ = dir.Write("queue/scheduler", "none")
	}
	if int64(dir.Number("size"))*sector >= size {
		return nil
	}
	info, err := id.info()
	if err != nil {
		return err
	}
	if info.flags&featureUpdateSize == 0 {
		return ErrFixedSize
	}
	return control(ctx, cmdUpdateSize, ctrlCmd{dev: id, data: uint64(size / sector)})
}
