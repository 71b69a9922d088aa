package target

import (
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// Our choices.
const (
	// minMappedRead is where a copy starts to cost more than asking whether the pages are cached.
	minMappedRead = 64 << 10
	// maxMapping keeps a disk's page tables within 128 MiB.
	maxMapping = min(64<<30, math.MaxInt)
)

// mapping lets a large READ be sent from the page cache, which saves a copy. It may cover nothing.
type mapping struct {
	file *os.File
	data []byte
}

// mapFile cannot fail, as what is not mapped is read.
func mapFile(file *os.File, size int64) mapping {
	data, _ := unix.Mmap(int(file.Fd()), 0, int(min(size, maxMapping)), unix.PROT_READ, unix.MAP_SHARED)
	return mapping{file, data}
}

// cached returns n bytes at offset if all of them are in memory, or else nil. Touching any others would wait for the
// device under the connection's lock, fill a hole in tmpfs, or turn an I/O error into a fault. It needs Linux 6.5.
func (m mapping) cached(offset, n int64) []byte {
	end := offset + n
	if n < minMappedRead || end > int64(len(m.data)) {
		return nil
	}
	var stat unix.Cachestat_t
	if unix.Cachestat(uint(m.file.Fd()), &unix.CachestatRange{Off: uint64(offset), Len: uint64(n)}, &stat, 0) != nil {
		return nil
	}
	page := int64(os.Getpagesize())
	if int64(stat.Cache) != (end-1)/page-offset/page+1 {
		return nil
	}
	if size, err := m.file.Seek(0, io.SeekEnd); err != nil || size < end { // it was cut within its last page
		return nil
	}
	return m.data[offset:end]
}

func (m *mapping) close() error {
	data := m.data
	if m.data = nil; data == nil {
		return nil
	}
	return unix.Munmap(data)
}
