package disk

import (
	"context"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Start starts one read or write if that needs no wait, and reports whether it did. Any outcome but plain success
// continues in the code of the blocking calls. So does a request that a congestion window splits, whose parts keep
// to the channel of its queue. A write shares the lock on its blocks until it has ended.
func (d *Disk) Start(caller *aio.Request) bool {
	dir, ok := d.oneCommand(caller)
	if !ok || d.Err() != nil {
		return false
	}
	q := queue{number: caller.Queue, known: true}
	r := d.request(dir, q, caller.Data, caller.Offset)
	rt := d.choose(r.began, nil)
	if rt.path == nil {
		return false
	}
	index := d.channelFor(rt, &r)
	if len(r.Data) > rt.link.LargestTransferOn(index, r.Out) {
		caller.Done(func() error { return d.result(d.transfer(dir, q, caller.Data, caller.Offset)) })
		return true
	}
	if caller.Write {
		locked := d.blocks.tryShare(r.span)
		if !locked {
			return false
		}
	}
	a := newAttempt(&r, rt)
	a.caller = caller
	sent := rt.link.Start(index, &a.command, caller.Driver)
	if !sent {
		a.recycle()
		d.unlockStarted(r.Out, r.span)
	}
	return sent
}

// oneCommand reports whether a single command does what ReadAt or WriteAt would.
func (d *Disk) oneCommand(r *aio.Request) (direction, bool) {
	known, n := d.known.Load(), int64(len(r.Data))
	info := &known.info
	within := r.Offset >= 0 && n <= info.Size-r.Offset
	aligned := (r.Offset|n)&int64(info.BlockSize-1) == 0 // a usable disk's block size is a power of two
	fits := n > 0 && n <= int64(info.MaxTransfer) && within && aligned
	switch {
	case !r.Write:
		return read, fits
	case d.cfg.WriteThrough:
		return writeFUA, fits && !info.ReadOnly && known.mode.FUA
	}
	return write, fits && !info.ReadOnly
}

func (d *Disk) unlockStarted(write bool, blocks span) {
	if write {
		d.blocks.unshare(blocks)
	}
}

// Finish tells the caller of [Disk.Start] that its request has succeeded, or hands it the rest of the work.
func (a *attempt) Finish() {
	d, caller := a.route.path.d, a.caller
	if a.command.Outcome.Status != scsi.Good || !a.complete() || a.stale {
		caller.Done(a.rest)
		return
	}
	d.unlockStarted(a.request.Out, a.request.span)
	a.recycle()
	caller.Done(nil)
}

// rest finishes a started request as a blocking call would.
func (a *attempt) rest() error {
	d, r, s := a.route.path.d, a.request, search{first: a.route}
	first := reply{Outcome: a.command.Outcome, stale: a.stale}
	a.recycle()
	defer d.unlockStarted(r.Out, r.span)
	o, err := d.run(context.Background(), &s, &r, &first)
	if err == nil {
		err = r.shortfall(&o)
	}
	return d.result(blame(s.last, err))
}
