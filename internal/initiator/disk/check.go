package disk

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// recheckPause is our choice: how often I/O makes a path be checked again that is not among the best.
// Nothing announces that it has become better.
const recheckPause = 5 * time.Second

// PrepareFunc makes a path fit for I/O. It runs for each login, when the path has shown this disk, and also before
// that if a reservation refuses the path. Its context ends with that login. It may use [Path.Do].
// After an error the path carries nothing, and it runs again later.
type PrepareFunc func(context.Context, *Path) error

// SetPrepare sets the function for all logins that have not been prepared yet.
func (d *Disk) SetPrepare(prepare PrepareFunc) { d.prepare.Store(&prepare) }

// PrepareAgain keeps new I/O off the path until the disk's [PrepareFunc] has passed once more.
func (p *Path) PrepareAgain() {
	p.d.mu.Lock()
	defer p.d.mu.Unlock()
	p.unprepared++
	p.prepared.Store(nil)
	p.attentions.Add(1)
}

// check is one run of [Path.verify].
type check struct {
	link *nexus.Link
	done chan struct{}
	err  error // readable after done
}

func (c *check) finished() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// wantsCheck reports whether a request should start one. now is the disk's age.
func (p *Path) wantsCheck(now time.Duration) bool {
	return (p.looked.Load() != p.attentions.Load() || int64(now) >= p.due.Load()) && p.check.Load() == nil
}

// startCheck returns the check that is running, or starts one. No request waits for it unless it has no other path.
func (p *Path) startCheck(link *nexus.Link) *check {
	d := p.d
	d.mu.Lock()
	defer d.mu.Unlock()
	if running := p.check.Load(); running != nil {
		return running
	}
	c := &check{link: link, done: make(chan struct{}), err: context.Cause(d.open)}
	if c.err != nil {
		close(c.done)
		return c
	}
	p.check.Store(c)
	d.work.Go(func() {
		c.err = p.verify(link)
		p.finishCheck(c)
	})
	return c
}

// finishCheck publishes a result, and plans the next check.
func (p *Path) finishCheck(c *check) {
	d := p.d
	if !lost(c.err) && d.open.Err() == nil {
		p.setProblem(c.err)
	}
	looked, due := p.identified.Load(), d.age()+recheckPause
	switch {
	case lost(c.err):
		due = 0
	case c.err != nil:
		looked = p.attentions.Load() // the check may itself have raised some
	case p.rank.Load() == rankOptimized || !d.multipath() && p.rank.Load() < rankInactive:
		due = math.MaxInt64
	}
	p.looked.Store(looked)
	p.due.Store(int64(due))
	d.mu.Lock()
	defer d.mu.Unlock()
	p.check.Store(nil)
	close(c.done)
	d.signalLocked()
}

// setProblem records why the path cannot be used, or nil.
func (p *Path) setProblem(err error) {
	d := p.d
	if notReady(err) { // the access state says that
		err = nil
	}
	d.mu.Lock()
	news := fmt.Sprint(err) != fmt.Sprint(p.problem)
	p.problem = err
	p.clashes = errors.Is(err, ErrChanged)
	p.troubled.Store(err != nil)
	paths := *d.paths.Load()
	if p.clashes && news && p.described != nil { // a target need not tell the other paths of a swap
		for _, other := range paths {
			other.attentions.Add(1)
		}
	}
	if p.clashes && d.goneLocked() {
		d.changed.CompareAndSwap(nil, &err)
		d.signalLocked()
	}
	d.mu.Unlock()
	if news {
		p.notify()
	}
}

// goneLocked reports whether all paths lead to other disks. That proves nothing
// if the only paths that have ever shown the disk have been removed.
func (d *Disk) goneLocked() bool {
	proof := d.known.Load().partial
	for _, p := range *d.paths.Load() {
		if !p.clashes {
			return false
		}
		proof = proof || p.described != nil
	}
	return proof
}

// confirm returns once the path is usable on link, or a check has failed.
func (p *Path) confirm(ctx context.Context, link *nexus.Link) error {
	for !p.confirmed() || p.prepared.Load() != link || p.troubled.Load() {
		if link.Context().Err() != nil {
			return channel.ErrEnded
		}
		c := p.startCheck(link)
		select {
		case <-c.done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if c.err != nil && c.link == link {
			return c.err
		}
	}
	return nil
}

// verify identifies the unit, reads its state, and prepares a new login.
func (p *Path) verify(link *nexus.Link) error {
	ctx, cancel := within(p.d.open, link.Context())
	defer cancel()
	err := p.identifyOrRegister(ctx, link)
	for err == nil && p.prepared.Load() != link {
		if err := p.prepareOnce(ctx, link); err != nil {
			return err
		}
		p.d.fence.allowRetry()
		err = p.identify(ctx, link)
	}
	return err
}

// prepareOnce marks the link as prepared if the [PrepareFunc] passes, unless [Path.PrepareAgain] is called meanwhile.
func (p *Path) prepareOnce(ctx context.Context, link *nexus.Link) error {
	p.d.mu.Lock()
	before := p.unprepared
	p.d.mu.Unlock()
	if err := p.runPrepare(ctx, link); err != nil {
		return err
	}
	p.d.mu.Lock()
	defer p.d.mu.Unlock()
	if p.unprepared == before {
		p.prepared.Store(link)
	}
	return nil
}

func (p *Path) runPrepare(ctx context.Context, link *nexus.Link) error {
	prepare := p.d.prepare.Load()
	if prepare == nil || *prepare == nil {
		return nil
	}
	err := (*prepare)(ctx, p)
	if link.Context().Err() != nil {
		return channel.ErrEnded
	}
	return err
}

// identify makes sure that the path is confirmed.
func (p *Path) identify(ctx context.Context, link *nexus.Link) error {
	if p.confirmed() {
		return nil
	}
	return p.identifyUnless(ctx, link, p.confirmed)
}

// identifyAgain is like identify, but asks the target even if nothing has announced a change.
func (p *Path) identifyAgain(ctx context.Context, link *nexus.Link) error {
	return p.identifyUnless(ctx, link, func() bool { return false })
}

// identifyUnless compares the unit with the disk, until no attention is newer than the comparison.
func (p *Path) identifyUnless(ctx context.Context, link *nexus.Link, needless func() bool) error {
	if err := p.identifying.Lock(ctx); err != nil {
		return err
	}
	defer p.identifying.Unlock()
	if needless() {
		return nil
	}
	// Each of many LUNs may have an attention to report, so there may be many rounds.
	start := time.Now()
	for round := 0; round < maxReissues || time.Since(start) < p.n.Config().CommandTimeout; round++ {
		attentions := p.attentions.Load()
		err := p.compare(ctx, p.unit(link))
		if notReady(err) {
			p.noteNotReady(err)
		}
		if err != nil {
			return err
		}
		p.identified.Store(attentions)
		if p.confirmed() {
			p.d.signal()
			return nil
		}
	}
	return errUnconfirmed
}

// compare runs one round of identifyUnless.
func (p *Path) compare(ctx context.Context, u unit) error {
	if err := p.d.Err(); err != nil {
		return err
	}
	p.d.mu.Lock()
	seen := p.described
	p.d.mu.Unlock()
	if seen == nil {
		return p.admit(ctx, u)
	}
	names, _, err := p.recognise(ctx, u)
	if err != nil {
		return err
	}
	return p.settle(ctx, u, seen.tpgs, names)
}

// recognise reads the unit's name and size, and fails unless they are the disk's.
func (p *Path) recognise(ctx context.Context, u unit) (names, scsi.Capacity, error) {
	was := p.d.known.Load() // before the answers, as a Refresh may meanwhile find a larger size than theirs
	names, err := u.names(ctx)
	if err != nil {
		return nil, scsi.Capacity{}, err
	}
	capacity, err := u.capacity(ctx)
	if err != nil {
		return nil, scsi.Capacity{}, err
	}
	return names, capacity, p.noteClash(was.clash(names, capacity))
}

// noteClash stops the path's I/O at once if err is set. It returns err.
func (p *Path) noteClash(err error) error {
	if err != nil {
		p.attentions.Add(1)
		p.setProblem(err)
	}
	return err
}

// settle reads the access state of a unit that is this disk, and collects the unit attentions of the further channels.
// Each has its own on SCST, and a power-on that is reported late would seem to concern newer writes.
func (p *Path) settle(ctx context.Context, u unit, tpgs scsi.TPGS, names names) error {
	p.missing.Store(false)
	for further := u; further.channel+1 < u.link.Channels(); {
		further.channel++
		if err := further.command(ctx, testUnitReady()); err != nil && !refused(err) {
			return err
		}
	}
	access, err := u.access(ctx, tpgs, names)
	if err != nil {
		return err
	}
	p.setAccess(access)
	return nil
}

// describe reads the description of a unit, and fails unless that is the disk.
func (p *Path) describe(ctx context.Context, u unit) (*description, error) {
	was := p.d.known.Load()
	now, err := u.describe(ctx, p.d.cfg, true)
	if err != nil {
		return nil, err
	}
	return now, p.noteClash(was.clash(now.names, now.capacity))
}

// admit is compare for a path that has never shown this disk.
func (p *Path) admit(ctx context.Context, u unit) error {
	now, err := p.describe(ctx, u)
	if err != nil {
		return err
	}
	if err := p.d.admitting.Lock(ctx); err != nil {
		return err
	}
	err = p.compareSizes(ctx, u, now)
	if err == nil {
		p.d.adopt(map[*Path]*description{p: now}, false)
	}
	p.d.admitting.Unlock()
	if err != nil {
		return err
	}
	return p.settle(ctx, u, now.tpgs, now.names)
}

// compareSizes tells growth from a clone, which can have the WWID. It fails if a new path shows another size than an
// admitted one does now. If it shows more than the disk is known to have, no other path may show less.
func (p *Path) compareSizes(ctx context.Context, u unit, now *description) error {
	known, size := p.d.known.Load(), now.capacity.LastLBA
	grown := size > known.capacity.LastLBA
	for _, other := range *p.d.paths.Load() {
		p.d.mu.Lock()
		seen, clashes := other.described, other.clashes
		p.d.mu.Unlock()
		admitted := seen != nil
		if other == p || clashes || admitted && seen.capacity.LastLBA == size || !admitted && !grown {
			continue
		}
		theirs, answered := other.size(ctx)
		if !answered && admitted && grown {
			return fmt.Errorf("it has %d blocks here, and the path that had %d does not confirm that it has grown",
				size+1, seen.capacity.LastLBA+1)
		}
		if !answered || theirs == size || !admitted && theirs > size {
			continue
		}
		ours, err := u.capacity(ctx) // the disk may have grown in between
		if err != nil {
			return err
		}
		if theirs != ours.LastLBA {
			return p.noteClash(fmt.Errorf("%w: it has %d blocks here, and %d on another path",
				ErrChanged, ours.LastLBA+1, theirs+1))
		}
	}
	return context.Cause(ctx)
}

// size returns the last block that the path shows now, if it answers and seems to lead to this disk.
func (p *Path) size(ctx context.Context) (last scsi.LBA, answered bool) {
	link := p.n.Link()
	if link == nil {
		return 0, false
	}
	_, capacity, err := p.recognise(ctx, p.unit(link))
	return capacity.LastLBA, err == nil
}

// adopt stores what some paths have just shown, and narrows the disk's description to what holds on all paths.
// The size stays, unless refresh is set. It then is the least of theirs, and they also decide the write protection.
func (d *Disk) adopt(fresh map[*Path]*description, refresh bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	was := d.known.Load()
	lastLBA, readOnly := scsi.LBA(math.MaxUint64), true
	for p, seen := range fresh {
		if seen.modeReserved {
			seen.info.ReadOnly = was.info.ReadOnly
		}
		p.described = seen
		lastLBA, readOnly = min(lastLBA, seen.capacity.LastLBA), readOnly && seen.info.ReadOnly
	}
	var all *description
	for _, p := range *d.paths.Load() {
		switch {
		case p.described == nil:
		case all == nil:
			all = new(*p.described)
		default:
			all = all.narrow(p.described)
		}
	}
	if all == nil { // the path has been removed
		return
	}
	all.info.Number, all.info.WWID = was.info.Number, was.info.WWID
	all.capacity.LastLBA = was.capacity.LastLBA
	if refresh {
		all.capacity.LastLBA, all.info.ReadOnly = max(lastLBA, was.capacity.LastLBA), readOnly
	}
	all.info.Size = int64(all.capacity.LastLBA+1) * int64(all.info.BlockSize)
	d.known.Store(all)
}
