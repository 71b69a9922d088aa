package disk

import (
	"context"
	"sync"

	"github.com/srpinit/srpinit/internal/support/fanout"
)

// parallelPaths is our choice, and more than a disk has.
const parallelPaths = 64

// Confirm makes now the checks that I/O would wait for: of each path that is up, and the fence.
// It succeeds if one path works. It waits while all are down, but not for a unit that nothing will make ready.
func (d *Disk) Confirm(ctx context.Context) error {
	d.checkAll(ctx)
	s := &search{what: "the check of the disk", patience: ifActing}
	err := d.onPaths(ctx, s, func(rt route) error {
		if rt.path.rank.Load() < rankInactive {
			return nil
		}
		err := rt.unit().command(ctx, testUnitReady())
		if err == nil {
			return rt.path.identifyAgain(ctx, rt.link)
		}
		if reserved(err) {
			return nil
		}
		return err
	})
	if err != nil {
		return d.wrap(err)
	}
	return d.wrap(d.awaitFence(ctx, everything, false, ifActing))
}

// checkAll returns when each path that is up and not drained is usable, or has failed a check.
func (d *Disk) checkAll(ctx context.Context) {
	fanout.Map(parallelPaths, d.routes(), func(rt route) error { return rt.path.confirm(ctx, rt.link) })
}

// routes returns the paths that are up and not drained.
func (d *Disk) routes() (routes []route) {
	for _, p := range *d.paths.Load() {
		if link := p.n.Link(); link != nil && !p.drained.Load() {
			routes = append(routes, route{p, link})
		}
	}
	return routes
}

// Refresh reads the disk's description again, so that one that has grown can be used to its new end.
// It waits for the fence of any write in doubt, and tries that again if writes fail with [ErrUnfenced].
// [Disk.WriteErr] then has the result.
func (d *Disk) Refresh(ctx context.Context) error {
	if err := d.redescribe(ctx); err != nil {
		return d.wrap(err)
	}
	if !d.fence.awaitsBarrier() && d.WriteErr() == nil { // in this order, since a barrier may just be ending
		return nil
	}
	d.fence.allowRetry()
	return d.wrap(d.awaitFence(ctx, everything, false, patient))
}

// redescribe asks all paths that work. One answer is enough.
func (d *Disk) redescribe(ctx context.Context) error {
	var mu sync.Mutex
	fresh := make(map[*Path]*description)
	ask := func(rt route) error {
		if err := rt.path.confirm(ctx, rt.link); err != nil {
			return err
		}
		seen, err := rt.path.describe(ctx, rt.unit())
		if err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		fresh[rt.path] = seen
		return nil
	}
	if d.multipath() {
		fanout.Map(parallelPaths, d.routes(), ask)
	}
	if len(fresh) == 0 {
		if err := d.onPaths(ctx, &search{what: "the check of the disk"}, ask); err != nil {
			return err
		}
	}
	d.adopt(fresh, true)
	return nil
}

// described returns the disk's whole description, which takes the check of a path.
func (d *Disk) described() (*description, error) {
	if known := d.known.Load(); !known.partial {
		return known, d.Err()
	}
	err := d.onPaths(context.Background(), &search{what: "the check of the disk"}, func(route) error { return nil })
	return d.known.Load(), err
}
