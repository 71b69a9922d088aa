// Package daemon is the process that runs srpinit's own sessions and presents their disks.
//
// [Run] takes over the sessions that its predecessor has recorded, and then answers requests on a control socket.
// When it stops or dies, the block devices stay, and their I/O waits for the next daemon. [Supervise] restarts it.
//
// Package api defines the requests and the records, package client sends requests,
// and package rundir holds the files that both ends use.
package daemon

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/linux/unixsock"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Config describes a daemon.
type Config struct {
	Dir rundir.Dir
	// Env gives the local ports and the daemon's log.
	Env localport.Env
	// CheckIDs is [user.Backend.CheckIDs].
	CheckIDs func(backend.Path) error
	// Settings is the daemon's own tunables, each as KEY=VALUE. Those of a request override them.
	Settings []string
	// OnDemand ends the daemon when it has had no session and no client for a moment.
	OnDemand bool
	// ForRoot says that [SuperviseRoot] has started it.
	ForRoot bool
	// FollowPeriod is how often it asks the targets about their LUNs. Zero takes the default.
	FollowPeriod time.Duration
}

// Our choices.
const (
	// idleTime is how long a daemon that was started on demand stays without work.
	idleTime = time.Second
	// acceptPause follows a failed Accept.
	acceptPause = time.Second
)

// server answers requests on the control socket.
type server struct {
	*registry
	trimmer trimmer
	// onDemand is [Config.OnDemand].
	onDemand bool
	// quit closes the control socket, and ends serve.
	quit func()

	started   time.Time
	clients   atomic.Int64 // that are connected
	executing atomic.Int64 // requests
	unfit     atomic.Bool  // it has quit, so that another build or limit can serve the next request
	lastUsed  atomic.Int64 // when the last one left, as a duration since started
}

// Run serves until ctx ends. The disks stay, and their I/O waits for a successor.
func Run(ctx context.Context, cfg Config) error {
	failed := func(step string, err error) error { return cfg.Dir.ExplainFull(fmt.Errorf("%s: %w", step, err)) }
	if err := cfg.Dir.Create(); err != nil {
		return failed("make the daemon's directory", err)
	}
	lock, err := cfg.Dir.LockDaemon(cfg.ForRoot)
	if err != nil {
		return failed("take the lock", err)
	}
	defer lock.Close()

	s := &server{registry: newRegistry(cfg), trimmer: newTrimmer(), onDemand: cfg.OnDemand, started: time.Now()}
	s.takeOverAll(ctx)
	// This covers a failed start, and a login that ends while the daemon stops.
	defer func() { handOff(s.list()) }()

	listener, err := unixsock.Listen(ctx, cfg.Dir.Socket())
	if err != nil {
		return failed("listen", err)
	}
	defer listener.Close()
	if _, err := sd.SdNotify(false, sd.SdNotifyReady); err != nil {
		return failed("tell systemd", err)
	}
	s.log.Info().Int("pid", os.Getpid()).Int("sessions", len(s.list())).Str("socket", cfg.Dir.Socket()).
		Msg("the daemon is ready")
	s.serve(ctx, listener, cfg)
	return nil
}

// serve accepts clients until it is time to stop. It then hands the sessions off, and waits for the clients.
func (s *server) serve(ctx context.Context, listener net.Listener, cfg Config) {
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	s.quit = func() {
		stop()
		_ = listener.Close() // which ends the Accept below
	}
	running.Go(func() { s.trimmer.run(ctx) })
	running.Go(func() { s.followAll(ctx, cmp.Or(cfg.FollowPeriod, defaultFollowPeriod)) })
	running.Go(func() {
		s.awaitEnd(ctx, cfg.OnDemand)
		s.quit()
		if sessions := s.list(); len(sessions) > 0 {
			s.log.Warn().Int("sessions", len(sessions)).
				Msg("stopping; the disks stay, and their I/O waits for the next daemon")
			handOff(sessions) // which also frees the requests that wait for a path
		}
	})
	for {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			if err == nil {
				_ = conn.Close()
			}
			return
		}
		if err != nil { // such as a lack of descriptors, which must not take the disks down
			s.log.Error().Err(err).Msg("cannot accept a client")
			ctxtime.Sleep(ctx, acceptPause)
			continue
		}
		s.clients.Add(1)
		running.Go(func() {
			defer s.clients.Add(-1)
			s.serveClient(ctx, conn)
			s.lastUsed.Store(int64(time.Since(s.started)))
		})
	}
}

// awaitEnd returns when ctx ends or, with onDemand, when the daemon is idle.
func (s *server) awaitEnd(ctx context.Context, onDemand bool) {
	var tick <-chan time.Time
	if onDemand {
		tick = time.Tick(idleTime)
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick:
			if s.isIdle() {
				return
			}
		}
	}
}

// isIdle reports whether the daemon has no session, and has had no client for idleTime.
func (s *server) isIdle() bool {
	if s.clients.Load() > 0 || len(s.list()) > 0 {
		return false
	}
	lastUsed := s.started.Add(time.Duration(s.lastUsed.Load()))
	return time.Since(lastUsed) >= idleTime
}
