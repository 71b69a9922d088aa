package srpinit

import (
	"context"
	"errors"
	"io"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/session"
)

// Disk is one logical unit of a target. It is safe for concurrent use, and concurrent calls run in parallel.
//
// While it has no path, its I/O waits for up to the tunable recovery.limit (10 minutes). After that, I/O fails at
// once until a login succeeds. srpinit keeps trying until [Client.Close], which also ends any wait.
//
// Before I/O resumes, srpinit makes sure that no interrupted write can still land, and that the LUN is the same disk.
// Where it cannot, writes fail with [session.ErrUnfenced], or all I/O with [session.ErrChanged].
type Disk struct {
	session *user.Session
	lun     *user.Disk
}

// WWID returns the disk's own name, as Linux spells it ("naa.6001…"). It is empty if the disk has none.
func (d *Disk) WWID() string { return d.lun.Info().WWID }

// LUN returns the disk's number on its target.
func (d *Disk) LUN() uint64 { return d.lun.Info().Number }

// Size returns the disk's size in bytes. [Client.Disks] brings it up to date.
func (d *Disk) Size() int64 { return d.lun.Info().Size }

// BlockSize returns the size of a logical block in bytes. I/O of whole blocks is fastest.
func (d *Disk) BlockSize() int { return d.lun.Info().BlockSize }

// PhysicalBlockSize returns the size in bytes of the disk's own blocks. To write less makes the target read first.
func (d *Disk) PhysicalBlockSize() int { return d.lun.Limits().PhysicalBlockSize }

// Alignment returns the offset in bytes of the first whole physical block. It is nearly always 0.
func (d *Disk) Alignment() int { return d.lun.Limits().Alignment }

// OptimalTransfer returns the size in bytes of the requests that the disk prefers, or 0 if it states none.
func (d *Disk) OptimalTransfer() int { return d.lun.Limits().OptimalTransfer }

// ReadAt implements [io.ReaderAt], for any offset and length.
// After an error other than [io.EOF] it returns 0, and p holds nothing of use.
func (d *Disk) ReadAt(p []byte, offset int64) (int, error) {
	n, err := d.lun.ReadAt(p, offset)
	if err == io.EOF { //nolint:errorlint // only the bare value means the end of the disk
		return n, io.EOF
	}
	return n, d.explain(err)
}

// WriteAt implements [io.WriterAt], for any offset and length. The data may stay in the target's cache until
// [Disk.Sync]. After an error it returns 0, and any part of p may have been written.
//
// It reads, changes and writes back a partial block. That is safe against other calls on this disk,
// but not against another initiator that writes the same block.
func (d *Disk) WriteAt(p []byte, offset int64) (int, error) {
	n, err := d.lun.WriteAt(p, offset)
	return n, d.explain(err)
}

// Sync makes every write durable that has already returned.
// Once the target has reported the loss of such a write, Sync fails for as long as the client is open.
func (d *Disk) Sync() error { return d.explain(d.lun.Sync()) }

// Discard tells the disk that the whole blocks within a range of bytes are unused. What they read as afterwards is
// up to the disk. If the disk cannot discard, the error matches [errors.ErrUnsupported].
func (d *Disk) Discard(offset, length int64) error { return d.explain(d.lun.Discard(offset, length)) }

// WriteZeroes is like a [Disk.WriteAt] of zeroes, but sends no data if the disk has WRITE SAME.
func (d *Disk) WriteZeroes(offset, length int64) error {
	return d.explain(d.lun.WriteZeroes(offset, length, false))
}

// Command is a SCSI command for [Disk.Do].
type Command = session.Command

// Result is the target's answer to a [Command].
type Result = session.Result

// ErrUnknownOutcome says that a command was sent, but got no answer. It may have run.
var ErrUnknownOutcome = session.ErrUnknownOutcome

// Do sends any SCSI command to the disk, along its best path. While there is none, it waits as I/O does.
//
// Every status that the target sends is a Result with a nil error, even a unit attention or BUSY. If the answer is
// lost, Do repeats an idempotent command. For any other it returns an error that matches [ErrUnknownOutcome].
func (d *Disk) Do(ctx context.Context, c Command) (Result, error) {
	result, err := d.lun.Do(ctx, c)
	if !errors.Is(err, ErrUnknownOutcome) {
		return result, d.explain(err)
	}
	failure := newError(err)
	failure.retryable, failure.hint = false, "Find out whether the command has run before you send it again."
	return result, failure
}

// explain turns a failure of I/O into an [*Error]. Waiting can help only if the path is the cause.
func (d *Disk) explain(err error) error {
	if err == nil {
		return nil
	}
	state, _ := d.session.State()
	pathFailed := state == session.Failing || errcode.Of(err) == errcode.TimedOut ||
		errors.Is(err, connection.ErrDisconnected) || errors.Is(err, session.ErrStandby)
	failure := newError(err)
	failure.retryable = failure.retryable && pathFailed && state != session.Ended
	return failure
}
