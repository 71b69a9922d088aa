package user

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/session"
)

// RecoveryOptions says how a session outlives faults. With its zero value, a path ends with its first loss.
type RecoveryOptions struct {
	// Recover makes it reconnect, and Persist go on doing so while I/O fails.
	Recover, Persist bool
	// OnDisk, if set, gets each disk before that has any path.
	OnDisk func(*Disk)
	// Confirmed, if set, is called once the disks have been checked on a path that has come up.
	Confirmed func()
	// Recall, if set, is called at intervals while the session awaits a TARGET. See [Backend.Recall].
	Recall func(context.Context, *Session)
	// Log is for the session's lifetime. OwnLog says that it is not the backend's, which the caller of a login reads.
	Log    zerolog.Logger
	OwnLog bool
}

// Session is one of srpinit's own sessions: some paths, and the disks that they lead to.
type Session struct {
	// Disks is those that it had at the start, and Missing says why there are no more.
	Disks   []*Disk
	Missing []error

	cfg      config.Config
	options  RecoveryOptions
	lease    *localport.Lease
	ports    *localport.Ports // only for dialers, as they may be closed
	checkIDs func(backend.Path) error
	drains   resolve.Drains
	log      zerolog.Logger
	loginLog atomic.Pointer[zerolog.Logger] // set while the caller of the login waits, and has another log

	open  context.Context //nolint:containedctx // ends with the session
	end   context.CancelCauseFunc
	work  sync.WaitGroup
	close func() error
	// incomplete is set while a wanted LUN may have been left out.
	incomplete atomic.Bool
	// fencing is set while all I/O waits for the last packets of a process that has died.
	fencing atomic.Bool
	// changing is held while paths or disks are added or taken away, so that each disk has each path.
	changing sync.Mutex
	// resuming is held until a session that is taken over has its disks.
	resuming sync.RWMutex

	// No method of a nexus or a disk is called with mu held. The two slices are only appended to, or replaced.
	mu        sync.Mutex
	plan      *backend.Nexus
	paths     []*path // in the order of plan.Paths
	disks     []*Disk
	services  map[string]*service // by key
	outage    outage
	following following
	changed   chan struct{} // closed and replaced when something is learnt of a path
}

// service is what the paths with one pair of port IDs share.
type service struct {
	group nexus.Group
	// claim is nil until the first login. The session's lock guards it.
	claim io.Closer
}

// newSession returns a session whose paths have yet to log in.
func (b *Backend) newSession(n *backend.Nexus, ro RecoveryOptions) *Session {
	s := &Session{
		cfg: b.cfg, options: ro, lease: b.ports.NewLease(ro.Log), drains: b.Drains, log: ro.Log,
		ports: b.ports, checkIDs: b.CheckIDs,
		plan: n.Clone(), services: make(map[string]*service), changed: make(chan struct{}),
	}
	s.open, s.end = context.WithCancelCause(context.Background())
	s.close = sync.OnceValue(s.logOut)
	s.growLocked()
	return s
}

// growLocked makes a path for each of the plan's that has none, and returns those.
func (s *Session) growLocked() []*path {
	had := len(s.paths)
	for i := had; i < len(s.plan.Paths); i++ {
		route := s.plan.Paths[i]
		key := route.Key()
		if s.services[key] == nil {
			s.services[key] = new(service)
		}
		log := s.log.With().Str("address", route.Address).Str("local", route.LocalPort()).Logger()
		s.paths = append(s.paths, &path{Path: route, s: s, index: i, key: key, service: s.services[key], log: log})
	}
	return s.paths[had:]
}

// spawn runs f in a goroutine that Close waits for, and reports false if the session has ended.
func (s *Session) spawn(f func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open.Err() != nil {
		return false
	}
	s.work.Go(f)
	return true
}

// stop marks the session as ended. Close must still follow.
func (s *Session) stop(why error) {
	s.mu.Lock()
	s.end(fmt.Errorf("session ended: %w", why))
	s.mu.Unlock()
}

// Close fails outstanding I/O and logs out, without flushing.
// It returns an error if the target did not confirm the logout on a path that was running.
func (s *Session) Close() error { return s.close() }

func (s *Session) logOut() error {
	s.stop(net.ErrClosed)
	s.changing.Lock()
	paths, disks := s.listPaths(), s.listDisks()
	s.changing.Unlock()
	failures := fanout.Map(len(paths), paths, (*path).logOut)
	for _, d := range disks {
		d.Close()
	}
	s.work.Wait()
	failures = append(failures, s.lease.Close())
	for _, service := range s.services {
		if service.claim != nil {
			failures = append(failures, service.claim.Close())
		}
	}
	return errors.Join(failures...)
}

// Done is closed when the session has been closed, or has recovered for too long and does not persist.
func (s *Session) Done() <-chan struct{} { return s.open.Done() }

// Err returns why the session has ended, or nil.
func (s *Session) Err() error {
	if state, why := s.State(); state == session.Ended {
		return why
	}
	return nil
}

// State returns the best state of the paths and, unless that is Running, the reason.
// After a takeover with writes in doubt, it is Paused until their fence can begin.
func (s *Session) State() (session.State, error) {
	if s.open.Err() != nil {
		return session.Ended, context.Cause(s.open)
	}
	best, why := s.lastActive().state()
	for _, p := range s.listPaths() {
		if state, reason := p.state(); state < best {
			best, why = state, reason
		}
	}
	if best == nexus.Running && s.fencing.Load() {
		return session.Paused, errFencing
	}
	return session.State(best), why
}

func (s *Session) lastActive() *path {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.paths[s.plan.Active]
}

func (s *Session) listPaths() []*path {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.paths
}

func (s *Session) runningPaths() (running []*path) {
	for _, p := range s.listPaths() {
		if p.runs() {
			running = append(running, p)
		}
	}
	return running
}

func (s *Session) listDisks() []*Disk {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.disks
}

// Nexus returns the session's paths and wanted LUNs as they are now.
func (s *Session) Nexus() *backend.Nexus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.plan.Clone()
}

// SetLUNs replaces the wanted LUNs. With none, all are wanted.
func (s *Session) SetLUNs(luns []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.plan.LUNs = luns
}

// AddPaths adds the paths and LUNs of another login to the same disks. The new paths log in by themselves.
func (s *Session) AddPaths(other *backend.Nexus) {
	s.changing.Lock()
	defer s.changing.Unlock()
	if s.open.Err() != nil {
		return
	}
	had := s.maxTransfer()
	s.mu.Lock()
	s.plan.Merge(other)
	added := s.growLocked()
	s.broadcastLocked()
	s.mu.Unlock()
	s.stopImmediateData()
	for _, p := range added {
		if p.MaxTransfer < had {
			s.log.Warn().Str("address", p.Address).Int("asked", p.MaxTransfer).Int("using", had).
				Msg("the session keeps its larger transfers; log out and in again to apply the limit of this path")
		}
		p.start(nexus.Start, errUntried)
		for _, d := range s.listDisks() {
			d.addPath(p)
		}
	}
}

// stopImmediateData is for the channels on adapters that logged in before the session had a second path.
// No other path can close them, so a write that carries its data could land at any later time.
func (s *Session) stopImmediateData() {
	paths := s.listPaths()
	for _, p := range paths {
		if n := p.nexus.Load(); n != nil && len(paths) > 1 && p.Adapter != "" {
			n.StopImmediateData()
		}
	}
}

// maxTransfer fits all paths, because a command may be repeated on any of them.
func (s *Session) maxTransfer() int {
	paths := s.listPaths()
	limit := paths[0].MaxTransfer
	for _, p := range paths {
		limit = min(limit, p.MaxTransfer)
	}
	return limit
}

// largestTransfer is what a disk may send, as it keeps its limit when a path with a lower one is added.
func (s *Session) largestTransfer() int { return s.listPaths()[0].MaxTransfer }

// broadcastLocked wakes the callers of await.
func (s *Session) broadcastLocked() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// await waits until a condition on the paths holds, and reports false if ctx or the session ends first.
func (s *Session) await(ctx context.Context, holds func() bool) bool {
	for {
		s.mu.Lock()
		changed := s.changed
		s.mu.Unlock()
		if holds() {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		case <-s.open.Done():
			return false
		}
	}
}

// loginPatience is our choice: the wait for a login that others need not wait for. A target answers long before.
const loginPatience = 2 * time.Second

// AwaitPaths waits a little for the paths that have yet to end their first login.
func (s *Session) AwaitPaths(ctx context.Context) {
	ctx, cancel := patienceWithin(ctx, loginPatience)
	defer cancel()
	s.await(ctx, s.allTried)
}

// patienceWithin limits a wait, which also leaves most of ctx's time to the caller.
func patienceWithin(ctx context.Context, patience time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/4)
	}
	return context.WithTimeout(ctx, patience)
}

func (s *Session) allTried() bool {
	for _, p := range s.listPaths() {
		if p.nexus.Load() != nil && p.condition().attempts == 0 && !p.drained() {
			return false
		}
	}
	return true
}
