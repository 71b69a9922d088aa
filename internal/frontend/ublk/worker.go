package ublk

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const resultEIO = -int32(unix.EIO)

// worker runs one queue's requests on the disk. It is safe for concurrent use.
type worker struct {
	Config
	node *node
	id   queueID
	// failing says that the queue fails requests without waiting for them, so a tag may already have its next one.
	failing atomic.Bool
}

// answer runs a request with blocking calls.
func (w *worker) answer(ctx context.Context, t tag, desc ioDesc) int32 {
	moved, err := w.execute(ctx, t, desc)
	return w.result(ctx, desc, moved, err)
}

// result returns what the kernel expects: the bytes moved, or a negated errno.
func (w *worker) result(ctx context.Context, desc ioDesc, moved int, err error) int32 {
	if err == nil {
		return int32(moved)
	}
	if ctx.Err() == nil && !w.failing.Load() {
		w.logFailure(desc, err)
	}
	if errors.Is(err, unix.ENOSPC) {
		return -int32(unix.ENOSPC)
	}
	return resultEIO
}

func (w *worker) logFailure(desc ioDesc, err error) {
	event := w.Log.Error().Err(err).Str("backend", w.Backend)
	if desc.op() == opFlush { // which has no offset
		event.Msg("a flush failed")
		return
	}
	event.Int64("offset", desc.offset()).Msg("I/O failed")
}

func (w *worker) execute(ctx context.Context, t tag, desc ioDesc) (moved int, err error) {
	op := desc.op()
	switch {
	case op == opFlush:
		return 0, w.Disk.Sync()
	case op != opRead && w.ReadOnly: // the block layer only warns of a write from within the kernel
		return 0, fs.ErrPermission
	case op == opDiscard:
		return 0, w.Disk.Discard(desc.offset(), desc.length())
	case op == opWriteZeroes:
		return 0, w.writeZeroes(desc)
	case op != opRead && op != opWrite:
		return 0, fmt.Errorf("operation %d: %w", op, errors.ErrUnsupported)
	}
	buffer, err := w.Pool.Get(ctx, int(desc.length()))
	if err != nil {
		return 0, err
	}
	defer w.Pool.Put(buffer)
	if op == opWrite {
		return w.write(t, desc, buffer.B)
	}
	if _, err := w.Disk.ReadAt(buffer.B, desc.offset()); err != nil {
		return 0, err
	}
	return len(buffer.B), w.deliver(t, buffer.B)
}

func (w *worker) write(t tag, desc ioDesc, data []byte) (int, error) {
	if err := w.fetch(t, data); err != nil {
		return 0, err
	}
	if desc.opFlags&flagFUA != 0 {
		return w.Disk.WriteAtFUA(data, desc.offset())
	}
	return w.Disk.WriteAt(data, desc.offset())
}

func (w *worker) writeZeroes(desc ioDesc) error {
	err := w.Disk.WriteZeroes(desc.offset(), desc.length(), desc.opFlags&flagNoUnmap == 0)
	if err != nil || desc.opFlags&flagFUA == 0 {
		return err
	}
	return w.Disk.Sync()
}

// deliver copies a read's data to the kernel.
func (w *worker) deliver(t tag, data []byte) error {
	return w.node.copy(unix.SYS_PWRITE64, w.id.dataOffset(t), data)
}

// fetch copies a write's data from the kernel.
func (w *worker) fetch(t tag, data []byte) error {
	err := w.node.copy(unix.SYS_PREAD64, w.id.dataOffset(t), data)
	if err == nil && w.failing.Load() { // the data may be that of the tag's next request
		return ErrGone
	}
	return err
}
