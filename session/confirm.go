package session

import (
	"context"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/lunstat"
)

// confirmed reports whether the disk has proved to be the same since the last event that could have changed it.
func (l *LUN) confirmed() bool { return l.checked.Load() == l.attentions.Load() && l.Err() == nil }

// Confirm makes now the checks that the disk's next I/O would wait for, if there are any.
func (l *LUN) Confirm() error { return l.wrap(l.confirm()) }

// confirm fences the unit if need be, and compares the disk behind it with the one that was opened.
// It repeats that until no attention is newer than the comparison.
func (l *LUN) confirm() error {
	if l.confirmed() {
		return nil
	}
	l.checking.Lock()
	defer l.checking.Unlock()
	var start time.Time
	var last recoveryProgress
	for l.Err() == nil && !l.confirmed() {
		// Each of many LUNs may have an attention to report, so there may be many rounds.
		if !start.IsZero() && time.Since(start) >= l.s.cfg.CommandTimeout {
			return errUnconfirmed
		}
		if err := l.check(); err != nil {
			return err
		}
		now := l.recoveryProgress()
		if start.IsZero() || now != last { // neither an outage nor a barrier counts
			start, last = time.Now(), now
		}
	}
	return l.Err()
}

// recoveryProgress is a value that changes with each new channel, and with each fence that becomes due or completes.
type recoveryProgress struct {
	reconnects    uint64
	inDoubtWrites inDoubtWrites
}

func (l *LUN) recoveryProgress() recoveryProgress {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	return recoveryProgress{l.s.reconnects.Load(), l.inDoubtWrites}
}

// check runs one round of confirm. A write in doubt is counted before
// its attention is raised, and check reads them in the other order, so it misses none.
func (l *LUN) check() error {
	attentions := l.attentions.Load()
	if err := l.fence(context.Background(), l.Info().Vendor); err != nil {
		return err
	}
	if l.known.Load().partial {
		return l.reread(context.Background(), false)
	}
	now, err := l.identify(context.Background())
	if err != nil {
		return err
	}
	l.compare(l.known.Load().id, now)
	if l.Err() == nil {
		l.checked.Store(attentions)
	}
	return nil
}

// compare sets [LUN.Err] for good unless now is the same disk as was, which may have grown.
func (l *LUN) compare(was, now identity) {
	switch {
	case now.wwid != was.wwid || now.capacity.BlockSize != was.capacity.BlockSize:
		l.changed.CompareAndSwap(nil, new(fmt.Errorf("%w: it was %v and is %v", ErrChanged, was, now)))
	case now.capacity.LastLBA < was.capacity.LastLBA:
		err := fmt.Errorf("%w: %w from %d to %d blocks of %d bytes",
			ErrChanged, lunstat.ErrShrunk, was.capacity.LastLBA+1, now.capacity.LastLBA+1, now.capacity.BlockSize)
		l.changed.CompareAndSwap(nil, &err)
	}
}

// Refresh reads the disk's description again, so that one that has grown can be used to its new end.
// If its writes fail with [ErrUnfenced], it also tries the fence again: see [LUN.WriteErr] for the result.
func (l *LUN) Refresh(ctx context.Context) error {
	if err := l.checking.LockWithin(ctx); err != nil {
		return l.wrap(err)
	}
	defer l.checking.Unlock()
	if err := l.reread(ctx, true); err != nil {
		return l.wrap(err)
	}
	if err := l.Err(); err != nil {
		return l.wrap(err)
	}
	if l.WriteErr() == nil {
		return nil
	}
	return l.wrap(l.fence(ctx, l.Info().Vendor))
}

// reread replaces the disk's description. Unless grow is set, the size stays.
// If it finds another disk, it sets [LUN.Err] and returns nil.
func (l *LUN) reread(ctx context.Context, grow bool) error {
	d, err := l.describe(ctx, true)
	if err != nil {
		return err
	}
	l.compare(l.known.Load().id, d.id)
	if l.Err() != nil {
		return nil
	}
	was := l.known.Load()
	if !grow {
		d.id, d.info.Size = was.id, was.info.Size
	}
	if d.modeReserved {
		d.info.ReadOnly = was.info.ReadOnly
	}
	l.known.Store(d)
	return nil
}

func (id identity) String() string {
	return fmt.Sprintf("%q with %d blocks of %d bytes", id.wwid, id.capacity.LastLBA+1, id.capacity.BlockSize)
}
