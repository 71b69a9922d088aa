package target

import (
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Our choices.
const (
	// minMappedRead spares small reads the two system calls of cached.
	minMappedRead = 64 << 10
	// maxMapping keeps a disk's page tables within 128 MiB.
	maxMapping = min(64<<30, math.MaxInt)
)

// mapFile maps the start of a file, so that a large READ can be sent from the page cache without a copy.
// It returns nil if it cannot: what is not mapped is read.
func mapFile(file *os.File, size int64) []byte {
	if unix.Access(file.Name(), unix.W_OK) != nil { // mincore would call every page resident
		return nil
	}
	data, _ := unix.Mmap(int(file.Fd()), 0, int(min(size, maxMapping)), unix.PROT_READ, unix.MAP_SHARED)
	return data
}

// cached returns n bytes at offset if all of them are in memory, or else nil. Touching any others would wait for the
// device under the connection's lock, fill a hole in tmpfs, or turn an I/O error into a fault.
func (d *Disk) cached(offset, n int64) []byte {
	end := offset + n
	if n < minMappedRead || n > maxTransfer || end > int64(len(d.mapped)) {
		return nil
	}
	firstPage := offset - offset%int64(os.Getpagesize())
	if !resident(d.mapped[firstPage:end]) {
		return nil
	}
	size, err := d.file.Seek(0, io.SeekEnd)
	if err != nil || size < end { // it was cut within its last page
		return nil
	}
	return d.mapped[offset:end]
}

// resident reports whether pages are all up to date in memory.
// cachestat would also count those that are being read, or have failed.
func resident(pages []byte) bool {
	const minPageSize = 4 << 10
	var states [maxTransfer/minPageSize + 1]byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE,
		uintptr(unsafe.Pointer(&pages[0])), uintptr(len(pages)), uintptr(unsafe.Pointer(&states[0])))
	count := (len(pages)-1)/os.Getpagesize() + 1
	return errno == 0 && !slices.ContainsFunc(states[:count], func(state byte) bool { return state&1 == 0 })
}

func (d *Disk) closeMapping() error {
	data := d.mapped
	if data == nil {
		return nil
	}
	d.mapped = nil
	if err := unix.Munmap(data); err != nil {
		return fmt.Errorf("unmap %q: %w", d.file.Name(), err)
	}
	return nil
}
