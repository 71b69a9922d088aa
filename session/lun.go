package session

import (
	"context"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/lunstat"
)

// ErrChanged says that a LUN is no longer the disk that was opened. All its I/O fails from then on.
var ErrChanged = disk.ErrChanged

// CommandError is a SCSI command that the target failed. It matches [io/fs.ErrPermission] if the LUN is
// write-protected, [syscall.ENOSPC] if a thin LUN is full, and [ErrStandby] if the port does not serve the LUN.
type CommandError struct {
	Opcode, Status uint8
	// SenseKey, ASC and ASCQ explain a CHECK CONDITION.
	SenseKey, ASC, ASCQ uint8
}

func (e *CommandError) Error() string { return (*disk.CommandError)(e).Error() }

// Is reports whether e matches one of the errors that [CommandError] lists.
func (e *CommandError) Is(target error) bool { return (*disk.CommandError)(e).Is(target) }

// Info describes a disk. Its text is safe to print.
type Info struct {
	// Number is the LUN as Linux numbers it.
	Number uint64
	// WWID names the disk itself, as in Linux's sysfs ("naa.6001…"). It is empty if the disk has no name.
	WWID            string
	Vendor, Product string
	// Size, BlockSize and MaxTransfer are in bytes.
	Size                   int64
	BlockSize, MaxTransfer int
	ReadOnly               bool
	// Discard says that [LUN.Discard] works.
	Discard bool
}

// Limits says which I/O suits a disk. Its sizes are in bytes. It has these fields:
//
//	PhysicalBlockSize  int   the least that the disk writes without reading first
//	Alignment          int   the offset of the first such block
//	MinimalTransfer    int   transfers should be multiples of it
//	OptimalTransfer    int   zero if the disk states none
//	WriteZeroes        bool  whether the disk writes zeroes without being sent them
type Limits = disk.Limits

// LUN is a disk. It is safe for concurrent use, and a call returns only when its commands have
// completed or the session has given them up.
type LUN struct {
	disk *disk.Disk
	path *disk.Path
}

// Info returns the disk's description, as of the last scan or [LUN.Refresh].
func (l *LUN) Info() Info { return Info(l.disk.Info()) }

// Limits returns what the disk has stated. After [Resume] that is only its block size, until its first I/O.
func (l *LUN) Limits() Limits { return l.disk.Limits() }

// Err returns an error that wraps [ErrChanged] once another disk has been found behind the LUN, and nil until then.
func (l *LUN) Err() error { return l.disk.Err() }

// WriteErr returns an error that wraps [ErrUnfenced] while the disk's writes fail for that reason, and otherwise nil.
func (l *LUN) WriteErr() error { return l.disk.WriteErr() }

// ReadAt implements [io.ReaderAt], for any offset and length. After an
// error other than [io.EOF] it returns 0, and p holds nothing of use.
func (l *LUN) ReadAt(p []byte, offset int64) (int, error) { return l.disk.ReadAt(p, offset) }

// WriteAt implements [io.WriterAt]. The data may sit in the target's cache until [LUN.Sync].
// After an error it returns 0, and any part of p may have been written.
//
// A partial block is read, changed and written back. That is safe against
// other calls in this session, but not against another writer of the block.
func (l *LUN) WriteAt(p []byte, offset int64) (int, error) { return l.disk.WriteAt(p, offset) }

// WriteAtFUA is like [LUN.WriteAt], but returns only when the data is durable.
func (l *LUN) WriteAtFUA(p []byte, offset int64) (int, error) { return l.disk.WriteAtFUA(p, offset) }

// WriteZeroes is like [LUN.WriteAt] with that many zeroes. With unmap, the disk may free their blocks.
// It sends the zeroes only where the disk cannot make them itself.
func (l *LUN) WriteZeroes(offset, length int64, unmap bool) error {
	return l.disk.WriteZeroes(offset, length, unmap)
}

// Sync makes every write that has already returned durable. Once the target has reported the loss
// of such a write, or a power-on while it held some, Sync fails on this disk for the rest of the session.
func (l *LUN) Sync() error { return l.disk.Sync() }

// Discard tells the disk that the whole blocks within a range are unused. What they read as
// afterwards is up to the disk. If the disk cannot discard, it returns [errors.ErrUnsupported].
func (l *LUN) Discard(offset, length int64) error { return l.disk.Discard(offset, length) }

// Refresh reads the disk's description again, so that one that has grown can be used to its new end.
// It waits for the fence of any write in doubt, and tries that again if writes fail with [ErrUnfenced].
// [LUN.WriteErr] then has the result.
func (l *LUN) Refresh(ctx context.Context) error { return l.disk.Refresh(ctx) }

// Confirm makes now the checks that the disk's next I/O would wait for, if there are any.
func (l *LUN) Confirm() error { return l.disk.Confirm(context.Background()) }

// Start starts one read or write if that needs no wait, and reports whether it did. Any outcome but plain success
// continues in the code of the blocking calls. It is for srpinit's own frontends, and is not part of the library.
func (l *LUN) Start(caller *aio.Request) bool { return l.disk.Start(caller) }

// Collect adds to total what the disk has done since the last call.
// It is for srpinit's own daemon, and is not part of the library.
func (l *LUN) Collect(total *lunstat.IO) { l.path.Collect(total) }
