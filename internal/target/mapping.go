package target

import (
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

// mapFile lets a large READ be sent from the page cache, which saves a copy. It cannot fail, as what is not mapped is read.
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
	if n < minMappedRead || n > maxTransfer || end > int64(len(d.mapped)) || !resident(d.mapped[offset-offset%int64(os.Getpagesize()):end]) {
		return nil
	}
	if size, err := d.file.Seek(0, io.SeekEnd); err != nil || size < end { // it was cut within its last page
		return nil
	}
	return d.mapped[offset:end]
}

// resident reports whether pages are all up to date in memory. cachestat would also count those that are being read, or have failed.
func resident(pages []byte) bool {
	const minPageSize = 4 << 10
	var states [maxTransfer/minPageSize + 1]byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&pages[0])), uintptr(len(pages)), uintptr(unsafe.Pointer(&states[0])))
	return errno == 0 && !slices.ContainsFunc(states[:(len(pages)-1)/os.Getpagesize()+1], func(state byte) bool { return state&1 == 0 })
}

func (d *Disk) closeMapping() error {
	data := d.mapped
	if d.mapped = nil; data == nil {
		return nil
	}
	return unix.Munmap(data)
}
