package disk

import (
	"cmp"
	"context"
	"errors"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// usualPaths is our choice: for how many a flush has room on its stack.
const usualPaths = 4

// Sync makes every write that has already returned durable. Once the target has reported the loss
// of such a write, or a power-on while it held some, Sync fails for as long as the disk is open.
func (d *Disk) Sync() error {
	err := d.flush()
	if lost := d.cache.err(); lost != nil {
		return d.result(lost)
	}
	if unsupported(err) && d.known.Load().mode.WriteThrough {
		return nil
	}
	return d.result(err)
}

// flush sends SYNCHRONIZE CACHE on each path that has carried writes, since two controllers may have two caches.
// If one of those cannot take it, it goes on all that can. The standard gives a unit only one cache.
func (d *Disk) flush() error {
	var marks [usualPaths + 1]mark
	var routes [usualPaths]route
	w := d.unflushed(marks[:0], routes[:0])
	if len(w.routes) > 0 && !w.stray {
		missed, err := d.flushEach(w.routes)
		if err != nil {
			return err
		}
		if !missed {
			d.cache.flushed(w.marks...)
			return nil
		}
		w = d.unflushed(marks[:0], routes[:0])
	}

	var s search
	_, err := d.run(context.Background(), &s, &request{Task: channel.Task{CDB: scsi.SyncCache()}}, nil)
	if err != nil {
		return blame(s.last, err)
	}
	if len(w.marks) == 0 {
		return nil
	}
	var others []route
	for _, p := range *d.paths.Load() {
		_, dirty := d.cache.mark(&p.dirt)
		link := p.n.Link()
		switch {
		case p == s.last:
		case link == nil:
			d.cache.orphan(&p.dirt, true)
		case dirty || !p.drained.Load() && !p.troubled.Load() && p.rank.Load() < rankInactive:
			others = append(others, route{p, link})
		}
	}
	if _, err := d.flushEach(others); err != nil {
		return err
	}
	d.cache.flushed(w.marks...)
	return nil
}

// unflushed is the writes that a flush must cover.
type unflushed struct {
	marks []mark
	// routes has carried some. stray says that there are others, whose links have ended.
	routes []route
	stray  bool
}

// unflushed looks at the stray writes last, because those of a path can become stray at any time.
// It appends to marks and routes.
func (d *Disk) unflushed(marks []mark, routes []route) unflushed {
	w := unflushed{marks: marks, routes: routes}
	for _, p := range *d.paths.Load() {
		link := p.n.Link()
		if link == nil { // its nexus may not have said so yet
			d.cache.orphan(&p.dirt, true)
		} else if m, dirty := d.cache.mark(&p.dirt); dirty {
			w.marks, w.routes = append(w.marks, m), append(w.routes, route{p, link})
		}
	}
	if m, dirty := d.cache.mark(&d.cache.stray); dirty {
		w.marks, w.stray = append(w.marks, m), true
	}
	return w
}

// flushEach flushes through all routes at once. It reports whether one could not be used.
func (d *Disk) flushEach(routes []route) (missed bool, err error) {
	var results []error
	if len(routes) == 1 { // which allocates nothing
		results = []error{routes[0].flush()}
	} else {
		// The copy lets the caller's routes stay on its stack.
		results = fanout.Map(parallelPaths, append([]route(nil), routes...), route.flush)
	}
	for _, result := range results {
		if unreachable(result) {
			missed = true
		} else {
			err = cmp.Or(err, result)
		}
	}
	return missed, err
}

func (rt route) flush() error {
	d := rt.path.d
	if err := rt.path.confirm(d.open, rt.link); err != nil {
		return errAgain
	}
	_, err := d.runPinned(context.Background(), rt, &request{Task: channel.Task{CDB: scsi.SyncCache()}})
	return blame(rt.path, err)
}

// flushBeforeLeaving flushes through a path, since the next may have another cache. It skips what the port refuses
// to flush, or has not flushed when ctx ends. It fails if writes are lost, which a target may report only once.
// It also skips a path that does not show the disk. The writes still count as unflushed, so the next Sync covers them.
// If the disk has no other path for that, a check that fails at the medium counts as a flush that has.
func (p *Path) flushBeforeLeaving(ctx context.Context) error {
	link := p.n.Link()
	if link == nil || p.missing.Load() || p.troubled.Load() {
		return nil
	}
	err := p.identify(ctx, link)
	if err == nil {
		err = route{p, link}.disk().command(ctx, scsi.SyncCache())
	} else if p.d.multipath() {
		return nil
	}
	refusal, _ := errors.AsType[*CommandError](err)
	if !failedAtMedium(err) || !p.d.dirty() {
		return nil
	}
	p.d.cache.lost.Store(&scsi.Sense{Key: refusal.key(), Code: refusal.code()})
	return err
}
