package user

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user/trial"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/session"
)

// conditions is what logins and probes have shown of a session's paths. It logs each change once.
type conditions struct {
	log zerolog.Logger
	// shortLife is the age below which a channel's loss may have the cause of the loss before.
	shortLife time.Duration

	mu    sync.Mutex
	paths []condition // by index; it grows on demand
	// downSince is zero while the session runs, and resumed until its first reconnect.
	downSince, resumed time.Time
	// relapsed says that the session's last channel was lost soon after a reconnect.
	relapsed bool
}

// condition is that of one path.
type condition struct {
	// failure is why the last login or probe has failed, or why the last channel was lost.
	failure error
	// lossy is set from a probe that loses only its large packets, until one that works.
	lossy      error
	downSince  time.Time
	reconnects uint64
	// untried is set from a drain until the next login or probe. What was known before the drain proves nothing.
	untried bool
}

func (c *condition) works() bool { return c.failure == nil && c.lossy == nil }

func (c *condition) refused() bool {
	return c.failure != nil && errcode.Of(c.failure) == errcode.Refused
}

// set replaces the findings, and keeps the time of the first.
func (c *condition) set(failure, lossy error) {
	c.failure, c.lossy, c.untried = failure, lossy, false
	if c.works() {
		c.downSince = time.Time{}
	} else if c.downSince.IsZero() {
		c.downSince = time.Now()
	}
}

// asSpare describes a path that is neither in use nor drained.
func (c *condition) asSpare() backend.PathState {
	state := backend.PathState{State: backend.Unreachable, DownSince: c.downSince, Reconnects: c.reconnects}
	switch {
	case c.refused():
		state.State, state.Reason = backend.Refused, c.failure.Error()
	case c.failure != nil:
		state.Reason = c.failure.Error()
	case c.lossy != nil:
		state.Reason = c.trouble()
	case c.untried:
		state.Reason = "it has not answered since its drain"
	default:
		state.State = backend.Spare
	}
	return state
}

// trouble is the text of [backend.Attachment.Trouble].
func (c *condition) trouble() string {
	if c.lossy == nil {
		return ""
	}
	return c.lossy.Error() + "; " + trial.Fix
}

func (c *conditions) pathLocked(i int) *condition {
	for len(c.paths) <= i {
		c.paths = append(c.paths, condition{})
	}
	return &c.paths[i]
}

func (c *conditions) of(i int) condition {
	c.mu.Lock()
	defer c.mu.Unlock()
	return *c.pathLocked(i)
}

// seed records a failed login that its caller has already reported.
func (c *conditions) seed(i int, failure error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pathLocked(i).set(failure, nil)
}

// distrust records that a path is drained.
func (c *conditions) distrust(i int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pathLocked(i).untried = true
}

// record takes the result of a probe, or a failed login.
func (c *conditions) record(i int, p backend.Path, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.pathLocked(i)
	was := *now
	log := c.log.With().Str("address", p.Address).Stringer("local", p.Local).Logger()
	switch {
	case err == nil:
		now.set(nil, nil)
		if !was.works() {
			log.Info().Stringer("down", time.Since(was.downSince).Round(time.Second)).Msg("the path works again")
		}
	case trial.LostLargePackets(err):
		now.set(nil, err)
		if was.lossy == nil {
			log.Error().Msg(now.trouble())
		}
	default:
		now.set(err, was.lossy)
		switch {
		case now.refused() && (!was.refused() || was.failure.Error() != err.Error()):
			log.Warn().Err(err).Msg("the target refuses logins on this path")
		case was.failure == nil:
			log.Warn().Err(err).Msg("the path does not work")
		}
	}
}

// pause records that the session has lost its channel on path i.
func (c *conditions) pause(i int, why error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.downSince = time.Now()
	left := errors.Is(why, session.ErrStandby) || errors.Is(why, errDrained)
	c.relapsed = !left && !c.resumed.IsZero() && time.Since(c.resumed) < c.shortLife
	if path := c.pathLocked(i); !left {
		path.set(why, path.lossy)
	}
}

// resume records a reconnect on path i, and returns how long the session was down.
func (c *conditions) resume(i int) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	down := time.Since(c.downSince)
	c.downSince, c.resumed = time.Time{}, time.Now()
	path := c.pathLocked(i)
	path.set(nil, path.lossy)
	path.reconnects++
	return down
}

// suspect reports whether a login that works is too little to show that a path does.
func (c *conditions) suspect() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.relapsed || slices.ContainsFunc(c.paths, func(path condition) bool { return path.lossy != nil })
}

// describe fills in the state of a session's paths.
// why is the cause of a state other than running, and last is the failure of the last login since, if any.
func (c *conditions) describe(a *backend.Attachment, active int, drains resolve.DrainTable, why, last error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	a.PathStates = make([]backend.PathState, len(a.Paths))
	for i, p := range a.Paths {
		path := c.pathLocked(i)
		a.PathStates[i] = path.asSpare()
		if drain, drained := drainOf(drains, p); drained {
			a.PathStates[i] = backend.PathState{State: backend.Drained, DownSince: drain.Since, Reconnects: path.reconnects}
		} else if path.refused() && (i == active || last == nil || errcode.Of(last) != errcode.Refused) {
			last = path.failure // a refusal says more than silence
		}
	}
	path := c.pathLocked(active)
	a.Trouble = path.trouble()
	inUse := backend.PathState{State: a.State, Reconnects: path.reconnects}
	if why != nil {
		a.DownSince = cmp.Or(c.downSince, time.Now()) // the session has yet to report the loss
		a.Reason = sequence(why, last)
		inUse.Reason, inUse.DownSince = sequence(why, path.failure), a.DownSince
	}
	if why == nil || a.PathStates[active].State != backend.Drained {
		a.PathStates[active] = inUse
	}
}

// sequence spells the loss of a channel, and what has failed since.
func sequence(loss, then error) string {
	if then == nil || errors.Is(loss, then) {
		return loss.Error()
	}
	return loss.Error() + "; then " + then.Error()
}
