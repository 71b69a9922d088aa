package session

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"
	"time"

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
	*unitState
	info     Info
	id       identity
	mode     scsi.Mode
	maxUnmap uint32

	checked  atomic.Uint64 // attentions when id was last confirmed
	checking rwLock
	changed  error // guarded by checking
}

// Info returns the disk's description.
func (l *LUN) Info() Info { return l.info }

// Sync makes every write that has already returned durable. Once the
// target has reported the loss of such a write, it fails for the rest of the session.
func (l *LUN) Sync() error {
	_, err := l.run(&request{cdb: scsi.SyncCache()})
	if lost := l.lost.Load(); lost != nil {
		return l.wrap(fmt.Errorf("the target has lost an earlier write: %v, %v", lost.Key, lost.Code))
	}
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

// run executes r on this disk. If the target raised an attention in the
// meantime, success counts only once the disk proves to be the same.
func (l *LUN) run(r *request) (outcome, error) {
	r.lun, r.disk = l.addr, l
	o, err := l.s.execute(context.Background(), r)
	if err == nil && !l.confirmed() {
		err = l.confirm()
	}
	return o, err
}

func (l *LUN) confirmed() bool { return l.checked.Load() == l.attentions.Load() }

// confirm compares the disk behind the LUN with the one that was opened, until no attention is newer.
func (l *LUN) confirm() error {
	l.checking.Lock()
	defer l.checking.Unlock()
	for start := time.Now(); l.changed == nil && !l.confirmed(); {
		if time.Since(start) >= l.s.cfg.CommandTimeout { // each of many LUNs may have an attention to report
			return errUnconfirmed
		}
		attentions := l.attentions.Load()
		now, err := l.identify(context.Background())
		if err != nil {
			return err
		}
		if was := l.id; now.wwid != was.wwid || now.capacity.BlockSize != was.capacity.BlockSize || now.capacity.LastLBA < was.capacity.LastLBA {
			l.changed = fmt.Errorf("%w: it was %v and is %v", ErrChanged, was, now)
		} else {
			l.checked.Store(attentions)
		}
	}
	return l.changed
}

func (id identity) String() string {
	return fmt.Sprintf("%q with %d blocks of %d bytes", id.wwid, id.capacity.LastLBA+1, id.capacity.BlockSize)
}
