package session

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// ErrChanged says that a LUN is no longer the disk that was opened. All its I/O fails from then on.
var ErrChanged = errors.New("the disk behind the LUN has changed")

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

// LUN is a disk. It is safe for concurrent use, and a call returns only when its commands have
// completed or the session has given them up.
type LUN struct {
	unit
	*unitState
	known atomic.Pointer[description]
	cache *cacheState

	checked  atomic.Uint64 // attentions when the identity was last confirmed
	checking rwLock
	changed  atomic.Pointer[error]

	reservation atomic.Pointer[sighting]

	// The session's lock guards these. lastWrite is the number of the last WRITE that has succeeded.
	io        lunstat.IO
	lastWrite uint64
}

// Info returns the disk's description, as of its opening or the last [LUN.Refresh].
func (l *LUN) Info() Info { return l.known.Load().info }

// Err returns an error that wraps [ErrChanged] once another disk has been found behind the LUN, and nil until then.
func (l *LUN) Err() error {
	if err := l.changed.Load(); err != nil {
		return *err
	}
	return nil
}

// Sync makes every write that has already returned durable. Once the target has reported the loss
// of such a write, or a power-on while it held some, Sync fails on this disk for the rest of the session.
func (l *LUN) Sync() error {
	written := l.cache.written.Load()
	_, err := l.run(&request{cdb: scsi.SyncCache()})
	if lost := l.cache.err(); lost != nil {
		return l.result(lost)
	}
	if unsupported(err) && l.known.Load().mode.WriteThrough {
		return nil
	}
	if err == nil {
		l.cache.synced.Store(written) // a slower Sync may lower it again, which is safe
	}
	return l.result(err)
}

// Discard tells the disk that the whole blocks within a range are unused. What they read as
// afterwards is up to the disk. Without [Info.Discard] it returns [errors.ErrUnsupported].
func (l *LUN) Discard(offset, length int64) error {
	if err := l.checkWrite(offset, length); err != nil {
		return l.result(err)
	}
	if err := l.confirm(); err != nil { // this also reads the limits of a resumed disk
		return l.result(err)
	}
	d := l.known.Load()
	if !d.info.Discard {
		return l.result(fmt.Errorf("discard: %w", errors.ErrUnsupported))
	}
	l.rmwLock.RLock()
	defer l.rmwLock.RUnlock()
	size := int64(d.info.BlockSize)
	for lba, end := (offset+size-1)/size, (offset+length)/size; lba < end; {
		n := min(end-lba, int64(d.maxUnmap))
		list := (&scsi.UnmapList{Extents: []scsi.Extent{{LBA: scsi.LBA(lba), Blocks: uint32(n)}}}).Append(nil)
		if _, err := l.run(&request{cdb: scsi.Unmap(uint16(len(list))), data: list, out: true}); err != nil {
			return l.result(err)
		}
		lba += n
	}
	return nil
}

func (l *LUN) checkWrite(offset, length int64) error {
	info := &l.known.Load().info
	if info.ReadOnly {
		return fmt.Errorf("write-protected: %w", fs.ErrPermission)
	}
	if offset < 0 || length < 0 || length > info.Size-offset {
		return fmt.Errorf("%d bytes at offset %d are outside its %d: %w", length, offset, info.Size, fs.ErrInvalid)
	}
	return nil
}

func (l *LUN) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("LUN %d: %w", l.addr.Number(), err)
}

// run executes r on this disk. If the target raised an attention in the
// meantime, success counts only once the disk proves to be the same.
func (l *LUN) run(r *request) (outcome, error) {
	r.lun = l.addr
	r.disk = l
	o, err := l.s.execute(context.Background(), r)
	if err != nil {
		return o, err
	}
	if r.cached {
		l.cache.written.Add(1)
	}
	return o, l.confirm()
}
