package session_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

const (
	arraySize = 64 << 10
	blockSize = 512
)

// volatileDisk is a disk with a volatile write cache. The file holds what a READ returns, and medium holds
// what is sure to survive a power loss. Only SYNCHRONIZE CACHE and FUA copy data from the file to the medium.
type volatileDisk struct {
	*target.Disk
	t    *testing.T
	file *os.File

	mu     sync.Mutex
	medium []byte
	losses int
}

func newVolatileDisk(t *testing.T) *volatileDisk {
	fd, err := unix.MemfdCreate("disk", unix.MFD_CLOEXEC)
	check.NoError(t, err)
	file := os.NewFile(uintptr(fd), fmt.Sprint("/proc/self/fd/", fd))
	check.NoError(t, file.Truncate(arraySize))
	disk, err := target.OpenDisk(file.Name(), target.DiskOptions{BlockSize: blockSize})
	check.NoError(t, err)
	t.Cleanup(func() {
		check.NoError(t, disk.Close())
		check.NoError(t, file.Close())
	})
	return &volatileDisk{Disk: disk, t: t, file: file, medium: make([]byte, arraySize)}
}

// contents returns what a READ of the whole disk would.
func (d *volatileDisk) contents() []byte { return d.cached(0, arraySize) }

// cached returns what a READ of n bytes would.
func (d *volatileDisk) cached(offset, n int) []byte {
	data := make([]byte, n)
	if _, err := d.file.ReadAt(data, int64(offset)); err != nil {
		d.t.Error(err)
	}
	return data
}

// store writes to the cache.
func (d *volatileDisk) store(data []byte, offset int64) {
	if _, err := d.file.WriteAt(data, offset); err != nil {
		d.t.Error(err)
	}
}

// durable returns n bytes of what is sure to survive a power loss.
func (d *volatileDisk) durable(offset, n int) []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	return bytes.Clone(d.medium[offset:][:n])
}

func (d *volatileDisk) powerLosses() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.losses
}

// flush copies blocks from the cache to the medium.
func (d *volatileDisk) flush(e scsi.Extent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	offset := int64(e.LBA) * blockSize
	if _, err := d.file.ReadAt(d.medium[offset:][:e.Blocks*blockSize], offset); err != nil {
		d.t.Error(err)
	}
}

func (d *volatileDisk) flushAll() { d.flush(scsi.Extent{Blocks: arraySize / blockSize}) }

// completed makes durable what a command has promised to. It fits [target.Config.Amend].
func (d *volatileDisk) completed(cmd *srp.Cmd, rsp *srp.Rsp) {
	switch op := cmd.CDB.Opcode(); {
	case rsp.Status != scsi.Good:
	case op == scsi.OpSyncCache10:
		d.flushAll()
	case op == scsi.OpWrite10 && cmd.CDB.FUA():
		d.flush(cmd.CDB.Extent())
	}
}

// dropCache loses what the cache holds, except for a random quarter of the blocks, which were written back in time.
func (d *volatileDisk) dropCache(random *rand.Rand) {
	for lba := range scsi.LBA(arraySize / blockSize) {
		if random.IntN(4) == 0 {
			d.flush(scsi.Extent{LBA: lba, Blocks: 1})
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.store(d.medium, 0)
	d.losses++
}
