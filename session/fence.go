package session

import (
	"context"
	"errors"
	"fmt"
)

// ErrUnfenced says that a write was lost in flight, and that the target cannot show that it has ended. It could
// land after a newer write, so the disk's writes and discards fail. Reads and flushes go on. The fence is tried again
// after each reconnect, and by [LUN.Refresh]. A new session knows nothing of the write, and so can write.
//
// Its text must not change, since the command line finds it in what a daemon of another release reports.
var ErrUnfenced = errors.New("an earlier write may still reach the disk")

// FenceEvent reports a disk whose target has no barrier for old writes, or has one again.
type FenceEvent struct {
	// LUN is [Info.Number].
	LUN uint64
	// Err says why there is no barrier. It wraps [ErrUnfenced] if the disk's writes now fail, and is
	// nil when they work again. Otherwise no write is known to be in doubt, and it is only a warning.
	Err error
}

// inDoubtWrites counts what a unit's fence has yet to cover. The session's lock guards it.
type inDoubtWrites struct {
	// events counts the reasons to fence, and fenced those that a fence has dealt with.
	events, fenced uint64
	// writes counts the events that are writes which may still land, and ended those that no longer can.
	// The other events are precautions: a first login, a clean handover, or a write that was aborted.
	writes, ended uint64
	// warned says that the lack of a barrier has been reported.
	warned bool
}

func (d *inDoubtWrites) addPrecaution() { d.events++ }

func (d *inDoubtWrites) addWrites(n int) {
	d.events++
	d.writes += uint64(n)
}

// count returns how many writes may still land.
func (d *inDoubtWrites) count() int { return int(d.writes - d.ended) }

// WriteErr returns an error that wraps [ErrUnfenced] while the disk's writes fail for that reason, and otherwise nil.
func (l *LUN) WriteErr() error {
	if err := l.unfenced.Load(); err != nil {
		return *err
	}
	return nil
}

// fence waits until no write that is in doubt can still land. If the target has no barrier, or a reservation
// refuses it, fence makes the unit refuse writes instead, and also returns nil. vendor is that of the INQUIRY data.
func (l *LUN) fence(ctx context.Context, vendor string) error {
	if err := l.fencing.LockWithin(ctx); err != nil {
		return err
	}
	defer l.fencing.Unlock()
	l.s.mu.Lock()
	seen := l.inDoubtWrites
	l.s.mu.Unlock()
	if seen.events == seen.fenced {
		return nil
	}
	err := l.barrier(ctx, vendor, seen.count())
	lack, lacking := errors.AsType[noBarrierError](err)
	if lacking && seen.count() > 0 && l.s.recovery.LUNReset {
		err = l.resetIfSame(ctx)
		lack, lacking = errors.AsType[noBarrierError](err)
	}
	switch {
	case err == nil:
		l.allowWrites(seen)
	case reserved(err):
		l.postponed.Store(new(fenceError(err)))
	case !lacking:
		return fenceError(err)
	case seen.count() > 0:
		l.refuseWrites(lack)
	default:
		l.allowWrites(seen)
		l.warnOnce(lack)
	}
	return nil
}

func fenceError(err error) error { return fmt.Errorf("fence writes that are in doubt: %w", err) }

// retryFence runs a fence that a reservation has postponed. It returns the conflict if that is still there.
func (l *LUN) retryFence() error {
	if err := l.fence(context.Background(), l.Info().Vendor); err != nil {
		return err
	}
	if err := l.WriteErr(); err != nil {
		return err
	}
	if conflict := l.postponed.Load(); conflict != nil {
		return *conflict
	}
	return nil
}

// resetIfSame sends LUN RESET, unless another disk has appeared behind the LUN: its users must not be disturbed.
func (l *LUN) resetIfSame(ctx context.Context) error {
	if l.known.Load() != nil {
		now, err := l.identify(ctx)
		if err != nil {
			return err
		}
		l.compare(l.known.Load().id, now)
		if err := l.Err(); err != nil {
			return err
		}
	}
	return l.reset(ctx)
}

// allowWrites records that a fence has covered all that it had seen.
func (l *LUN) allowWrites(seen inDoubtWrites) {
	l.s.mu.Lock()
	l.inDoubtWrites.fenced, l.inDoubtWrites.ended = seen.events, seen.writes
	l.s.mu.Unlock()
	l.postponed.Store(nil)
	refused := l.unfenced.Swap(nil)
	if refused != nil {
		l.reportFence(nil)
	}
}

// refuseWrites makes the unit's writes fail with [ErrUnfenced].
func (l *LUN) refuseWrites(lack error) {
	err := fmt.Errorf("%w: %w", ErrUnfenced, lack)
	refused := l.unfenced.Swap(&err)
	if refused == nil {
		l.reportFence(err)
	}
}

func (l *LUN) warnOnce(lack error) {
	l.s.mu.Lock()
	warned := l.inDoubtWrites.warned
	l.inDoubtWrites.warned = true
	l.s.mu.Unlock()
	if !warned {
		l.reportFence(lack)
	}
}

func (l *LUN) reportFence(err error) {
	if notify := l.s.recovery.NotifyFence; notify != nil {
		notify(FenceEvent{LUN: l.addr.Number(), Err: err})
	}
}
