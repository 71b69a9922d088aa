package session

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"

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

// LUN is a disk. It is safe for concurrent use, and a call returns only
// when its commands have completed or the session has ended.
type LUN struct {
	unit
	info     Info
	id       identity
	mode     scsi.Mode
	maxUnmap uint32

	// patching is held exclusively while a block is read, changed in part and written back.
	patching rwLock

	checked  atomic.Uint64 // the session's attentions when id was last confirmed
	checking rwLock
	changed  error // guarded by checking
}

// Info returns the disk's description.
func (l *LUN) Info() Info { return l.info }

// Sync makes every write that has already returned durable.
func (l *LUN) Sync() error {
	_, err := l.run(&request{cdb: scsi.SyncCache()})
	if unsupported(err) && l.mode.WriteThrough {
		return nil
	}
	return l.wrap(err)
}

// Discard tells the disk that the whole blocks within a range are unused. What they read as
// afterwards is up to the disk. Without [Info.Discard] it returns [errors.ErrUnsupported].
func (l *LUN) Discard(offset, length int64) error {
	if err := l.checkWrite(offset, length); err != nil {
		return l.wrap(err)
	}
	if !l.info.Discard {
		return l.wrap(fmt.Errorf("discard: %w", errors.ErrUnsupported))
	}
	l.patching.RLock()
	defer l.patching.RUnlock()
	size := int64(l.info.BlockSize)
	for lba, end := (offset+size-1)/size, (offset+length)/size; lba < end; {
		n := min(end-lba, int64(l.maxUnmap))
		list := (&scsi.UnmapList{Extents: []scsi.Extent{{LBA: scsi.LBA(lba), Blocks: uint32(n)}}}).Append(nil)
		if _, err := l.run(&request{cdb: scsi.Unmap(uint16(len(list))), data: list, out: true}); err != nil {
			return l.wrap(err)
		}
		lba += n
	}
	return nil
}

func (l *LUN) checkWrite(offset, length int64) error {
	if l.info.ReadOnly {
		return fmt.Errorf("write-protected: %w", fs.ErrPermission)
	}
	if offset < 0 || length < 0 || length > l.info.Size-offset {
		return fmt.Errorf("%d bytes at offset %d are outside its %d: %w", length, offset, l.info.Size, fs.ErrInvalid)
	}
	return nil
}

func (l *LUN) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("LUN %d: %w", l.info.Number, err)
}

func (l *LUN) run(r *request) (outcome, error) {
	r.lun = l.addr
	return l.s.execute(context.Background(), r, l)
}

// checkIdentity holds I/O back after an attention, until the disk proves to be the same.
func (l *LUN) checkIdentity() error {
	if l.checked.Load() == l.s.attentions.Load() {
		return nil
	}
	l.checking.Lock()
	defer l.checking.Unlock()
	for range maxReissues {
		attentions := l.s.attentions.Load()
		if l.changed != nil || l.checked.Load() == attentions {
			break
		}
		now, err := l.identify(context.Background())
		if err != nil {
			return err
		}
		if was := l.id; now.wwid != was.wwid || now.capacity.BlockSize != was.capacity.BlockSize || now.capacity.LastLBA < was.capacity.LastLBA {
			l.changed = fmt.Errorf("%w: it was %v and is %v", ErrChanged, was, now)
			break
		}
		l.checked.Store(attentions)
	}
	return l.changed
}

func (id identity) String() string {
	return fmt.Sprintf("%q with %d blocks of %d bytes", id.wwid, id.capacity.LastLBA+1, id.capacity.BlockSize)
}
