package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/rs/zerolog"
	"golang.org/x/sync/semaphore"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// registry is the daemon's sessions.
type registry struct {
	dir       rundir.Dir
	env       localport.Env
	checkIDs  func(backend.Path) error
	log       zerolog.Logger
	settings  []string // the daemon's own tunables
	frontends map[backend.Frontend]frontend
	// unreadable says why some records could not be read at the start.
	unreadable error

	mu       sync.Mutex
	sessions []*managedSession
	stranded map[string]strandedSession // by name
	names    map[string]exportNames     // by name, for all sessions and for logins in progress
	locks    map[string]chan struct{}   // by a nexus's key; each is closed when it is unlocked
}

// exportNames decides the names that a session's exports have on its socket.
type exportNames struct {
	socket, prefix string
	// bare says that the exports also go by their LUN numbers alone.
	bare bool
}

func newRegistry(cfg Config) *registry {
	cfg.Env.Shared = new(localport.Shared)
	if cfg.ForRoot {
		cfg.Env.NoVerbs = errcode.Wrap(errcode.BadInput, errors.New("the daemon of the root file system never uses verbs"),
			"For a userspace session on an RDMA adapter, start another daemon with srpinit-verbs and --set run_dir=DIR.")
	}
	byID := newLinks(cfg.Env.Root, cfg.Env.Log)
	return &registry{
		dir:      cfg.Dir,
		env:      cfg.Env,
		checkIDs: cfg.CheckIDs,
		log:      cfg.Env.Log,
		settings: cfg.Settings,
		frontends: map[backend.Frontend]frontend{
			backend.Ublk:   deviceFrontend{byID, openUblk},
			backend.NBD:    deviceFrontend{byID, openNBD},
			backend.Socket: newSocketFrontend(cfg.Env.Log),
		},
		stranded: make(map[string]strandedSession),
		names:    make(map[string]exportNames),
		locks:    make(map[string]chan struct{}),
	}
}

// initiator is the userspace backend with the tunables of one request.
type initiator struct {
	*user.Backend
	resolver *resolve.Resolver
	ports    *localport.Ports
}

// Close releases the local ports that no session uses.
func (i *initiator) Close() error { return i.ports.Close() }

// newInitiator returns the backend with a client's tunables. It logs to log, or to the daemon's log if that is nil.
func (r *registry) newInitiator(settings []string, log io.Writer) (*initiator, config.Config, error) {
	const noRules = "rules=" // a request carries its own
	cfg, err := config.Load(config.Sources{Set: slices.Concat(r.settings, settings, []string{noRules})})
	if err != nil {
		return nil, cfg, errcode.Wrap(errcode.BadInput, err, "")
	}
	env := r.env
	if log != nil {
		env.Log = zerolog.New(log).Level(cfg.LogLevel).With().Timestamp().Logger()
	}
	recovering := user.Recovering(cfg)
	ports, err := localport.New(recovering, env)
	if err != nil {
		return nil, cfg, err
	}
	b := user.New(recovering, ports, env.Log)
	b.CheckIDs, b.Drains = r.checkIDs, resolve.DrainsIn(string(r.dir))
	b.Live = r.livePaths
	b.Attached = func(key string) *user.Session {
		if m := r.byKey(key); m != nil {
			return m.Session
		}
		return nil
	}
	return &initiator{Backend: b, resolver: resolve.New(recovering, ports, env.Log), ports: ports}, cfg, nil
}

func (r *registry) list() []*managedSession {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.sessions)
}

// livePaths returns the paths of all sessions, and of those that it could not take over.
func (r *registry) livePaths() (paths []backend.Path) {
	for _, m := range r.list() {
		paths = append(paths, m.Nexus().Paths...)
	}
	for _, s := range r.listStranded() {
		paths = append(paths, convert.DecodeNexus(s.record.Nexus).Paths...)
	}
	return paths
}

// attachments describes the sessions.
func (r *registry) attachments() (attachments []backend.Attachment) {
	for _, m := range r.list() {
		attachments = append(attachments, m.attachment())
	}
	return append(attachments, r.strandedAttachments()...)
}

// byName returns the session that has a name, such as srp0, or nil.
func (r *registry) byName(name string) *managedSession {
	for _, m := range r.list() {
		if m.record.Name == name {
			return m
		}
	}
	return nil
}

// byKey returns the session that a login with a nexus's key would evict, or nil.
func (r *registry) byKey(key string) *managedSession {
	for _, m := range r.list() {
		if m.Nexus().HasKey(key) {
			return m
		}
	}
	return nil
}

// lockKey waits until no other request works on the nexus that has a key, and keeps others out until unlock.
func (r *registry) lockKey(ctx context.Context, key string) (unlock func(), err error) {
	for {
		unlocked, ok := r.tryLockKey(key)
		if ok {
			return func() { r.unlockKey(key) }, nil
		}
		select {
		case <-unlocked:
		case <-ctx.Done():
			err := fmt.Errorf("wait for another command on this session: %w", context.Cause(ctx))
			return nil, errcode.Wrap(errcode.TimedOut, err, "`srpinit status` shows whether its path is down.")
		}
	}
}

// tryLockKey locks a key, or else returns a channel that is closed when its owner unlocks it.
func (r *registry) tryLockKey(key string) (unlocked <-chan struct{}, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if other := r.locks[key]; other != nil {
		return other, false
	}
	r.locks[key] = make(chan struct{})
	return nil, true
}

func (r *registry) unlockKey(key string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.locks[key])
	delete(r.locks, key)
}

// lockSession returns the session that has a name, and keeps other requests from it until unlock.
func (r *registry) lockSession(ctx context.Context, name string) (m *managedSession, unlock func(), err error) {
	if err := r.retryTakeOverOf(ctx, name); err != nil {
		return nil, nil, err
	}
	m = r.byName(name)
	if m == nil {
		return nil, nil, r.explainAbsent(name)
	}
	unlock, err = r.lockKey(ctx, m.Nexus().Key())
	if err != nil {
		return nil, nil, err
	}
	if r.byName(name) != m { // the request before this one has logged it out
		unlock()
		return nil, nil, errNotAttached(name)
	}
	return m, unlock, nil
}

// reserve returns a session that is yet to log in, and reserves its names until drop.
// A record without a name is that of a new session, which gets the first free one.
func (r *registry) reserve(rec api.Record, nexus *backend.Nexus, cfg config.Config) *managedSession {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec.Name == "" {
		rec.Name = r.freeNameLocked()
		r.avoidExportNamesLocked(rec.Socket, nexus)
	}
	r.names[rec.Name] = exportNames{socket: rec.Socket, prefix: nexus.Name, bare: nexus.First}
	retired, pruned, former := rec.Retired, rec.Pruned, rec.Removed
	rec.Nexus, rec.Disks, rec.LinuxWWIDs, rec.Retired, rec.Pruned, rec.Removed = nil, nil, nil, nil, nil, nil
	return &managedSession{
		dir:      r.dir,
		cfg:      cfg,
		record:   rec,
		retired:  retired,
		pruned:   pruned,
		former:   former,
		recall:   r.recall,
		checking: semaphore.NewWeighted(1),
		frontend: r.frontends[backend.Frontend(rec.Frontend)],
		pool:     bufpool.NewBounded(cfg.Service.Buffers),
		log:      r.log.With().Str("path", rec.Name).Logger(),
	}
}

func (r *registry) freeNameLocked() string {
	for n := 0; ; n++ {
		name := fmt.Sprint("srp", n)
		_, reserved := r.names[name]
		if !reserved && !r.dir.HasRecord(name) {
			return name
		}
	}
}

// avoidExportNames takes from a nexus the export names that a session has on the same socket.
// The nexus never gets them back, so that no name ever leads to another disk.
func (r *registry) avoidExportNames(socket string, nexus *backend.Nexus) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.avoidExportNamesLocked(socket, nexus)
}

func (r *registry) avoidExportNamesLocked(socket string, nexus *backend.Nexus) {
	if socket == "" {
		return
	}
	var taken []string
	for _, other := range r.names {
		if other.socket == socket {
			nexus.First = nexus.First && !other.bare
			taken = append(taken, other.prefix)
		}
	}
	for _, m := range r.sessions {
		if m.record.Socket == socket {
			taken = slices.AppendSeq(taken, maps.Values(m.Nexus().JoinedNames))
		}
	}
	if slices.Contains(taken, nexus.Name) {
		nexus.Name = nexus.Key()
	}
	for key, name := range nexus.JoinedNames {
		if slices.Contains(taken, name) {
			nexus.JoinedNames[key] = key
		}
	}
}

// add makes a reserved session visible to requests.
func (r *registry) add(m *managedSession) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sessions = append(r.sessions, m)
}

// drop forgets a session, and frees its names.
func (r *registry) drop(m *managedSession) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.names, m.record.Name)
	r.sessions = slices.DeleteFunc(r.sessions, func(other *managedSession) bool { return other == m })
}

// errNotAttached shortens a name that a client has sent.
func errNotAttached(name string) error { return backend.NotAttached(fmt.Sprintf("%.64s", name)) }
