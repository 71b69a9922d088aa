package target

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// DiskOptions says how a file is presented.
type DiskOptions struct {
	BlockSize int
	ReadOnly  bool
	// NoFUA refuses the FUA bit, as some targets do.
	NoFUA bool
	// NoWriteSame refuses WRITE SAME as an unknown command.
	NoWriteSame bool
	// Limits replaces the usual block limits where it is not zero. MaxTransfer and MaxWriteSame are enforced.
	Limits scsi.BlockLimits
	// Designators is encoded designators, which the identification page has after the disk's NAA name.
	Designators string
	// TPGS says who may change the ALUA states. The default is implicit, and with LIO also explicit.
	TPGS scsi.TPGS
	// ActivePassive puts the other active groups on standby when SET TARGET PORT GROUPS makes one active.
	ActivePassive bool
}

// Disk is a file or block device served as a LUN.
type Disk struct {
	DiskOptions
	file   *os.File
	mapped []byte // the start of file, or none of it
	users  users

	blocks, naa         atomic.Uint64
	unmapped, protected atomic.Bool
	unreachable         atomic.Bool
	refusal             atomic.Pointer[scsi.Sense]

	ports        ports
	kept         keptAttentions
	reservations reservations
}

// OpenDisk opens a file of a whole number of blocks.
// The disk's WWID follows from the host's name and the file's absolute path.
func OpenDisk(path string, options DiskOptions) (*Disk, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if kind := info.Mode().Type(); kind != 0 && kind != os.ModeDevice {
		return nil, fmt.Errorf("%q is neither a file nor a block device", path)
	}
	mode := os.O_RDWR
	if options.ReadOnly {
		mode = os.O_RDONLY
	}
	d := &Disk{DiskOptions: options}
	d.file, err = os.OpenFile(path, mode, 0)
	if err != nil {
		return nil, err
	}
	if err := d.describe(); err != nil {
		closeErr := d.Close()
		return nil, errors.Join(err, closeErr)
	}
	d.mapped = mapFile(d.file, d.Size())
	return d, nil
}

// describe sets the disk's size and WWID.
func (d *Disk) describe() error {
	size, err := d.file.Seek(0, io.SeekEnd)
	if err != nil {
		return fmt.Errorf("find the disk's size: %w", err)
	}
	host, err := os.Hostname()
	if err != nil {
		return fmt.Errorf("read the host name for the disk's WWID: %w", err)
	}
	path, err := filepath.Abs(d.file.Name())
	if err != nil {
		return fmt.Errorf("find the absolute path of %q: %w", d.file.Name(), err)
	}
	if size == 0 || size%int64(d.BlockSize) != 0 {
		return fmt.Errorf("%q has %d bytes, and a disk needs a whole number of %d-byte blocks: resize it with truncate -s",
			d.file.Name(), size, d.BlockSize)
	}
	const locallyAssigned = 3 << 4
	sum := sha256.Sum256([]byte(host + ":" + path))
	sum[0] = locallyAssigned | sum[0]&0xf
	d.naa.Store(binary.BigEndian.Uint64(sum[:]))
	d.Resize(size)
	return nil
}

// Close closes the file. No target may be serving it.
func (d *Disk) Close() error {
	unmapErr := d.closeMapping()
	closeErr := d.file.Close()
	return errors.Join(unmapErr, closeErr)
}

// Size returns the disk's size in bytes.
func (d *Disk) Size() int64 { return int64(d.blockCount()) * int64(d.BlockSize) }

// WWID returns the name that initiators see.
func (d *Disk) WWID() string { return "naa." + hex.EncodeToString(d.name()) }

func (d *Disk) name() []byte { return binary.BigEndian.AppendUint64(nil, d.naa.Load()) }

func (d *Disk) capacity() *scsi.Capacity {
	return &scsi.Capacity{
		LastLBA: d.blockCount() - 1, BlockSize: uint32(d.BlockSize), Thin: true,
	}
}

func (d *Disk) limits() scsi.BlockLimits {
	// Our choices. A WRITE SAME holds up the transport's goroutine.
	const unmapExtents, maxWriteSame = 64, 32 << 20
	limits := d.Limits
	limits.MaxTransfer = cmp.Or(limits.MaxTransfer, uint32(maxTransfer/d.BlockSize))
	limits.MaxUnmap = cmp.Or(limits.MaxUnmap, math.MaxUint32)
	limits.MaxUnmapExtents = cmp.Or(limits.MaxUnmapExtents, unmapExtents)
	if !d.NoWriteSame {
		limits.MaxWriteSame = cmp.Or(limits.MaxWriteSame, uint64(maxWriteSame/d.BlockSize))
	}
	return limits
}

func (d *Disk) locate(e scsi.Extent) (offset, length int64, ok bool) {
	size, blocks := int64(d.BlockSize), d.blockCount()
	return int64(e.LBA) * size, int64(e.Blocks) * size, e.LBA <= blocks && scsi.LBA(e.Blocks) <= blocks-e.LBA
}

// read returns as many bytes as p holds, in p or elsewhere. They must not be changed.
func (d *Disk) read(p []byte, offset int64) ([]byte, *scsi.Sense) {
	if cached := d.cached(offset, int64(len(p))); cached != nil {
		return cached, nil
	}
	if _, err := d.file.ReadAt(p, offset); err != nil {
		return nil, readError
	}
	return p, nil
}

func (d *Disk) write(p []byte, offset int64) *scsi.Sense {
	if d.writeProtected() {
		return writeProtected
	}
	_, err := d.file.WriteAt(p, offset)
	return writeSense(err)
}

func (d *Disk) sync() *scsi.Sense { return writeSense(d.file.Sync()) }

func (d *Disk) unmap(extents []scsi.Extent) *scsi.Sense {
	if d.writeProtected() {
		return writeProtected
	}
	for _, e := range extents {
		offset, length, ok := d.locate(e)
		if !ok {
			return outOfRange
		}
		if length == 0 {
			continue
		}
		// UNMAP promises nothing about the data, so a file system without holes may keep it.
		err := d.punchHole(offset, length)
		if err != nil && !errors.Is(err, errors.ErrUnsupported) {
			return writeSense(err)
		}
	}
	return nil
}

func (d *Disk) punchHole(offset, length int64) error {
	return unix.Fallocate(int(d.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
}

func writeSense(err error) *scsi.Sense {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOSPC):
		return outOfSpace
	}
	return writeError
}
