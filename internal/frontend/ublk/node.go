package ublk

import (
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// node is /dev/ublkcN. Data is copied through it, so that a request has a buffer
// only while it runs, and the kernel never keeps an address of ours.
type node struct {
	mu     sync.RWMutex // held exclusively to close
	fd     int
	mapped [][]byte
}

func (n *node) open(path string) (err error) {
	n.fd, err = unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return nil
}

// mapDescs returns a queue's descriptors. They are the kernel's memory, and last until close.
func (n *node) mapDescs(q queueID, depth int) ([]ioDesc, error) {
	descs, err := unix.Mmap(n.fd, q.descsOffset(), descsSize(depth), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map a queue: %w", err)
	}
	n.mapped = append(n.mapped, descs)
	return unsafe.Slice((*ioDesc)(unsafe.Pointer(&descs[0])), depth), nil
}

// copy moves a request's data with pread or pwrite. Neither sleeps, so the scheduler is not told.
func (n *node) copy(syscall uintptr, offset int64, data []byte) error {
	n.mu.RLock()
	defer n.mu.RUnlock()
	moved, _, errno := unix.RawSyscall6(syscall, uintptr(n.fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))),
		uintptr(len(data)), uintptr(offset), 0, 0)
	if errno != 0 {
		return fmt.Errorf("copy a request's data: %w", errno)
	}
	if int(moved) != len(data) {
		return fmt.Errorf("the kernel has copied %d of a request's %d bytes", moved, len(data))
	}
	return nil
}

func (n *node) close() (err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, descs := range n.mapped {
		err = errors.Join(err, unix.Munmap(descs))
	}
	err = errors.Join(err, unix.Close(n.fd))
	n.fd, n.mapped = -1, nil
	return err
}
