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
	"strings"
	"sync"
	"time"

	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Our choices.
const (
	// requestTime is how long a client has to send its request.
	requestTime = 10 * time.Second
	// lastAnswerTime is how long a request has to be answered once it is cancelled, or the daemon stops.
	lastAnswerTime = time.Second
)

// serveClient answers the one request of a connection, and cancels it if the client hangs up.
func (s *server) serveClient(ctx context.Context, conn net.Conn) {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer conn.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now().Add(lastAnswerTime)) })
	defer stop()

	r, err := readRequest(conn)
	if errors.Is(err, io.EOF) { // the client only wanted to know that the daemon listens
		return
	}
	watcher.Go(func() {
		_, _ = io.Copy(io.Discard, conn)
		cancel()
	})
	answer := api.Response{Failures: convert.EncodeFailures(err)}
	if err == nil {
		s.executing.Add(1)
		answer = s.execute(ctx, r)
		alone := s.executing.Add(-1) == 0
		if leavesGarbage(r.Operation, answer) {
			s.trimmer.request()
		}
		if s.onDemand && alone && len(s.list()) == 0 && ctx.Err() == nil && needsOtherDaemon(r.Operation, answer) {
			s.unfit.Store(true)
			s.quit()                                 // before the answer, so that the user's next command does not find it
			_ = json.NewEncoder(conn).Encode(answer) // the client may have left
			return
		}
	}
	if ctx.Err() != nil && (s.unfit.Load() || s.givesWay()) {
		return // so the client repeats the request to the successor
	}
	_ = json.NewEncoder(conn).Encode(answer) // the client may have left
}

// readRequest returns a request that this daemon can run, or io.EOF if the client has sent nothing.
func readRequest(conn net.Conn) (*api.Request, error) {
	r := new(api.Request)
	_ = conn.SetReadDeadline(time.Now().Add(requestTime))
	err := json.NewDecoder(io.LimitReader(conn, api.MaxMessage)).Decode(r)
	_ = conn.SetReadDeadline(time.Time{})
	switch {
	case errors.Is(err, io.EOF):
		return nil, err
	case r.Version != api.ProtocolVersion: // which also explains a field that could not be decoded
		err = fmt.Errorf("the running daemon speaks version %d of its protocol, and this srpinit version %d",
			api.ProtocolVersion, r.Version)
		hint := fmt.Sprintf("Stop process %d and run `srpinit daemon`. The disks stay.", os.Getpid())
		return nil, errcode.Wrap(errcode.Failed, err, hint)
	case err != nil:
		return nil, fmt.Errorf("read the request: %w", err)
	case usesNetwork(r.Operation) && r.Network != convert.Network():
		err = errors.New("the running daemon is in another network namespace")
		return nil, errcode.Wrap(errcode.InUse, err, "Start one for this namespace with --set run_dir=DIR.")
	}
	return r, nil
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

// needsOtherDaemon reports whether a login has failed because of this process's build, or its memlock limit.
func needsOtherDaemon(op api.Operation, answer api.Response) bool {
	return op == api.OpAttach && slices.ContainsFunc(answer.Failures, func(f api.Failure) bool {
		return strings.Contains(f.Hint, errcode.GetVerbs) || strings.Contains(f.Hint, errcode.NewMemlock)
	})
}

// execute runs a request within its timeout.
func (s *server) execute(ctx context.Context, r *api.Request) api.Response {
	if r.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = errcode.WithTimeout(ctx, r.Timeout)
		defer cancel()
	}
	var log transcript
	var answer api.Response
	switch r.Operation {
	case api.OpAttach:
		answer = respond(s.attach(ctx, r, &log))
	case api.OpAttached:
		if r.Check {
			s.checkAll(ctx, !r.NoProbes)
		}
		answer = respond(s.attachments(), []error{s.takeOverFailure()})
	case api.OpDiscover, api.OpPlan, api.OpProbe:
		answer = s.inspect(ctx, r, &log)
	case api.OpDrain:
		answer = s.drain(ctx, r)
	case api.OpRecall:
		answer = s.recallNow(ctx, r)
	case api.OpReservation:
		answer = s.runReservation(ctx, r)
	case api.OpLogout:
		answer = respondError(s.logout(ctx, r.Name, r.Force))
	case api.OpSettle, api.OpRescan, api.OpRetire, api.OpLimit, api.OpPrune, api.OpForget:
		answer = s.refresh(ctx, r)
	default:
		answer = respondError(fmt.Errorf("the running daemon has no operation %.64q", r.Operation))
	}
	answer.Log, answer.Verbs = log.take(), verbs.Built || s.env.NewDialer != nil || s.env.NoVerbs != nil
	return answer
}

// respond returns a response with sessions, and with those failures that are not nil.
func respond(attachments []backend.Attachment, failures []error) api.Response {
	return api.Response{
		Attachments: convert.Each(attachments, convert.EncodeAttachment),
		Failures:    convert.EncodeFailures(failures...),
	}
}

func respondError(err error) api.Response { return respond(nil, []error{err}) }

// refresh runs a request about a session's disks, and describes the session as it then is.
func (s *server) refresh(ctx context.Context, r *api.Request) api.Response {
	m, unlock, err := s.lockSession(ctx, r.Name)
	if err != nil {
		return respondError(err)
	}
	defer unlock()
	var failures []error
	switch r.Operation {
	case api.OpRescan:
		failures = m.rescan(ctx, r.Unused)
	case api.OpRetire:
		failures = m.retire(ctx, r)
	case api.OpLimit:
		failures = m.limit(ctx, r)
	case api.OpPrune:
		failures = m.prune(ctx, r)
	case api.OpForget:
		m.StopAwaiting(r.Port)
		m.log.Info().Str("address", r.Port).Msg("a silent address is no longer awaited")
		failures = []error{m.save()}
	default:
		m.settle(ctx)
		m.checkBriefly(ctx) // so that the client flushes no LUN that has gone
	}
	return respond([]backend.Attachment{m.attachment()}, failures)
}

// inspect runs a request that changes nothing. The client cannot run it, as the daemon may hold the local port.
func (s *server) inspect(ctx context.Context, r *api.Request, log io.Writer) api.Response {
	host, _, err := s.newInitiator(r.Settings, log)
	if err != nil {
		return respondError(err)
	}
	defer host.Close()
	switch r.Operation {
	case api.OpPlan:
		nexuses, failures := host.Plan(ctx, r.Targets, convert.DecodeOptions(r.Options))
		plan := api.Plan{Nexuses: convert.Each(nexuses, convert.EncodeNexus), Failures: convert.EncodeFailures(failures...)}
		return api.Response{Plan: &plan}
	case api.OpProbe:
		found := probe.Run(ctx, host.Backend, convert.DecodePath(r.Probed))
		return api.Response{Probe: new(convert.EncodeProbe(found))}
	default:
		units := fanout.Map(resolve.ParallelHosts, r.Hosts, func(name string) resolve.Unit {
			return host.resolver.Discover(ctx, name)
		})
		return api.Response{Units: convert.Each(units, convert.EncodeUnit)}
	}
}
