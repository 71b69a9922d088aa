package session

import (
	"cmp"
	"context"
	"fmt"
	"time"
)

func (l *LUN) confirmed() bool { return l.checked.Load() == l.attentions.Load() && l.Err() == nil }

// Confirm makes now the checks that the disk's next I/O would wait for, if there are any.
func (l *LUN) Confirm() error { return l.wrap(l.confirm()) }

// confirm fences the unit if need be, and compares the disk behind it with the one that was opened, until no attention is newer.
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

// recoveryProgress changes with each new channel, and with each fence that becomes due or completes.
type recoveryProgress struct {
	reconnects    uint64
	inDoubtWrites inDoubtWrites
}

func (l *LUN) recoveryProgress() recoveryProgress {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	return recoveryProgress{l.s.reconnects.Load(), l.inDoubtWrites}
}

// check is one round. A doubt is counted before its attention and read after it, so none is missed.
func (l *LUN) check() error {
	attentions := l.attentions.Load()
	if err := l.fence(context.Background(), l.Info().Vendor); err != nil {
		return err
	}
	if l.known.Load().partial {
		return l.reread(context.Background(), false)
	}
	now, err := l.identify(context.Background())
	if err == nil && l.matches(now) {
		l.checked.Store(attentions)
	}
	return err
}

// matches reports whether now is the same disk, which may have grown. If not, the LUN is finished.
func (l *LUN) matches(now identity) bool {
	was := l.known.Load().id
	if now.wwid != was.wwid || now.capacity.BlockSize != was.capacity.BlockSize || now.capacity.LastLBA < was.capacity.LastLBA {
		l.changed.Store(new(fmt.Errorf("%w: it was %v and is %v", ErrChanged, was, now)))
	}
	return l.Err() == nil
}

// Refresh reads the disk's description again, so that one that has grown can be used to its new end.
// If its writes fail with [ErrUnfenced], it also tries the fence again: see [LUN.WriteErr] for the result.
func (l *LUN) Refresh(ctx context.Context) error {
	if err := l.checking.LockWithin(ctx); err != nil {
		return l.wrap(err)
	}
	defer l.checking.Unlock()
	err := cmp.Or(l.reread(ctx, true), l.Err())
	if err == nil && l.WriteErr() != nil {
		err = l.fence(ctx, l.Info().Vendor)
	}
	return l.wrap(err)
}

func (l *LUN) reread(ctx context.Context, grow bool) error {
	d, err := l.describe(ctx)
	if err != nil || !l.matches(d.id) {
		return err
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
