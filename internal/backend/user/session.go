package user

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/backend/user/redial"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

// RecoveryOptions says how a session outlives faults. With its zero value, it ends with its channel.
type RecoveryOptions struct {
	// Recover makes it reconnect, and Persist go on doing so while I/O fails.
	Recover, Persist bool
	// Moved, if set, must succeed before I/O goes to another address. It gets the index of that path.
	Moved func(active int) error
	// Resumed, if set, follows each reconnect. It must not block.
	Resumed func()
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
	close  func() error
	log    zerolog.Logger
	// maxTransfer is fixed when the session is made.
	maxTransfer int
	// incomplete is set while a wanted LUN may have been left out.
	incomplete atomic.Bool
}

func (b *Backend) newSession(n *backend.Nexus, ro RecoveryOptions) *Session {
	d := &dialer{lease: b.ports.NewLease(ro.Log), login: b.cfg.Login, nexus: *n}
	d.redial = redial.New(redial.Config{Paths: len(n.Paths), Active: n.Active, Dial: d.dial, Moved: ro.Moved})
	opened := &Session{dialer: d, log: ro.Log, maxTransfer: b.sessionConfig(n.Paths[n.Active], n.Paths).MaxTransfer}
	opened.close = sync.OnceValue(func() error { return errors.Join(opened.Session.Close(), opened.dialer.Close()) })
	return opened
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
func (b *Backend) recovery(d *dialer, ro RecoveryOptions, lost func(error)) session.Recovery {
	r := b.cfg.Service.Recovery
	r.Redial, r.Persist = d.redial.Redial, ro.Persist
	r.NotifyFence = func(e session.FenceEvent) { logFence(&ro.Log, d.address(), e) }
	r.Notify = func(state session.State, why error) {
		d.redial.Notify(state, why)
		address := d.address()
		switch state {
		case session.Running:
			ro.Log.Info().Str("address", address).Msg("logged in again; I/O resumes")
			if ro.Resumed != nil {
				ro.Resumed()
			}
		case session.Paused:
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
	recovery := b.recovery(opened.dialer, ro, nil)
	recovery.Clean = clean
	cfg := b.sessionConfig(n.Paths[n.Active], n.Paths)
	disks = slices.Clone(disks)
	for i := range disks { // a path may have been added since they were opened
		disks[i].MaxTransfer = min(disks[i].MaxTransfer, cfg.MaxTransfer)
	}
	opened.incomplete.Store(true) // the record does not say whether a LUN was left out
	opened.Session, opened.Disks = session.Resume(disks, cfg, recovery)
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
	a := s.Nexus().Attachment()
	state, why := s.State()
	a.State, a.QueueDepth, a.Reconnects, a.Retries = state.String(), s.Depth(), s.Stats().Reconnects, s.Stats().Retried
	failure, local := s.dialer.redial.Failure(), s.dialer.active().Local
	a.Counters = s.dialer.lease.Counters(local)
	if why != nil {
		a.Reason = why.Error()
		if failure != nil {
			a.Reason += "; then " + failure.Error()
		}
	}
	return a
}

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

// Scan returns the wanted disks. It may return some, and an error about others.
func (s *Session) Scan(ctx context.Context) ([]*session.LUN, error) {
	disks, failures := s.scan(ctx)
	return disks, errors.Join(failures...)
}

// scan is Scan with a failure for each LUN that could not be opened beside a working one.
func (s *Session) scan(ctx context.Context) (disks []*session.LUN, failures []error) {
	n := s.Nexus()
	disks, failures = s.OpenLUNs(ctx, n.LUNs)
	if len(failures) > 0 {
		return disks, failures
	}
	p := n.Paths[n.Active]
	initiator, _, _ := p.PortIDs() // they have logged in
	err := backend.CheckLUNs(n.LUNs, disks, func(l *session.LUN) uint64 { return l.Info().Number }, initiator.String())
	if err != nil {
		return disks, []error{acl.ExplainNoDisk(err, initiator, Origin(p))}
	}
	return disks, nil
}

// OpenLUNs returns the disks that have these numbers, or all disks if there are no numbers.
// It returns a failure for each LUN that could not be opened beside a working one.
func (s *Session) OpenLUNs(ctx context.Context, numbers []uint64) (disks []*session.LUN, failures []error) {
	disks, err := s.LUNs(ctx, numbers...)
	if err == nil {
		if len(numbers) == 0 || slices.Equal(numbers, s.Nexus().LUNs) {
			s.incomplete.Store(false)
		}
		return disks, nil
	}
	if len(disks) == 0 {
		return nil, []error{errcode.SuspectMTU(fmt.Errorf("scan for disks: %w", err))}
	}
	s.incomplete.Store(true)
	for _, lunErr := range errcode.Split(err) {
		failures = append(failures, explainLUN(fmt.Errorf("scan for disks: %w", lunErr)))
	}
	return disks, failures
}

// Incomplete reports whether a wanted LUN may have been left out. Only a scan that opens them all ends that.
func (s *Session) Incomplete() bool { return s.incomplete.Load() }

// explainLUN gives a hint to the failure of one LUN of a session that works.
func explainLUN(err error) error {
	if errors.Is(err, session.ErrStandby) {
		return errcode.Wrap(errcode.Failed, err,
			"Log in to a target port where it is active, or run `srpinit rescan` once it is active on this one.")
	}
	command, ok := errors.AsType[*session.CommandError](err)
	if ok && command.SenseKey == uint8(scsi.NotReady) {
		return errcode.Wrap(errcode.Failed, err, "Run `srpinit rescan` once the target has made it ready.")
	}
	return errcode.SuspectMTU(err)
}
