package user

import (
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/session"
)

// handOver follows the first login of a session that its predecessor has left in good order.
// No path was lost, so that login is no reconnect, and the wait for it is worth no warning.
type handOver struct {
	// happened never changes. pending is set until the first login.
	happened bool
	pending  atomic.Bool
}

// noteHandOver takes a change of state that belongs to a hand-over, and reports whether it was one.
func (s *Session) noteHandOver(state session.State) bool {
	if !s.handOver.pending.Load() || state == session.Failing {
		return false
	}
	d := s.dialer
	if state == session.Paused {
		d.conditions.awaitFirstLogin()
		return true
	}
	s.handOver.pending.Store(false)
	down := d.conditions.noteFirstLogin(d.redial.Active())
	s.prober.resume()
	s.log.Info().Str("address", d.address()).Stringer("down", down.Round(time.Millisecond)).
		Msg("took the session over; I/O resumes")
	if s.resumed != nil {
		s.resumed()
	}
	return true
}

// reconnects counts the logins that have followed a loss.
func (s *Session) reconnects() uint64 {
	n := s.Stats().Reconnects
	if s.handOver.happened && n > 0 {
		n--
	}
	return n
}

// awaitFirstLogin is to a hand-over as pause is to a loss. It blames no path, so a login that fails is logged.
func (c *conditions) awaitFirstLogin() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.downSince = time.Now()
}

// noteFirstLogin is to a hand-over as resume is to a loss.
func (c *conditions) noteFirstLogin(i int) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	down := time.Since(c.downSince)
	c.downSince = time.Time{}
	path := c.pathLocked(i)
	path.set(nil, path.lossy)
	return down
}
