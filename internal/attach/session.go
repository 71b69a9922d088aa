package attach

import (
	"errors"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend/user/redial"
	"github.com/srpinit/srpinit/session"
)

// Keeping says how a session outlives faults. With its zero value, it ends with its channel.
type Keeping struct {
	// Recover makes it reconnect, and Persist go on doing so while I/O fails.
	Recover, Persist bool
	// Moved, if set, must succeed before I/O goes to another address. It gets the index of that path.
	Moved func(active int) error
	// Resumed, if set, follows each reconnect. It must not block.
	Resumed func()
	// Log is for the session's lifetime. OwnLog says that it is not the host's, which the caller of a login reads.
	Log    zerolog.Logger
	OwnLog bool
}

// Session is one of srpinit's own sessions.
type Session struct {
	*session.Session
	// Disks is those that it had at the start, and Missing says why there are no more.
	Disks   []*session.LUN
	Missing []error

	dialer *dialer
	close  func() error
}

func (h *Host) newSession(s *Service, k Keeping) *Session {
	d := &dialer{lease: h.ports.NewLease(k.Log), login: h.cfg.Login, service: *s}
	d.redial = redial.New(redial.Config{Paths: len(s.Paths), Active: s.Active, Dial: d.dial, Moved: k.Moved})
	opened := &Session{dialer: d}
	opened.close = sync.OnceValue(func() error { return errors.Join(opened.Session.Close(), opened.dialer.Close()) })
	return opened
}

func (h *Host) sessionConfig(p Path) session.Config {
	cfg := h.cfg.Session
	cfg.QueueDepth, cfg.MaxTransfer = p.QueueDepth, p.MaxTransfer
	return cfg
}

// recovery calls lost, if that is set, each time that the session loses its channel.
func (h *Host) recovery(d *dialer, k Keeping, lost func(error)) session.Recovery {
	r := h.cfg.Service.Recovery
	r.Redial, r.Persist = d.redial.Redial, k.Persist
	r.NotifyFence = func(e session.FenceEvent) { logFence(&k.Log, d.address(), e) }
	r.Notify = func(state session.State, why error) {
		d.redial.Notify(state, why)
		address := d.address()
		switch state {
		case session.Running:
			if k.Log.Info().Str("address", address).Msg("logged in again; I/O resumes"); k.Resumed != nil {
				k.Resumed()
			}
		case session.Paused:
			if k.Log.Warn().Err(why).Str("address", address).Msg("no path; I/O waits"); lost != nil {
				lost(why)
			}
		default:
			k.Log.Error().Err(why).Str("address", address).Msg("I/O fails until a login succeeds")
		}
	}
	return r
}

// Resume takes a session over from a process that has left disks open. clean is [session.Recovery.Clean].
func (h *Host) Resume(s *Service, disks []session.Info, clean []uint64, k Keeping) *Session {
	opened := h.newSession(s, k)
	recovery := h.recovery(opened.dialer, k, nil)
	recovery.Clean = clean
	opened.Session, opened.Disks = session.Resume(disks, h.sessionConfig(s.Paths[s.Active]), recovery)
	return opened
}

// Close logs out, without flushing.
func (s *Session) Close() error { return s.close() }

// Service returns the session's paths as they are now.
func (s *Session) Service() *Service { return new(s.dialer.snapshot()) }

// Widen adds the paths and LUNs of another login to the same service.
func (s *Session) Widen(other *Service) {
	s.dialer.mu.Lock()
	defer s.dialer.mu.Unlock()
	s.dialer.service.Merge(other)
	s.dialer.redial.Grow(len(s.dialer.service.Paths))
}

// Attachment describes the session, without its frontend and disks.
func (s *Session) Attachment() Attachment {
	a := s.Service().Attachment()
	state, why := s.State()
	a.State, a.QueueDepth, a.Reconnects, a.Retries = state.String(), s.Depth(), s.Stats().Reconnects, s.Stats().Retried
	failure, local := s.dialer.redial.Failure(), s.dialer.active().Local
	if a.Counters = s.dialer.lease.Counters(local); why != nil {
		if a.Reason = why.Error(); failure != nil {
			a.Reason += "; then " + failure.Error()
		}
	}
	return a
}

// Attachment describes a session to s, as far as that can be done without it.
func (s *Service) Attachment() Attachment {
	p := s.Paths[s.Active]
	initiator, target, _ := p.identity().PortIDs(p.entry()) // they have logged in
	return Attachment{
		Port: p.Local.String(), Address: p.Address, Paths: s.Paths, IOCGUID: p.IOCGUID, IDExt: p.IDExt,
		Initiator: initiator.String(), Target: target.String(), Ours: true,
	}
}
