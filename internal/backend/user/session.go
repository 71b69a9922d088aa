package user

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user/redial"
	"github.com/srpinit/srpinit/session"
)

// RecoveryOptions says how a session outlives faults. With its zero value, it ends with its channel.
type RecoveryOptions struct {
	// Recover makes it reconnect, and Persist go on doing so while I/O fails.
	Recover, Persist bool
	// Moved, if set, must succeed before I/O goes to another address. It gets the index of that path.
	Moved func(active int) error
	// Resumed, if set, follows each reconnect and each move. It must not block.
	Resumed func()
	// Probe makes it probe its spare paths at intervals.
	Probe bool
	// Disks, if set, returns the disks that a spare path must offer.
	Disks func() []session.Info
	// Log is for the session's lifetime. OwnLog says that it is not the backend's, which the caller of a login reads.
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
	prober *prober
	close  func() error
	log    zerolog.Logger
	// resumed is [RecoveryOptions.Resumed].
	resumed func()
	timers  []backend.Timer
	// maxTransfer is fixed when the session is made.
	maxTransfer int
	// incomplete is set while a wanted LUN may have been left out.
	incomplete atomic.Bool
	handOver   handOver
}

func (b *Backend) newSession(n *backend.Nexus, ro RecoveryOptions) *Session {
	d := &dialer{lease: b.ports.NewLease(ro.Log), login: b.cfg.Login, nexus: *n, drains: b.Drains}
	d.conditions.log, d.conditions.shortLife = ro.Log, 2*b.cfg.Session.CommandTimeout
	d.redial = redial.New(redial.Config{
		Paths: len(n.Paths), Active: n.Active, Dial: d.redialPath, Moved: ro.Moved, Avoid: d.isDrained,
	})
	opened := &Session{
		dialer: d, prober: newProber(d, ro.Disks), log: ro.Log, resumed: ro.Resumed, timers: b.timers(ro),
		maxTransfer: b.sessionConfig(n.Paths[n.Active], n.Paths).MaxTransfer,
	}
	opened.close = sync.OnceValue(func() error {
		opened.prober.close()
		logoutErr := opened.Session.Close()
		return errors.Join(logoutErr, opened.dialer.Close())
	})
	return opened
}

// start gives s its session.
func (s *Session) start(running *session.Session, ro RecoveryOptions) {
	s.Session = running
	s.dialer.session.Store(running)
	if ro.Probe {
		s.prober.startSchedule()
	}
}

// timers returns those that rule a session.
func (b *Backend) timers(ro RecoveryOptions) []backend.Timer {
	command := backend.Timer{Name: "command_timeout", Length: b.cfg.Session.CommandTimeout}
	if !ro.Recover {
		return []backend.Timer{command}
	}
	const off = -1
	r := b.cfg.Service.Recovery
	return []backend.Timer{
		{Name: "silence", Length: b.cfg.Service.Silence}, {Name: "limit", Length: cmp.Or(r.Limit, off)}, command,
	}
}

// sessionConfig returns the limits of a session that starts on p. Its transfers fit all paths,
// because a command may be repeated on any of them.
func (b *Backend) sessionConfig(p backend.Path, all []backend.Path) session.Config {
	cfg := b.cfg.Session
	cfg.QueueDepth, cfg.MaxTransfer = p.QueueDepth, p.MaxTransfer
	for _, other := range all {
		cfg.MaxTransfer = min(cfg.MaxTransfer, other.MaxTransfer)
	}
	return cfg
}

// recovery connects a session to its dialer and its log.
// It calls lost, if that is set, each time that the session loses its channel.
func (b *Backend) recovery(s *Session, ro RecoveryOptions, lost func(error)) session.Recovery {
	d, r := s.dialer, b.cfg.Service.Recovery
	r.Redial, r.Persist = d.redial.Redial, ro.Persist
	r.NotifyFence = func(e session.FenceEvent) { logFence(&ro.Log, d.address(), e) }
	r.NotifyStall = func() { s.prober.start(d.redial.Active()) }
	r.Notify = func(state session.State, why error) {
		d.redial.Notify(state, why)
		if s.noteHandOver(state) {
			return
		}
		address := d.address()
		switch state {
		case session.Running:
			down := d.conditions.resume(d.redial.Active())
			s.prober.resume()
			ro.Log.Info().Str("address", address).Stringer("down", down.Round(time.Millisecond)).
				Msg("logged in again; I/O resumes")
			if ro.Resumed != nil {
				ro.Resumed()
			}
		case session.Paused:
			s.prober.pause()
			d.conditions.pause(d.redial.Active(), why)
			ro.Log.Warn().Err(why).Str("address", address).Msg("no path; I/O waits")
			if lost != nil {
				lost(why)
			}
		default:
			ro.Log.Error().Err(why).Str("address", address).Msg("I/O fails until a login succeeds")
		}
	}
	return r
}

// Resume takes a session over from a process that has left disks open. clean is [session.Recovery.Clean].
func (b *Backend) Resume(n *backend.Nexus, disks []session.Info, clean []uint64, ro RecoveryOptions) *Session {
	opened := b.newSession(n, ro)
	recovery := b.recovery(opened, ro, nil)
	recovery.Clean = clean
	opened.handOver.happened = len(clean) == len(disks)
	opened.handOver.pending.Store(opened.handOver.happened)
	cfg := b.sessionConfig(n.Paths[n.Active], n.Paths)
	disks = slices.Clone(disks)
	for i := range disks { // a path may have been added since they were opened
		disks[i].MaxTransfer = min(disks[i].MaxTransfer, cfg.MaxTransfer)
	}
	opened.incomplete.Store(true) // the record does not say whether a LUN was left out
	opened.prober.pause()
	resumed, luns := session.Resume(disks, cfg, recovery)
	opened.Disks = luns
	opened.start(resumed, ro)
	return opened
}

// Close logs out, without flushing.
func (s *Session) Close() error { return s.close() }

// Nexus returns the session's paths as they are now.
func (s *Session) Nexus() *backend.Nexus { return new(s.dialer.snapshot()) }

// AddPaths adds the paths and LUNs of another login to the same nexus.
func (s *Session) AddPaths(other *backend.Nexus) {
	s.dialer.mu.Lock()
	defer s.dialer.mu.Unlock()
	s.dialer.nexus.Merge(other)
	for _, p := range other.Paths {
		if p.MaxTransfer < s.maxTransfer {
			s.log.Warn().Str("address", p.Address).Int("asked", p.MaxTransfer).Int("using", s.maxTransfer).
				Msg("the session keeps its larger transfers; log out and in again to apply the limit of this path")
		}
	}
	s.dialer.redial.Grow(len(s.dialer.nexus.Paths))
}

// Attachment describes the session, without its frontend and disks.
func (s *Session) Attachment() backend.Attachment {
	n := s.Nexus()
	a := n.Attachment()
	state, why := s.State()
	a.State, a.QueueDepth, a.Reconnects, a.Retries = state.String(), s.Depth(), s.reconnects(), s.Stats().Retried
	a.Counters, a.Timers = s.dialer.lease.Counters(n.Paths[n.Active].Local), s.timers
	s.dialer.conditions.describe(&a, n.Active, s.dialer.drains.List(), why, s.dialer.redial.Failure())
	return a
}

// CheckPaths probes each path that is not drained, so that [Session.Attachment] is up to date. It disturbs no I/O.
// It returns at once while the session has no channel, since that keeps trying every path.
func (s *Session) CheckPaths(ctx context.Context) { s.prober.check(ctx) }

// logFence tells the operator what a target without a barrier means for one disk.
func logFence(log *zerolog.Logger, address string, e session.FenceEvent) {
	about := log.With().Str("address", address).Uint64("lun", e.LUN).Logger()
	switch {
	case e.Err == nil:
		about.Info().Msg("the disk is fenced; its writes work again")
	case errors.Is(e.Err, session.ErrUnfenced):
		about.Error().Err(e.Err).Msg("the disk fails writes; " + backend.AfterUnfenced)
	default:
		about.Warn().Err(e.Err).
			Msg("the disk cannot be fenced, so its writes will fail once one is lost; " +
				"if no other host uses the disk, log in with --set recovery.lun_reset=true")
	}
}
