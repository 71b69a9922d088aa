package disk

import (
	"context"
	"errors"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// request is a command for the disk, on whichever path.
type request struct {
	channel.Task
	// span is the blocks that it reads, or changes if writes is set. It waits for the doubts there.
	span   span
	writes bool
	// cached says that success leaves data in a cache that the target can lose.
	cached bool
	// transfer says that it is a READ or WRITE, which was asked for when the disk's age was began.
	transfer bool
	began    time.Duration
	// pinned says that it is for one path, which need only be confirmed. It uses that path's first channel.
	pinned bool
	// raw says that any status is its result. With once, it is not repeated after a loss.
	raw, once bool
	// abandonable says that it changes nothing and owns its buffer, so that a context may end the wait for it.
	abandonable bool
	queue       queue
}

// queue is the frontend's queue that a request has come from. The zero value stands for none.
type queue struct {
	number int
	known  bool
}

// These keep a command back.
var (
	errInDoubt = errors.New("a write to the same blocks is in doubt")
	errHeld    = errors.New("the disk's I/O is held back")
)

// attempt is one issue of a request. It implements [channel.Owner].
type attempt struct {
	command channel.Command
	request request
	route   route
	// stale says that the path needed a check when the response came.
	stale bool
	// caller is set by [Disk.Start].
	caller *aio.Request
}

func newAttempt(r *request, rt route) *attempt {
	a, ok := rt.path.d.spare.Get().(*attempt)
	if !ok {
		a = new(attempt)
	}
	a.request, a.route = *r, rt
	a.command.Task, a.command.LUN, a.command.Owner = r.Task, rt.path.addr, a
	return a
}

func (a *attempt) recycle() {
	d := a.route.path.d
	a.request, a.route, a.caller = request{}, route{}, nil
	a.command.Task, a.command.Outcome = channel.Task{}, channel.Outcome{}
	d.spare.Put(a)
}

// Admit counts the command before it looks for a reason to refuse it.
// Whoever raises such a reason and then finds no command in flight knows that there will be none.
func (a *attempt) Admit() error {
	a.count(1)
	err := a.refusal()
	if err != nil {
		a.count(-1)
	}
	return err
}

func (a *attempt) count(n int64) {
	a.route.path.commands.Add(n)
	if a.request.writes {
		a.route.path.writes.Add(n)
	}
}

func (a *attempt) refusal() error {
	p, r := a.route.path, &a.request
	switch {
	case p.d.holds.Load() > 0:
		return errHeld
	case !p.confirmed() || !r.pinned && !p.usable(a.route.link):
		return errUnconfirmed
	case p.d.fence.blocks(r.span, r.writes):
		return errInDoubt
	}
	return nil
}

// Record notes what the outcome means for later commands, before any of them is admitted.
func (a *attempt) Record() {
	p, r, o := a.route.path, &a.request, &a.command.Outcome
	a.stale = !p.confirmed()
	switch {
	case r.writes && errors.Is(o.Err, channel.ErrLost):
		p.noteLostWrite(r.span, o.Quiet)
	case r.cached && o.Ran():
		p.dirt.written.Add(1)
	}
	if r.transfer && a.complete() {
		p.counting.Lock()
		p.io.Note(r.Out, len(r.Data), p.d.age()-r.began)
		if r.Out {
			p.lastWrite = max(p.lastWrite, r.began)
		}
		p.counting.Unlock()
	}
	a.count(-1)
}

// complete reports whether the command has succeeded, and moved every byte.
func (a *attempt) complete() bool {
	o := &a.command.Outcome
	return o.Ran() && o.Overrun == 0 && o.Moved == len(a.request.Data)
}

// reply is how an attempt has ended.
type reply struct {
	channel.Outcome
	stale, abandoned bool
}

// channelFor returns the index of the route's channel that r takes.
func (d *Disk) channelFor(rt route, r *request) int {
	switch {
	case r.pinned || d.oneChannel():
		return 0
	case r.queue.known:
		return rt.link.ChannelOf(r.queue.number)
	}
	return rt.link.Idlest()
}

// issue sends r once, and waits for its outcome.
func (d *Disk) issue(ctx context.Context, rt route, r *request) reply {
	var abandon <-chan struct{}
	if r.abandonable {
		abandon = ctx.Done()
	}
	a := newAttempt(r, rt)
	o, abandoned := rt.link.Do(ctx, d.channelFor(rt, r), &a.command, abandon)
	if abandoned {
		return reply{Outcome: o, abandoned: true}
	}
	stale := a.stale
	a.recycle()
	return reply{Outcome: o, stale: stale}
}

// run issues r until it has run or cannot. first, if set, is how an issue on s.first has ended.
func (d *Disk) run(ctx context.Context, s *search, r *request, first *reply) (last reply, err error) {
	s.what, s.transfer = r.CDB.Opcode().String(), r.transfer
	err = d.onPaths(ctx, s, func(rt route) error {
		if first != nil {
			last, first = *first, nil
		} else {
			last = d.issue(ctx, rt, r)
		}
		return d.judge(ctx, &s.retries, rt, r, &last)
	})
	return last, err
}

// runPinned is like run, on one route.
func (d *Disk) runPinned(ctx context.Context, rt route, r *request) (reply, error) {
	r.pinned = true
	var tries retries
	for {
		if err := rt.path.identify(ctx, rt.link); err != nil {
			return reply{}, err
		}
		last := d.issue(ctx, rt, r)
		if err := d.judge(ctx, &tries, rt, r, &last); !errors.Is(err, errAgain) {
			return last, err
		}
	}
}

// judge returns nil if o is the request's result. Otherwise it does
// what must precede another issue and returns errAgain, or returns the failure.
func (d *Disk) judge(ctx context.Context, tries *retries, rt route, r *request, o *reply) error {
	switch {
	case o.Err != nil:
		return d.judgeSilence(ctx, rt, r, o)
	case r.raw:
		return d.judgeRaw(ctx, rt, r, o)
	case o.Ran() && o.stale: // success counts only once the disk proves to be the same
		return rt.path.stillSame(ctx, rt)
	case o.Ran():
		return nil
	}
	if err := tries.afterStatus(ctx, rt.path.n, r.CDB.Opcode(), &o.Outcome); err != nil {
		return err
	}
	rt.path.n.CountRetry()
	return errAgain
}

// judgeSilence is judge for a command that was held back, or has no status.
func (d *Disk) judgeSilence(ctx context.Context, rt route, r *request, o *reply) error {
	var err error
	switch {
	case errors.Is(o.Err, errUnconfirmed):
	case errors.Is(o.Err, errHeld):
		err = d.awaitRelease(ctx)
	case errors.Is(o.Err, errInDoubt):
		err = d.awaitFence(ctx, r.span, r.writes, patient)
	case o.abandoned:
		return unknownOutcome(r, o.Err)
	case errors.Is(o.Err, channel.ErrLost):
		return d.judgeLoss(rt, r, o)
	default:
		return o.Err
	}
	if err != nil {
		return finalError{err}
	}
	return errAgain
}

func (d *Disk) judgeLoss(rt route, r *request, o *reply) error {
	if rt.path.n.Err() == nil { // otherwise the request fails, which counts it
		rt.path.countError()
	}
	if r.raw && !r.writes && !r.abandonable { // no doubt stands for it, so it must not outlive its call
		_ = o.Quiet.Wait(d.open) // a disk that is closed sends nothing more
	}
	if r.once {
		_, why := rt.path.n.State()
		return unknownOutcome(r, why)
	}
	return o.Err
}

// stillSame returns nil if the path is confirmed, and otherwise asks for a retry. That finds the reason again.
func (p *Path) stillSame(ctx context.Context, rt route) error {
	err := p.identify(ctx, rt.link)
	if err == nil || lost(err) {
		return err
	}
	return errAgain
}

func (d *Disk) awaitRelease(ctx context.Context) error {
	for {
		progress := d.nextProgress()
		if err := d.stopped(); err != nil || d.holds.Load() == 0 {
			return err
		}
		select {
		case <-progress:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// finalError is a failure that says nothing about the path of the try that has met it.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// pathError names the path whose counters get a failure.
type pathError struct {
	error
	path *Path
}

func (e pathError) Unwrap() error { return e.error }

func blame(p *Path, err error) error {
	if err == nil || p == nil {
		return err
	}
	return pathError{err, p}
}

// result is wrap for the end of a call. It counts a failure for the path that had it, or else for the first.
func (d *Disk) result(err error) error {
	if err == nil {
		return nil
	}
	if blamed, ok := errors.AsType[pathError](err); ok {
		blamed.path.countError()
	} else if paths := *d.paths.Load(); len(paths) > 0 {
		paths[0].countError()
	}
	return d.wrap(err)
}

// span is the blocks from first up to end. Its zero value is none.
type span struct{ first, end scsi.LBA }

var everything = span{0, ^scsi.LBA(0)}

func spanOf(e scsi.Extent) span { return span{e.LBA, e.LBA + scsi.LBA(e.Blocks)} }

func (s span) overlaps(other span) bool { return s.first < other.end && other.first < s.end }
