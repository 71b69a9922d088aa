package kernel

import (
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/wire"
)

// downPath is a session whose loss has been logged.
type downPath struct {
	ibsrp.Session
	since  time.Time
	reason string
}

// pathLog logs each path's loss and return, and tells other processes since when it has been down.
// It is safe for concurrent use.
type pathLog struct {
	*Backend
	mu   sync.Mutex
	down []*downPath
}

// hasLost reports whether the kernel was reconnecting a session when it was last seen.
func (p *pathLog) hasLost() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.down, func(d *downPath) bool { return d.Lost() })
}

// seen takes in which of the tended sessions the kernel is reconnecting.
func (p *pathLog) seen(sessions []ibsrp.Session) {
	// The log is long, so after the first reconnects it is read only now and then. They are our choices.
	const firstRetries, everyRetries = 2, 12
	p.mu.Lock()
	defer p.mu.Unlock()
	history := sync.OnceValue(p.driver.History)
	for _, s := range sessions {
		known := p.findLocked(s)
		wasLost := known != nil && known.Lost()
		switch {
		case !s.Lost() && wasLost:
			p.upLocked(known)
		case !s.Lost():
		case !wasLost || known.Retries != s.Retries && (known.Retries < firstRetries || s.Retries%everyRetries == 0):
			events := history().Sessions[s.Name]
			p.downLocked(s, p.driver.LostAt(s, events), p.whyLost(s, events))
		}
	}
	p.keepLocked(func(d *downPath) bool { return slices.ContainsFunc(sessions, d.Is) })
}

// checked takes in the checks of the paths, which find the losses that the kernel does not notice.
func (p *pathLog) checked(looks []*look) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range looks {
		known := p.findLocked(l.Session)
		switch {
		case known != nil && known.Lost():
			p.note(known.Session, known.since)
		case l.State == ibsrp.Unreachable:
			p.downLocked(l.Session, time.Now(), l.Reason)
		case l.running && known != nil:
			p.upLocked(known)
		}
	}
	p.keepLocked(func(d *downPath) bool {
		return d.Lost() || slices.ContainsFunc(looks, func(l *look) bool { return l.Is(d.Session) })
	})
}

// close takes back what other processes have been told.
func (p *pathLog) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.keepLocked(func(*downPath) bool { return false })
}

func (p *pathLog) findLocked(s ibsrp.Session) *downPath {
	if i := slices.IndexFunc(p.down, func(d *downPath) bool { return d.Is(s) }); i >= 0 {
		return p.down[i]
	}
	return nil
}

func (p *pathLog) downLocked(s ibsrp.Session, since time.Time, reason string) {
	known := p.findLocked(s)
	switch {
	case known == nil:
		known = &downPath{since: since}
		p.down = append(p.down, known)
		about(p.log.Warn(), s).Str("reason", wire.Line(reason)).Msg("the path is down")
	case known.reason != reason:
		about(p.log.Warn(), s).Str("reason", wire.Line(reason)).Msg("the path is still down")
	}
	known.Session, known.reason = s, reason
	p.note(s, known.since)
}

func (p *pathLog) upLocked(known *downPath) {
	about(p.log.Info(), known.Session).Stringer("after", time.Since(known.since).Round(time.Second)).
		Msg("the path is back")
	p.keepLocked(func(d *downPath) bool { return d != known })
}

func (p *pathLog) keepLocked(keep func(*downPath) bool) {
	for _, d := range p.down {
		if !keep(d) {
			p.note(d.Session, time.Time{})
		}
	}
	p.down = slices.DeleteFunc(p.down, func(d *downPath) bool { return !keep(d) })
}

func (p *pathLog) note(s ibsrp.Session, since time.Time) {
	if err := p.driver.NoteDown(s, since); err != nil {
		p.log.Debug().Err(err).Str("path", s.Name).Msg("cannot record since when the path has been down")
	}
}

func about(event *zerolog.Event, s ibsrp.Session) *zerolog.Event {
	return event.Str("path", s.Name).Stringer("port", s.Port).Str("address", s.Address())
}
