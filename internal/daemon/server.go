// Package daemon is the process that runs srpinit's own sessions and presents their disks.
//
// [Run] takes over the sessions that its predecessor has recorded, and then answers requests on a control socket.
// When it stops or dies, the block devices stay, and their I/O waits for the next daemon. [Supervise] restarts it.
//
// Package api defines the requests and the records, package client sends requests,
// and package rundir holds the files that both ends use.
package daemon

import (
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
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/unixsock"
	"github.com/srpinit/srpinit/internal/localport"
)

// Config describes a service.
type Config struct {
	Dir     rundir.Dir
	Machine attach.Machine
	// Settings is [config.Config.Settings].
	Settings []string
	// OnDemand ends the service when it has had no session and no client for a moment.
	OnDemand bool
	// ForRoot says that [SuperviseRoot] has started it.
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
	cfg.Machine.Ports = new(localport.Shared)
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
			return cfg.Dir.ExplainFull(fmt.Errorf("%s: %w", step.name, err))
		}
	}
	cfg.Machine.Log.Info().Int("pid", os.Getpid()).Int("sessions", len(s.list())).Str("socket", cfg.Dir.Socket()).Msg("the service is ready")
	return s.serve(ctx, cfg.OnDemand)
}

func (s *server) steps(ctx context.Context, forRoot bool) []step {
	return []step{
		{"make the service's directory", func() (func(), error) {
			return nil, s.dir.Create()
		}},
		{"take the lock", func() (func(), error) {
			lock, err := s.dir.LockDaemon(forRoot)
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
			if s.listener, err = unixsock.Listen(ctx, s.dir.Socket()); err != nil {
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
	var r api.Request
	_ = conn.SetReadDeadline(time.Now().Add(requestTime))
	err := json.NewDecoder(io.LimitReader(conn, api.MaxMessage)).Decode(&r)
	_ = conn.SetReadDeadline(time.Time{})
	watcher.Go(func() {
		_, _ = io.Copy(io.Discard, conn)
		cancel()
	})
	var answer api.Response
	switch {
	case errors.Is(err, io.EOF): // a client that only looks whether we listen
		return
	case r.Version != api.ProtocolVersion:
		err = errcode.Wrap(errcode.Failed, fmt.Errorf("the running service speaks version %d of its protocol, and this srpinit version %d", api.ProtocolVersion, r.Version),
			fmt.Sprintf("Stop process %d and run `srpinit daemon`. The disks stay.", os.Getpid()))
	case err == nil && r.Network != convert.Network() && usesNetwork(r.Operation):
		err = errcode.Wrap(errcode.InUse, errors.New("the running service is in another network namespace"), "Start one for this namespace with --set run_dir=DIR.")
	case err == nil:
		answer = s.execute(ctx, &r)
		if leavesGarbage(r.Operation, answer) {
			s.trimmer.request()
		}
	}
	answer.Failures = append(answer.Failures, convert.EncodeFailures(err)...)
	_ = json.NewEncoder(conn).Encode(answer) // the client may have left
}

// usesNetwork reports whether an operation's addresses mean something only in the client's network namespace.
func usesNetwork(op api.Operation) bool {
	return op == api.OpAttach || op == api.OpDiscover || op == api.OpPlan || op == api.OpProbe
}

// leavesGarbage reports whether a request may have closed a session or a local port.
func leavesGarbage(op api.Operation, answer api.Response) bool {
	if op == api.OpAttach {
		reused := slices.ContainsFunc(answer.Attachments, func(a api.Attachment) bool { return a.Reused })
		return reused || len(answer.Failures) > 0
	}
	return op == api.OpLogout || usesNetwork(op)
}

func (s *server) execute(ctx context.Context, r *api.Request) (answer api.Response) {
	if r.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = errcode.WithTimeout(ctx, r.Timeout)
		defer cancel()
	}
	var log transcript
	var attached []attach.Attachment
	var failures []error
	switch r.Operation {
	case api.OpAttach:
		attached, failures = s.attach(ctx, r, &log)
	case api.OpAttached:
		for _, k := range s.list() {
			attached = append(attached, k.attachment())
		}
		attached = append(attached, s.strandedAttachments()...)
		failures = []error{s.takeOverFailure()}
	case api.OpDiscover, api.OpPlan, api.OpProbe:
		answer, failures = s.look(ctx, r, &log)
	case api.OpLogout:
		failures = s.logout(ctx, r.Name, r.Force)
	case api.OpSettle, api.OpRescan:
		failures = s.with(ctx, r.Name, func(k *kept) (failures []error) {
			if r.Operation == api.OpRescan {
				failures = k.rescan(ctx, r.Unused)
			} else {
				k.settle(ctx)
			}
			attached = []attach.Attachment{k.attachment()}
			return failures
		})
	default:
		failures = []error{fmt.Errorf("the running service has no operation %.64q", r.Operation)}
	}
	answer.Attachments = convert.Each(attached, convert.EncodeAttachment)
	answer.Failures, answer.Log = convert.EncodeFailures(failures...), log.take()
	return answer
}

// look lends the service's ports to a client that changes nothing.
func (s *server) look(ctx context.Context, r *api.Request, log io.Writer) (answer api.Response, _ []error) {
	h, _, err := s.host(r.Settings, log)
	if err != nil {
		return answer, []error{err}
	}
	defer h.Close()
	switch r.Operation {
	case api.OpPlan:
		services, failures := h.Plan(ctx, r.Targets, convert.DecodeOptions(r.Options))
		answer.Plan = &api.Plan{Nexuses: convert.Each(services, convert.EncodeNexus), Failures: convert.EncodeFailures(failures...)}
	case api.OpProbe:
		found := h.Probe(ctx, convert.DecodePath(r.Probed))
		answer.Probe = new(convert.EncodeProbe(found))
	default:
		for _, u := range h.Discover(ctx, r.Hosts) {
			answer.Units = append(answer.Units, convert.EncodeUnit(u))
		}
	}
	return answer, nil
}
