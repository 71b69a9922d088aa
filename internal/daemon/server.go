package daemon

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/linux/unixsock"
)

// Config describes a service.
type Config struct {
	Dir     Dir
	Machine attach.Machine
	// Settings is [config.Config.Settings].
	Settings []string
	// OnDemand ends the service when it has had no session and no client for a moment.
	OnDemand bool
	// ForRoot says that [Dir.SuperviseRoot] has started it.
	ForRoot bool
}

// Our choices.
const (
	idleTime    = time.Second
	requestTime = 10 * time.Second // for a client to send its request
)

type server struct {
	registry
	listener net.Listener
	trimmer  trimmer
	clients  atomic.Int64
	lastUsed atomic.Int64 // as a duration since started
	started  time.Time
}

// step is a part of the start-up, and how to undo it.
type step struct {
	name string
	do   func() (undo func(), err error)
}

// Run serves until ctx ends. The disks stay, and their I/O waits for a successor.
func Run(ctx context.Context, cfg Config) error {
	cfg.Machine.Ports = new(attach.Ports)
	byID := newLinks(cfg.Machine.Root)
	s := &server{started: time.Now(), trimmer: newTrimmer(), registry: registry{
		dir: cfg.Dir, machine: cfg.Machine, settings: cfg.Settings, names: make(map[string]naming), busy: make(map[string]chan struct{}),
		stranded: make(map[string]strandedSession),
		frontends: map[attach.Frontend]frontend{
			attach.Ublk:   devices{byID, openUblk},
			attach.NBD:    devices{byID, openNBD},
			attach.Socket: &sockets{log: cfg.Machine.Log, servers: make(map[string]*socketServer)},
		},
	}}
	for _, step := range s.steps(ctx, cfg.ForRoot) {
		undo, err := step.do()
		if undo != nil {
			defer undo()
		}
		if err != nil {
			return cfg.Dir.explainFull(fmt.Errorf("%s: %w", step.name, err))
		}
	}
	cfg.Machine.Log.Info().Int("pid", os.Getpid()).Int("sessions", len(s.list())).Str("socket", cfg.Dir.socket()).Msg("the service is ready")
	return s.serve(ctx, cfg.OnDemand)
}

func (s *server) steps(ctx context.Context, forRoot bool) []step {
	return []step{
		{"make the service's directory", func() (func(), error) {
			return nil, cmp.Or(os.MkdirAll(string(s.dir), 0o755), os.MkdirAll(s.dir.sessions(), 0o700))
		}},
		{"take the lock", func() (func(), error) {
			lock, err := s.dir.acquire(forRoot)
			if err != nil {
				return nil, err
			}
			return func() { _ = lock.Close() }, nil
		}},
		{"take sessions over", func() (func(), error) {
			s.takeOverAll(ctx)
			return func() { leave(s.list()) }, nil
		}},
		{"listen", func() (undo func(), err error) {
			if s.listener, err = unixsock.Listen(ctx, s.dir.socket()); err != nil {
				return nil, err
			}
			return func() { _ = s.listener.Close() }, nil
		}},
		{"tell systemd", func() (func(), error) {
			_, err := sd.SdNotify(false, sd.SdNotifyReady)
			return nil, err
		}},
	}
}

func (s *server) serve(ctx context.Context, onDemand bool) error {
	ctx, stop := context.WithCancel(ctx)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	clients.Go(func() { s.trimmer.run(ctx) })
	clients.Go(func() {
		s.awaitEnd(ctx, onDemand)
		stop()
		_ = s.listener.Close()
		if n := len(s.list()); n > 0 {
			s.machine.Log.Warn().Int("sessions", n).Msg("stopping; the disks stay, and their I/O waits for the next service")
			leave(s.list()) // which also frees the operations that wait for a path
		}
	})
	for {
		conn, err := s.listener.Accept()
		if ctx.Err() != nil {
			if err == nil {
				_ = conn.Close()
			}
			return nil
		} else if err != nil { // such as a lack of descriptors, which must not take the disks down
			s.machine.Log.Error().Err(err).Msg("cannot accept a client")
			time.Sleep(time.Second)
			continue
		}
		s.clients.Add(1)
		clients.Go(func() {
			defer s.clients.Add(-1)
			s.answer(ctx, conn)
			s.lastUsed.Store(int64(time.Since(s.started)))
		})
	}
}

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
			if s.clients.Load() == 0 && len(s.list()) == 0 && time.Since(s.started)-time.Duration(s.lastUsed.Load()) >= idleTime {
				return
			}
		}
	}
}

func (s *server) answer(ctx context.Context, conn net.Conn) {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer conn.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now().Add(time.Second)) })()
	var r request
	_ = conn.SetReadDeadline(time.Now().Add(requestTime))
	err := json.NewDecoder(io.LimitReader(conn, maxMessage)).Decode(&r)
	_ = conn.SetReadDeadline(time.Time{})
	watcher.Go(func() {
		_, _ = io.Copy(io.Discard, conn)
		cancel()
	})
	var answer response
	switch {
	case errors.Is(err, io.EOF): // a client that only looks whether we listen
		return
	case r.Version != protocolVersion:
		err = attach.Fail(attach.Failed, fmt.Errorf("the running service speaks version %d of its protocol, and this srpinit version %d", protocolVersion, r.Version),
			fmt.Sprintf("Stop process %d and run `srpinit daemon`. The disks stay.", os.Getpid()))
	case err == nil && r.Network != network() && r.Operation.usesNetwork():
		err = attach.Fail(attach.InUse, errors.New("the running service is in another network namespace"), "Start one for this namespace with --set run_dir=DIR.")
	case err == nil:
		answer = s.execute(ctx, &r)
		if leavesGarbage(r.Operation, answer) {
			s.trimmer.request()
		}
	}
	answer.Failures = append(answer.Failures, encodeFailures(err)...)
	_ = json.NewEncoder(conn).Encode(answer) // the client may have left
}

// leavesGarbage reports whether a request may have closed a session or a local port.
func leavesGarbage(op operation, answer response) bool {
	if op == opAttach {
		reused := slices.ContainsFunc(answer.Attachments, func(a attach.Attachment) bool { return a.Reused })
		return reused || len(answer.Failures) > 0
	}
	return op == opLogout || op.usesNetwork()
}

func (s *server) execute(ctx context.Context, r *request) (answer response) {
	if r.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = attach.WithTimeout(ctx, r.Timeout)
		defer cancel()
	}
	var log transcript
	var failures []error
	switch r.Operation {
	case opAttach:
		answer.Attachments, failures = s.attach(ctx, r, &log)
	case opAttached:
		for _, k := range s.list() {
			answer.Attachments = append(answer.Attachments, k.attachment())
		}
		answer.Attachments = append(answer.Attachments, s.strandedAttachments()...)
		failures = []error{s.takeOverFailure()}
	case opDiscover, opPlan, opProbe:
		answer, failures = s.look(ctx, r, &log)
	case opLogout:
		failures = s.logout(ctx, r.Path, r.Force)
	case opSettle, opRescan:
		failures = s.with(ctx, r.Path, func(k *kept) (failures []error) {
			if r.Operation == opRescan {
				failures = k.rescan(ctx, r.Unused)
			} else {
				k.settle(ctx)
			}
			answer.Attachments = []attach.Attachment{k.attachment()}
			return failures
		})
	default:
		failures = []error{fmt.Errorf("the running service has no operation %.64q", r.Operation)}
	}
	answer.Failures, answer.Log = encodeFailures(failures...), log.take()
	return answer
}

// look lends the service's ports to a client that changes nothing.
func (s *server) look(ctx context.Context, r *request, log io.Writer) (answer response, _ []error) {
	h, _, err := s.host(r.Settings, log)
	if err != nil {
		return answer, []error{err}
	}
	defer h.Close()
	switch r.Operation {
	case opPlan:
		services, failures := h.Plan(ctx, r.Targets, r.Options)
		answer.Plan = &plan{services, encodeFailures(failures...)}
	case opProbe:
		found := h.Probe(ctx, r.Probed)
		answer.Probe = &probe{found, encodeFailures(found.Err)}
	default:
		for _, u := range h.Discover(ctx, r.Hosts) {
			answer.Units = append(answer.Units, unit{u.Controllers, u.Peer, encodeFailures(u.Err)})
		}
	}
	return answer, nil
}
