// Package volatile gives a disk of the embedded target a write cache that a test can lose.
package volatile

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

// The size of every disk, and that of its blocks.
const (
	Size      = 64 << 10
	BlockSize = 512
)

// Disk is a disk with a volatile write cache. The file holds what a READ returns, and medium holds
// what is sure to survive a power loss. Only SYNCHRONIZE CACHE and FUA copy data from the file to the medium.
type Disk struct {
	*target.Disk
	t    *testing.T
	file *os.File

	mu     sync.Mutex
	medium []byte
	losses int
}

// New returns a disk of zeroes that lasts as long as the test.
func New(t *testing.T) *Disk {
	t.Helper()
	fd, err := unix.MemfdCreate("disk", unix.MFD_CLOEXEC)
	check.NoError(t, err)
	file := os.NewFile(uintptr(fd), fmt.Sprint("/proc/self/fd/", fd))
	check.NoError(t, file.Truncate(Size))
	disk, err := target.OpenDisk(file.Name(), target.DiskOptions{BlockSize: BlockSize})
	check.NoError(t, err)
	t.Cleanup(func() {
		check.NoError(t, disk.Close())
		check.NoError(t, file.Close())
	})
	return &Disk{Disk: disk, t: t, file: file, medium: make([]byte, Size)}
}

// Contents returns what a READ of the whole disk would.
func (d *Disk) Contents() []byte { return d.Cached(0, Size) }

// Cached returns what a READ of n bytes would.
func (d *Disk) Cached(offset, n int) []byte {
	data := make([]byte, n)
	if _, err := d.file.ReadAt(data, int64(offset)); err != nil {
		d.t.Error(err)
	}
	return data
}

// Store writes to the cache.
func (d *Disk) Store(data []byte, offset int64) {
	if _, err := d.file.WriteAt(data, offset); err != nil {
		d.t.Error(err)
	}
}

// Durable returns n bytes of what is sure to survive a power loss.
func (d *Disk) Durable(offset, n int) []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	return bytes.Clone(d.medium[offset:][:n])
}

// PowerLosses counts the calls of DropCache.
func (d *Disk) PowerLosses() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.losses
}

// flush copies blocks from the cache to the medium.
func (d *Disk) flush(e scsi.Extent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	offset := int64(e.LBA) * BlockSize
	if _, err := d.file.ReadAt(d.medium[offset:][:e.Blocks*BlockSize], offset); err != nil {
		d.t.Error(err)
	}
}

// FlushAll copies the whole cache to the medium.
func (d *Disk) FlushAll() { d.flush(scsi.Extent{Blocks: Size / BlockSize}) }

// Completed makes durable what a command has promised to. It fits [target.Config.Amend].
func (d *Disk) Completed(cmd *srp.Cmd, rsp *srp.Rsp) {
	switch op := cmd.CDB.Opcode(); {
	case rsp.Status != scsi.Good:
	case op == scsi.OpSyncCache10:
		d.FlushAll()
	case op == scsi.OpWrite10 && cmd.CDB.FUA():
		d.flush(cmd.CDB.Extent())
	}
}

// DropCache loses what the cache holds, except for a random quarter of the blocks, which were written back in time.
func (d *Disk) DropCache(random *rand.Rand) {
	for lba := range scsi.LBA(Size / BlockSize) {
		if random.IntN(4) == 0 {
			d.flush(scsi.Extent{LBA: lba, Blocks: 1})
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.Store(d.medium, 0)
	d.losses++
}
