package disk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/login"
)

// FenceEvent reports a disk whose target has no barrier for old writes, or has one again.
type FenceEvent struct {
	// LUN is [Info.Number].
	LUN uint64
	// Err says why there is no barrier. It wraps [ErrUnfenced] if the disk's writes now fail, and is
	// nil when they work again. Otherwise no write is known to be in doubt, and it is only a warning.
	Err error
}

// doubt is a reason for a barrier: a write that may still land on some blocks.
type doubt struct {
	span
	// writes is how many it stands for. A precaution has none: a first login, or a write that was aborted.
	writes int
	// quiet must be reached before the barrier is sent.
	quiet *channel.Quiet
	// tried says that a barrier has failed for it. Reads no longer wait then.
	tried atomic.Bool
}

// widened returns x for another disk, whose blocks may have another size.
func (x *doubt) widened() *doubt { return &doubt{span: everything, writes: x.writes, quiet: x.quiet} }

func countWrites(doubts []*doubt) (n int) {
	for _, x := range doubts {
		n += x.writes
	}
	return n
}

// fence is a disk's doubts, and what has become of the attempts to end them.
type fence struct {
	// running is held during a barrier, and guards warned.
	running mutex
	// warned says that the lack of a barrier has been reported.
	warned bool
	// While one of these is set, all writes fail. unfenced says that the target has no barrier.
	// postponed is the reservation conflict that has stopped the last one, which each write tries again.
	unfenced, postponed atomic.Pointer[error]
	// ended is the disk's age when a barrier last ended a write in doubt, or zero.
	ended atomic.Int64

	mu     sync.Mutex               // for changes of doubts
	doubts atomic.Pointer[[]*doubt] // nil if there are none
}

func (f *fence) list() []*doubt {
	if doubts := f.doubts.Load(); doubts != nil {
		return *doubts
	}
	return nil
}

func (f *fence) add(x *doubt) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.doubts.Store(new(append(f.list(), x))) // no reader's list reaches that far
}

func (f *fence) remove(ended []*doubt) {
	f.mu.Lock()
	defer f.mu.Unlock()
	rest := slices.DeleteFunc(slices.Clone(f.list()), func(x *doubt) bool { return slices.Contains(ended, x) })
	if len(rest) == 0 {
		f.doubts.Store(nil)
		return
	}
	f.doubts.Store(&rest)
}

// allowRetry makes the next I/O try the barriers again that have failed.
func (f *fence) allowRetry() {
	for _, x := range f.list() {
		x.tried.Store(false)
	}
}

// awaitsBarrier reports whether a write is in doubt for which no barrier has failed.
func (f *fence) awaitsBarrier() bool {
	return slices.ContainsFunc(f.list(), func(x *doubt) bool { return x.writes > 0 && !x.tried.Load() })
}

// verdict returns why writes fail, or nil.
func (f *fence) verdict() error {
	if err := f.unfenced.Load(); err != nil {
		return *err
	}
	if err := f.postponed.Load(); err != nil {
		return *err
	}
	return nil
}

// holdsUp reports whether a command on those blocks may not be sent while x lasts.
func (f *fence) holdsUp(x *doubt, blocks span, writes bool) bool {
	if writes {
		return x.overlaps(blocks) || f.verdict() != nil
	}
	return x.overlaps(blocks) && !x.tried.Load()
}

func (f *fence) blocks(blocks span, writes bool) bool {
	return slices.ContainsFunc(f.list(), func(x *doubt) bool { return f.holdsUp(x, blocks, writes) })
}

// noteLostWrite puts a write in doubt. Without quiet the target has promised that it has ended, so that
// a barrier is only a precaution. It counts against the LUN, even if the target has put another disk there.
func (p *Path) noteLostWrite(blocks span, quiet *channel.Quiet) {
	x := &doubt{span: blocks, quiet: quiet}
	if quiet != nil {
		x.writes = 1
	}
	p.d.fence.add(x)
	for _, rival := range p.rivals() {
		rival.d.fence.add(x.widened())
	}
}

// WriteErr returns an error that wraps [ErrUnfenced] while the disk's writes fail for that reason, and otherwise nil.
func (d *Disk) WriteErr() error {
	if err := d.fence.unfenced.Load(); err != nil {
		return *err
	}
	return nil
}

// awaitFence returns nil once no doubt holds up a command on those blocks. It sends the barrier itself.
func (d *Disk) awaitFence(ctx context.Context, blocks span, writes bool, patience patience) error {
	f := &d.fence
	again := writes && f.postponed.Load() != nil
	for {
		var obstacles []*doubt
		for _, x := range f.list() {
			if f.holdsUp(x, blocks, writes) {
				obstacles = append(obstacles, x)
			}
		}
		if len(obstacles) == 0 {
			return nil
		}
		untried := slices.ContainsFunc(obstacles, func(x *doubt) bool { return !x.tried.Load() })
		if err := f.verdict(); writes && err != nil && !untried && !again {
			return err
		}
		if err := d.awaitQuiet(ctx, obstacles); err != nil {
			return err
		}
		if err := d.runFence(ctx, again, patience); err != nil {
			return err
		}
		again = false
	}
}

func (d *Disk) awaitQuiet(ctx context.Context, doubts []*doubt) error {
	ctx, cancel := within(ctx, d.open)
	defer cancel()
	for _, x := range doubts {
		if err := x.quiet.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// runFence ends the doubts that are quiet, with one barrier. If the target has none, or a reservation refuses it,
// it makes the disk refuse writes instead, and also returns nil. Only with again does it repeat a failure.
func (d *Disk) runFence(ctx context.Context, again bool, patience patience) error {
	f := &d.fence
	if err := f.running.Lock(ctx); err != nil {
		return err
	}
	defer f.running.Unlock()
	again = again || f.verdict() == nil
	covered := slices.DeleteFunc(slices.Clone(f.list()), func(x *doubt) bool { return !x.quiet.Reached() })
	if !slices.ContainsFunc(covered, func(x *doubt) bool { return again || !x.tried.Load() }) {
		return nil
	}
	writes := countWrites(covered)
	err := d.barrierOnEachTarget(ctx, writes, patience)
	lack, lacking := errors.AsType[noBarrierError](err)
	switch {
	case err == nil:
		d.allowWrites(covered)
		return nil
	case lacking && writes == 0:
		d.allowWrites(covered)
		d.warnOnce(lack)
		return nil
	case lacking:
		d.refuseWrites(lack)
	case reserved(err):
		f.postponed.Store(new(fenceError(err)))
	case d.stopped() != nil:
		return d.stopped()
	default:
		return fenceError(err)
	}
	for _, x := range covered {
		x.tried.Store(true)
	}
	return nil
}

func fenceError(err error) error { return fmt.Errorf("fence writes that are in doubt: %w", err) }

// barrierOnEachTarget completes a barrier on any active path, as that covers all ports of a target.
// Another target port ID may be another machine, so each one that can be reached gets a barrier of its own.
func (d *Disk) barrierOnEachTarget(ctx context.Context, writes int, patience patience) error {
	var done []login.PortID
	try := func(rt route) error {
		err := d.barrierOn(ctx, rt, writes)
		if err == nil {
			_, target := rt.link.PortIDs()
			done = append(done, target)
		}
		return err
	}
	s := &search{what: "the barrier", patience: patience, barrier: true}
	if err := d.onPaths(ctx, s, try); err != nil {
		return err
	}
	for _, rt := range d.routes() {
		_, target := rt.link.PortIDs()
		if slices.Contains(done, target) || rt.path.confirm(ctx, rt.link) != nil || !rt.path.ready() {
			continue
		}
		if err := try(rt); err != nil && !unreachable(err) {
			return err
		}
	}
	return context.Cause(ctx)
}

// unreachable reports whether a failure says only that its path does not serve the disk now.
func unreachable(err error) bool {
	return lost(err) || notReady(err) || barredHere(err) || errors.Is(err, errAgain) || errors.Is(err, ErrChanged)
}

// barrierOn counts a barrier only if its path still leads to this disk afterwards.
func (d *Disk) barrierOn(ctx context.Context, rt route, writes int) error {
	err := d.barrier(ctx, rt.disk(), writes)
	_, lacking := errors.AsType[noBarrierError](err)
	if r := rt.path.n.Config().Recovery; lacking && writes > 0 && r != nil && r.LUNReset {
		err = d.reset(ctx, rt)
	}
	if errors.Is(err, ErrChanged) {
		return errAgain
	}
	if err != nil {
		return err
	}
	return rt.path.stillSame(ctx, rt)
}

func (d *Disk) allowWrites(ended []*doubt) {
	f := &d.fence
	if countWrites(ended) > 0 {
		f.ended.Store(int64(d.age()))
	}
	f.remove(ended)
	f.postponed.Store(nil)
	refused := f.unfenced.Swap(nil)
	if refused != nil {
		d.reportFence(nil)
	}
}

// refuseWrites makes the disk's writes fail with [ErrUnfenced].
func (d *Disk) refuseWrites(lack error) {
	err := fmt.Errorf("%w: %w", ErrUnfenced, lack)
	refused := d.fence.unfenced.Swap(&err)
	d.fence.postponed.Store(nil)
	if refused == nil {
		d.reportFence(err)
	}
}

func (d *Disk) warnOnce(lack error) {
	if !d.fence.warned {
		d.fence.warned = true
		d.reportFence(lack)
	}
}

func (d *Disk) reportFence(err error) {
	if notify := d.cfg.NotifyFence; notify != nil {
		notify(FenceEvent{LUN: d.Info().Number, Err: err})
	}
}
