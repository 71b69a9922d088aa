package user

import (
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend/user/trial"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
)

// condition is what logins and probes have shown of a path. Each change is logged once.
type condition struct {
	// state is the last that the nexus has reported. It is zero before the first login.
	state nexus.State
	// failure is why the last login has failed, or else why the last one was lost.
	failure error
	// lossy is set from a trial that loses only its large packets, until one that works.
	lossy error
	// lost says that the next login is a reconnect, and relapsed that the last loss came soon after one.
	lost, relapsed bool
	// opening says that the caller of the login reports its failure.
	opening bool
	// attempts counts the logins that have ended, either way.
	attempts, reconnects uint64
	// reconnected is when a reconnect last worked.
	downSince, reconnected time.Time
}

func (c *condition) works() bool { return c.failure == nil && c.lossy == nil }

func (c *condition) refused() bool {
	return c.failure != nil && errcode.Of(c.failure) == errcode.Refused && !LacksMultichannel(c.failure)
}

// set replaces the findings, and keeps the time of the first.
func (c *condition) set(failure, lossy error) {
	c.failure, c.lossy = failure, lossy
	if c.works() {
		c.downSince = time.Time{}
	} else if c.downSince.IsZero() {
		c.downSince = time.Now()
	}
}

// trouble is the text of [backend.Attachment.Trouble].
func (p *path) trouble(c condition) string {
	switch {
	case c.lossy == nil:
		return ""
	case p.Adapter != "": // path.mtu does nothing there
		return c.lossy.Error() + "; give every link and switch on the path the same MTU"
	}
	return c.lossy.Error() + "; " + trial.Fix
}

// outage is a time in which a session has no path. Its zero value is none.
type outage struct {
	since time.Time
	// handedOver says that a predecessor has left the session in good order, so that no path was lost.
	handedOver bool
	// failing says that I/O no longer waits.
	failing bool
}

// update changes what the session's lock guards, and wakes those who await that.
func (s *Session) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.broadcastLocked()
}

func (p *path) condition() condition {
	p.s.mu.Lock()
	defer p.s.mu.Unlock()
	return p.known
}

// noteFailedLogin records why a login has failed.
func (p *path) noteFailedLogin(err error) {
	p.s.update(func() {
		now, was := &p.known, p.known
		now.attempts++
		switch {
		case errors.Is(err, errDrained):
			now.set(nil, nil)
			return
		case trial.LostLargePackets(err):
			now.set(nil, err)
			return
		}
		now.set(err, was.lossy)
		switch {
		case now.opening, LacksMultichannel(err):
		case now.refused() && (!was.refused() || was.failure.Error() != err.Error()):
			p.log.Warn().Err(err).Msg("the target refuses logins on this path")
		case was.failure == nil:
			p.log.Warn().Err(err).Msg("the path does not work")
		}
	})
}

// noteTrial records what a trial says about large packets, if anything.
func (p *path) noteTrial(err error) {
	if err != nil && !trial.LostLargePackets(err) {
		return
	}
	p.s.update(func() {
		was := p.known
		p.known.set(was.failure, err)
		switch {
		case err != nil && was.lossy == nil:
			p.log.Error().Msg(p.trouble(p.known))
		case err == nil && was.lossy != nil && was.state == nexus.Running:
			p.logReturn(was.downSince)
		}
	})
}

func (p *path) logReturn(downSince time.Time) {
	p.log.Info().Stringer("down", time.Since(downSince).Round(time.Second)).Msg("the path works again")
}

// noteOpenedLocked records a first login, unless the nexus has already reported its loss.
func (p *path) noteOpenedLocked() {
	p.known.opening = false
	p.known.attempts++
	if p.known.state == 0 {
		p.known.state = nexus.Running
		p.known.set(nil, p.known.lossy)
	}
}

// noteState is the path's [nexus.Recovery.Notify].
func (p *path) noteState(state nexus.State, why error) {
	s := p.s
	var giveUp, reconnect bool
	s.update(func() {
		switch state {
		case nexus.Running:
			reconnect = p.known.lost
			p.noteLoginLocked()
		case nexus.Paused:
			p.noteLossLocked(why)
		default:
			giveUp = p.noteFailingLocked(why)
		}
	})
	switch {
	case giveUp:
		s.stop(why)
		for _, p := range s.listPaths() {
			if n := p.nexus.Load(); n != nil {
				n.End()
			}
		}
	case state == nexus.Running:
		s.spawn(func() { p.followLogin(reconnect) })
	}
}

func (p *path) noteLoginLocked() {
	s, was := p.s, p.known
	p.known.state, p.known.lost = nexus.Running, false
	p.known.attempts++
	p.known.set(nil, was.lossy)
	if was.lost {
		p.known.reconnects++
		p.known.reconnected = time.Now()
	}
	ended := s.outage
	s.outage = outage{}
	if ended.since.IsZero() {
		if !was.downSince.IsZero() && p.known.works() {
			p.logReturn(was.downSince)
		}
		return
	}
	s.plan.Active = p.index
	message := "logged in again; I/O resumes"
	if ended.handedOver {
		message = "took the session over; I/O resumes"
	}
	s.log.Info().Str("address", p.Address).Stringer("down", time.Since(ended.since).Round(time.Millisecond)).Msg(message)
}

func (p *path) noteLossLocked(why error) {
	s, known := p.s, &p.known
	started := known.state == 0 && !known.opening
	known.state = nexus.Paused
	if started {
		return
	}
	drained := errors.Is(why, errDrained)
	known.lost = !drained
	known.relapsed = !drained && time.Since(known.reconnected) < 2*s.cfg.Session.CommandTimeout
	if !drained && !trial.LostLargePackets(why) {
		known.set(why, known.lossy)
	}
	switch {
	case !s.hasStateLocked(nexus.Running):
		s.outage, s.plan.Active = outage{since: time.Now()}, p.index
		s.log.Warn().Err(why).Str("address", p.Address).Msg("no path; I/O waits")
	case drained:
		p.log.Info().Msg("the path is drained; I/O goes on along the others")
	default:
		p.log.Warn().Err(why).Msg("lost a path; I/O goes on along the others")
	}
}

// noteFailingLocked reports whether the session must end.
func (p *path) noteFailingLocked(why error) bool {
	s := p.s
	p.known.state = nexus.Failing
	if s.hasStateLocked(nexus.Running) || s.hasStateLocked(nexus.Paused) || s.outage.failing {
		return false
	}
	s.outage.failing = true
	if s.options.Persist {
		s.log.Error().Err(why).Str("address", p.Address).Msg("I/O fails until a login succeeds")
	}
	return !s.options.Persist
}

func (s *Session) hasStateLocked(state nexus.State) bool {
	return slices.ContainsFunc(s.paths, func(p *path) bool { return p.known.state == state })
}

// suspect reports whether a login that works is too little to show that a path does.
func (s *Session) suspect() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.paths, func(p *path) bool { return p.known.relapsed || p.known.lossy != nil })
}

// hasAlternative reports whether another path may work.
func (p *path) hasAlternative() bool {
	return slices.ContainsFunc(p.s.listPaths(), func(other *path) bool {
		known := other.condition()
		return other != p && known.works() && !other.drained()
	})
}
