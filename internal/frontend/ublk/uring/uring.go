// Package uring is as much of io_uring as it takes to pass commands to a driver.
package uring

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/io_uring.h.
const (
	setupSQE128 = 1 << 10
	opURingCmd  = 46
	offsetRings = 0
	offsetSQEs  = 0x10000000
)

type params struct {
	sqEntries, cqEntries, flags uint32
	_                           [7]uint32
	sq                          struct {
		head, tail uint32
		_          [4]uint32
		array      uint32
		_          [3]uint32
	}
	cq struct {
		head, tail uint32
		_          [3]uint32
		cqes       uint32
		_          [4]uint32
	}
}

type sqe struct {
	opcode   uint8
	_        [3]byte
	fd       int32
	cmdOp    uint32
	_        [20]byte
	userData uint64
	_        [8]byte
	cmd      [80]byte
}

// Completion is the end of a command.
type Completion struct {
	UserData uint64
	// Result is the driver's, or a negated errno.
	Result int32
	_      uint32
}

// Err returns the errno in a negative result.
func (c Completion) Err() error {
	if c.Result < 0 {
		return unix.Errno(-c.Result)
	}
	return nil
}

// Ring is a pair of queues. [Push], Submit and Reap may run at the same time, but no two calls of the same one.
type Ring struct {
	fd             uintptr
	rings, entries []byte

	sqHead, sqTail, cqHead, cqTail *atomic.Uint32
	sqes                           []sqe
	cqes                           []Completion
}

// New returns a ring. No more than size commands may be between Push and Reap.
func New(size int) (*Ring, error) {
	p := params{flags: setupSQE128}
	// The kernel may complete a command before it has given its entry back, hence twice the size.
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(2*size), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, os.NewSyscallError("io_uring_setup", errno)
	}
	r := &Ring{fd: fd}
	if err := r.mapQueues(&p); err != nil {
		return nil, errors.Join(os.NewSyscallError("map an io_uring", err), r.Close())
	}
	word := func(offset uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.rings[offset])) }
	r.sqHead, r.sqTail = word(p.sq.head), word(p.sq.tail)
	r.cqHead, r.cqTail = word(p.cq.head), word(p.cq.tail)
	r.sqes = unsafe.Slice((*sqe)(unsafe.Pointer(&r.entries[0])), p.sqEntries)
	r.cqes = unsafe.Slice((*Completion)(unsafe.Pointer(&r.rings[p.cq.cqes])), p.cqEntries)
	for i := range p.sqEntries {
		word(p.sq.array + 4*i).Store(i)
	}
	return r, nil
}

// mapQueues maps the memory that the ring shares with the kernel.
func (r *Ring) mapQueues(p *params) (err error) {
	const protection, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	ringsLen := max(p.sq.array+4*p.sqEntries, p.cq.cqes+p.cqEntries*uint32(unsafe.Sizeof(Completion{})))
	r.rings, err = unix.Mmap(int(r.fd), offsetRings, int(ringsLen), protection, flags)
	if err != nil {
		return err
	}
	entriesLen := p.sqEntries * uint32(unsafe.Sizeof(sqe{}))
	r.entries, err = unix.Mmap(int(r.fd), offsetSQEs, int(entriesLen), protection, flags)
	return err
}

// Push queues a command for the driver behind fd. Payload is that driver's struct, of at most 80 bytes.
func Push[Payload any](r *Ring, fd int, op uint32, userData uint64, payload Payload) {
	tail := r.sqTail.Load()
	e := &r.sqes[tail&uint32(len(r.sqes)-1)]
	*e = sqe{opcode: opURingCmd, fd: int32(fd), cmdOp: op, userData: userData}
	*(*Payload)(unsafe.Pointer(&e.cmd[:unsafe.Sizeof(payload)][0])) = payload
	r.sqTail.Store(tail + 1)
}

// Submit hands the kernel all that is queued, and waits for none of it. The commands belong to the
// calling thread: the kernel runs their completions on it, even while it sleeps, and cancels them if it ends.
func (r *Ring) Submit() error {
	for {
		n := r.sqTail.Load() - r.sqHead.Load()
		if n == 0 {
			return nil
		}
		// Not a raw call: this thread may have to close a device for its last user, which sleeps.
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, r.fd, uintptr(n), 0, 0, 0, 0)
		switch errno {
		case 0, unix.EINTR:
		case unix.EAGAIN, unix.ENOMEM: // the kernel is short of memory
			time.Sleep(time.Millisecond)
		default:
			return os.NewSyscallError("io_uring_enter", errno)
		}
	}
}

// FD returns the descriptor, which is readable while there are completions.
func (r *Ring) FD() int { return int(r.fd) }

// Reap returns the oldest completion, if there is one. It makes no system call.
func (r *Ring) Reap() (c Completion, ok bool) {
	head := r.cqHead.Load()
	if head == r.cqTail.Load() {
		return Completion{}, false
	}
	c = r.cqes[head&uint32(len(r.cqes)-1)]
	r.cqHead.Store(head + 1)
	return c, true
}

// Await waits for a completion in the runtime's poller, until ctx ends.
func (r *Ring) Await(ctx context.Context) (c Completion, err error) {
	fd, err := unix.FcntlInt(r.fd, unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return c, os.NewSyscallError("duplicate an io_uring", err)
	}
	err = unix.SetNonblock(fd, true) // which has the runtime poll it
	file := os.NewFile(uintptr(fd), "io_uring")
	defer file.Close()
	if err != nil {
		return c, fmt.Errorf("poll an io_uring: %w", err)
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return c, fmt.Errorf("poll an io_uring: %w", err)
	}
	stop := context.AfterFunc(ctx, func() { _ = file.SetReadDeadline(time.Now()) })
	defer stop()
	err = raw.Read(func(uintptr) (ok bool) {
		c, ok = r.Reap()
		return ok
	})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = context.Cause(ctx)
	}
	return c, err
}

// Close has the kernel cancel what is outstanding, in its own time. Nothing else may be using the ring.
func (r *Ring) Close() (err error) {
	for _, b := range [][]byte{r.rings, r.entries} {
		if b != nil {
			err = errors.Join(err, unix.Munmap(b))
		}
	}
	return errors.Join(err, unix.Close(int(r.fd)))
}
