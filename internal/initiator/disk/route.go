package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/nexus"
)

// retryPause is our choice: how often a request that waits for a path checks those again that are up but fail.
const retryPause = time.Second

// route is a path and one of its links. Its zero value is none.
type route struct {
	path *Path
	link *nexus.Link
}

// unit returns whatever is behind the LUN. It is only for the commands that identify and describe that.
func (rt route) unit() unit { return rt.path.unit(rt.link) }

// disk returns a unit for all other commands. It identifies the disk before each issue that needs it, as after a login
// or a unit attention. If that fails, the error is a loss or errAgain, so it cannot pass for the command's answer.
func (rt route) disk() unit {
	u := rt.unit()
	u.gate = &gate{rt.path}
	return u
}

// choose returns the route for the next command, if any path is usable. It starts the checks that are due.
// now is the disk's age.
func (d *Disk) choose(now time.Duration, skip []*Path) route {
	paths := *d.paths.Load()
	balance := len(paths) > 1 && d.cfg.Policy == LeastOutstanding
	first := 0
	if balance {
		first = int(d.turn.Add(1) % uint32(len(paths)))
	}
	var best route
	var bestRank uint32
	var bestLoad int64
	for i := range paths {
		p := paths[(first+i)%len(paths)]
		link := p.n.Link()
		if link == nil || p.drained.Load() {
			continue
		}
		if p.wantsCheck(now) {
			p.startCheck(link)
		}
		if !p.usable(link) || slices.Contains(skip, p) {
			continue
		}
		rank, load := p.rank.Load(), int64(0)
		if balance {
			load = link.Load()
		}
		if best.path == nil || rank < bestRank || rank == bestRank && load < bestLoad {
			best, bestRank, bestLoad = route{p, link}, rank, load
		}
	}
	if balance || len(paths) == 1 || best.path == nil {
		return best
	}
	return d.stick(best, skip)
}

// stick returns the current path's route instead of best, unless best is better. It returns none while
// the current path is only being checked.
func (d *Disk) stick(best route, skip []*Path) route {
	current := d.current.Load()
	if current == nil || !current.ready() || best.path.rank.Load() < current.rank.Load() {
		d.current.Store(best.path)
		return best
	}
	if slices.Contains(skip, current) {
		return best
	}
	if link := current.n.Link(); link != nil && current.usable(link) {
		return route{current, link}
	}
	return route{}
}

// inUse reports whether new I/O may go to a path that is ready.
func (d *Disk) inUse(p *Path) bool {
	best := p
	for _, other := range slices.Backward(*d.paths.Load()) {
		if other.ready() && other.rank.Load() <= best.rank.Load() {
			best = other
		}
	}
	if d.cfg.Policy == LeastOutstanding {
		return p.rank.Load() == best.rank.Load()
	}
	if current := d.current.Load(); current != nil && current.ready() && current.rank.Load() == best.rank.Load() {
		best = current
	}
	return p == best
}

// acquire waits for a route. It fails when no path is left that may come to work by itself.
// The route then names the path that the error is from, if any.
func (d *Disk) acquire(ctx context.Context, s *search) (route, error) {
	if d.holds.Load() == 0 && d.Err() == nil {
		if rt := d.choose(d.age(), s.skip); rt.path != nil {
			return rt, nil
		}
	}
	checks := make(map[*Path]*check)
	for {
		progress := d.nextProgress()
		if err := cmp.Or(d.stopped(), context.Cause(ctx)); err != nil {
			return route{}, err
		}
		var retry <-chan time.Time
		if d.holds.Load() == 0 {
			if rt := d.choose(d.age(), s.skip); rt.path != nil {
				return rt, nil
			}
			o := d.prospects(s, checks)
			if d.giveWay(&o) {
				clear(checks)
				continue
			}
			if o.final(s) && s.answered() && !lost(o.failure) {
				if s.evictOldSessions(s.refusal) { // the path that it has waited for is lost
					s.forgetRefusals()
					continue
				}
				return route{}, s.refusal
			}
			if o.final(s) {
				return o.failed, cmp.Or(d.Err(), o.reason(), s.refusal, o.down, errNoPath)
			}
			if o.failure != nil || s.refusal != nil {
				retry = time.After(retryPause)
			}
		}
		select {
		case <-progress:
		case <-ctx.Done():
		case <-retry:
			clear(checks)
			s.forgetRefusals()
		}
	}
}

// prospects is what a request that has no route can expect of the paths.
type prospects struct {
	// checking says that a path is about to be usable, and returning that one may log in again.
	checking, returning bool
	// failure is that of a check, on the route failed. down is why a path has been given up.
	failure, down error
	failed        route
}

// final reports whether the request should stop waiting.
// The caller limits the retries after a loss, and the wait for a unit that is not ready.
func (o *prospects) final(s *search) bool {
	switch {
	case lost(o.failure):
		return true
	case o.checking:
		return false
	}
	return notReady(o.failure) || s.answered() || !o.returning && !s.premature
}

// reason returns the failure of a check, if any. Where only that path is at fault, and the others have been given up,
// the error wraps their reason instead. [ErrChanged], above all, would say that the disk has failed for good.
func (o *prospects) reason() error {
	if o.failure == nil || o.down == nil || lost(o.failure) || refused(o.failure) {
		return o.failure
	}
	return fmt.Errorf("%w; on a path that is up: %s", o.down, o.failure.Error())
}

// giveWay ends the link of a path that fails its check, if that link keeps the disk's other paths from logging in.
// It reports whether it has.
func (d *Disk) giveWay(o *prospects) bool {
	useless := o.failure != nil && !o.checking && !lost(o.failure) && !notReady(o.failure)
	return useless && d.multipath() && o.failed.link.Roam(o.failure)
}

// prospects starts a check of each path that is up and has not failed one of this request's.
func (d *Disk) prospects(s *search, checks map[*Path]*check) (o prospects) {
	for _, p := range *d.paths.Load() {
		state, why := p.n.State()
		link := p.n.Link()
		switch {
		case state >= nexus.Failing:
			o.down = cmp.Or(o.down, why)
			continue
		case link == nil || p.drained.Load():
			o.returning = true
			continue
		case slices.Contains(s.skip, p):
			continue
		case p.usable(link): // since the choice, or while Failover waits for another
			o.checking = true
			continue
		}
		c := checks[p]
		if c == nil || c.finished() && (c.err == nil || c.link != link && !lost(c.err)) {
			c = p.startCheck(link)
			checks[p] = c
		}
		switch {
		case !c.finished() || c.err == nil:
			o.checking = true
		case o.failure == nil || lost(c.err) || notReady(c.err) && !lost(o.failure):
			o.failure, o.failed = c.err, route{p, c.link}
		}
	}
	return o
}

// patience says what a request does about a disk that is ready on no path.
type patience uint8

const (
	// patient waits, and acts: it activates a port, or makes its nexus roam.
	patient patience = iota
	// ifActing fails at once, unless it can act.
	ifActing
	impatient
)

// search is the state of one request's way over the paths.
type search struct {
	retries
	// what names the request in an error.
	what     string
	patience patience
	// transfer says that it is a READ or WRITE, whose failure hides nothing if another path can do it.
	transfer bool
	// barrier says that it is the fence's own.
	barrier bool
	// first, if set, is the route of the first try.
	first route
	// last is the path of the latest try.
	last *Path
	// skip has refused the request, most recently with refusal.
	skip    []*Path
	refusal error
	// conflicts is the routes that a registration with an older channel may have barred.
	conflicts []route
	// premature says that one of those refusals may end by itself.
	premature bool
	// bounces counts the refusals by ports that were not active, the first of which was at firstBounce.
	// No port has been seen to be active since inactiveSince.
	bounces                    int
	firstBounce, inactiveSince time.Time
}

// answered reports whether the disk itself has refused the request, so that a wait for other paths would hide that.
func (s *search) answered() bool { return s.refusal != nil && !noSuchLUN(s.refusal) && !s.premature }

func (s *search) forgetRefusals() { s.skip, s.conflicts, s.refusal, s.premature = nil, nil, nil, false }

// errAgain asks for another try, which the one before has accounted for.
var errAgain = errors.New("try again")

// onPaths calls try with one route after another, until it succeeds or no path can help.
func (d *Disk) onPaths(ctx context.Context, s *search, try func(route) error) error {
	for {
		rt, err := s.first, error(nil)
		s.first = route{}
		if rt.path == nil {
			rt, err = d.acquire(ctx, s)
		}
		tried := err == nil
		if tried {
			s.last = rt.path
			err = try(rt)
		}
		_, final := errors.AsType[finalError](err)
		switch {
		case err == nil || final || rt.path == nil:
			return err
		case errors.Is(err, errAgain):
			continue
		case lost(err):
			err = s.afterLoss(rt.path.n, s.what)
		case notReady(err):
			err = d.afterNotReady(ctx, s, rt, err)
		case tried && (barredHere(err) || s.transfer && portFailed(err)):
			err = d.afterBarred(ctx, s, rt, err)
		}
		if err != nil {
			return err
		}
		rt.path.n.CountRetry()
	}
}

// afterNotReady follows the answer of a port that is on standby or becoming ready. It returns nil for another try.
func (d *Disk) afterNotReady(ctx context.Context, s *search, rt route, answer error) error {
	p := rt.path
	p.noteNotReady(answer)
	s.bounces++
	if s.answered() {
		return s.refusal
	}
	if d.hasReadyPath() && s.bounces <= maxReissues {
		return nil
	}
	s.forgetRefusals()
	d.recheckAllBut(nil)
	if s.patience == impatient {
		return answer
	}
	left := roam(rt.link, answer)
	if left {
		return s.afterLoss(p.n, s.what)
	}
	canAct := p.n.CanRoam() || len(d.standbyPorts()) > 0
	waits := s.patience == patient && (p.n.Config().Recovery != nil || becomingReady(answer))
	if !canAct && !waits {
		return answer
	}
	return d.awaitActivePort(ctx, s, p.n, answer)
}

// awaitActivePort tries to activate a port, and pauses. With several paths, having
// no active one is like having none, and I/O waits for as long. Otherwise it waits for a command's timeout.
func (d *Disk) awaitActivePort(ctx context.Context, s *search, n *nexus.Nexus, answer error) error {
	now := time.Now()
	if s.firstBounce.IsZero() {
		s.firstBounce = now
	}
	if s.inactiveSince.IsZero() || d.hasReadyPath() {
		s.inactiveSince = now
	}
	err := d.activate(ctx, now.Sub(s.inactiveSince))
	if refused(err) && s.patience == ifActing {
		return errors.Join(answer, err)
	}
	r := n.Config().Recovery
	if !d.multipath() || r == nil || s.patience != patient {
		return s.pauseWithin(ctx, n, &s.unready, answer)
	}
	if r.Limit > 0 && now.Sub(s.firstBounce) >= r.Limit {
		return fmt.Errorf("no active path for %v: %w", r.Limit, answer)
	}
	s.pause(ctx, n)
	return nil
}

// conflictTime is our choice: how long SCST may take to free an old session, which keeps the registration until then.
const conflictTime = 5 * time.Second

// afterBarred follows a refusal that another path may not meet. It returns nil for another try.
func (d *Disk) afterBarred(ctx context.Context, s *search, rt route, answer error) error {
	if reserved(answer) && d.oneChannel() {
		if !s.barrier && d.fence.awaitsBarrier() {
			return d.awaitFence(ctx, everything, false, s.patience) // SCST frees the old session only after its writes
		}
		s.conflicts = append(s.conflicts, rt)
		left := func(p *Path) bool { return p != rt.path && p.ready() && !slices.Contains(s.skip, p) }
		if !slices.ContainsFunc(*d.paths.Load(), left) && s.evictOldSessions(answer) {
			s.forgetRefusals()
			return nil
		}
	}
	if d.multipath() {
		rt.path.noteBarred()
	}
	untried := len(s.skip)+1 < len(d.routes())
	if reserved(answer) && d.oldSessionMayHoldRegistration(rt) {
		s.premature = true
	}
	if s.premature && !untried {
		s.forgetRefusals()
		s.pause(ctx, rt.path.n)
		return nil
	}
	if !d.multipath() {
		return answer
	}
	s.skip, s.refusal = append(s.skip, rt.path), answer
	return nil
}

// evictOldSessions reports whether a path that has met a conflict logs in again, also for another request. SCST leaves
// a registration with the channel of a dead process, which a login as a further channel does not close.
// It is for when no other path is left, since it may close the channels of another address too.
func (s *search) evictOldSessions(conflict error) (evicting bool) {
	for _, rt := range s.conflicts {
		why := fmt.Errorf("an older channel may have this host's registration: %w", conflict)
		if rt.link.EvictOlder(why) || rt.path.n.Link() != rt.link {
			evicting = true
		}
	}
	return evicting
}

// oldSessionMayHoldRegistration reports whether a conflict on a new login may end by itself.
// SCST frees the old session only when its writes have ended.
func (d *Disk) oldSessionMayHoldRegistration(rt route) bool {
	limit := conflictTime
	if countWrites(d.fence.list()) > 0 {
		limit += rt.path.n.Config().CommandTimeout
	}
	fenced := time.Duration(d.fence.ended.Load())
	return d.oneChannel() && (rt.link.Age() < limit || fenced > 0 && d.age()-fenced < conflictTime)
}

// SetRegistered says whether the host has a registration on the disk. SCST ties that to one channel of each path.
func (d *Disk) SetRegistered(registered bool) { d.registered.Store(registered) }

func (d *Disk) oneChannel() bool { return d.registered.Load() && !d.sharedRegistrations.Load() }
