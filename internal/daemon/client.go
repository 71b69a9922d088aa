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
	"syscall"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
)

// Client implements [attach.Resident].
type Client struct {
	Dir Dir
	// Settings is [config.Config.Settings].
	Settings []string
	// Log gets the service's events, in zerolog's JSON.
	Log io.Writer
	// Supervised waits for the service, where otherwise it is started.
	Supervised bool
	// ForRoot starts one that outlives the initramfs and every init's shutdown.
	ForRoot bool
}

var (
	errNotRunning = errors.New("the service is not running")
	errProtocol   = errors.New("cannot read the daemon's answer")
)

func (c Client) send(ctx context.Context, r request) (answer response, err error) {
	if c.Dir == "" {
		return answer, errNotRunning
	}
	conn, err := new(net.Dialer).DialContext(context.WithoutCancel(ctx), "unix", c.Dir.socket())
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ECONNREFUSED) {
		return answer, errNotRunning
	} else if errors.Is(err, syscall.EAGAIN) { // the socket's backlog is full
		return answer, c.errNoAnswer()
	} else if err != nil {
		return answer, err
	}
	defer conn.Close()
	r.Version, r.Settings, r.Network = protocolVersion, c.Settings, network()
	if deadline, ok := ctx.Deadline(); ok {
		r.Timeout = max(time.Until(deadline).Round(100*time.Millisecond), time.Until(deadline).Round(time.Millisecond), time.Millisecond)
	}
	answer, err = c.exchangeInTime(ctx, conn, r)
	if err != nil {
		return answer, err
	}
	for _, event := range answer.Log {
		_, _ = c.Log.Write(event)
	}
	return answer, nil
}

// exchangeInTime is exchange, but gives up when watch says so.
func (c Client) exchangeInTime(ctx context.Context, conn net.Conn, r request) (response, error) {
	answered, finish := context.WithCancel(context.WithoutCancel(ctx))
	gaveUp := make(chan error, 1)
	go func() {
		gaveUp <- c.watch(ctx, answered)
		_ = conn.Close() // which also cancels the request
	}()
	answer, err := exchange(conn, r)
	finish()
	reason := <-gaveUp
	switch {
	case err != nil && reason != nil:
		return answer, reason
	case errors.Is(err, errNotRunning) && ctx.Err() != nil: // there is no time to start another
		return answer, fmt.Errorf("the daemon has not answered: %w", context.Cause(ctx))
	}
	silent.Delete(c.Dir)
	return answer, err
}

// exchange sends a request and reads its answer.
// If the connection breaks, the error wraps errNotRunning, as every request may be repeated.
func exchange(conn net.Conn, r request) (response, error) {
	if err := json.NewEncoder(conn).Encode(r); err != nil {
		return response{}, fmt.Errorf("%w: %w", errNotRunning, err)
	}
	var answer response
	limited := &io.LimitedReader{R: conn, N: maxMessage}
	err := json.NewDecoder(limited).Decode(&answer)
	_, broken := errors.AsType[*net.OpError](err)
	switch {
	case err == nil:
		return answer, nil
	case limited.N == 0:
		err = fmt.Errorf("it has more than %d bytes", maxMessage)
	case broken || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return response{}, fmt.Errorf("%w: %w", errNotRunning, err)
	}
	return response{}, attach.Fail(attach.Failed, fmt.Errorf("%w: %w", errProtocol, err),
		"The daemon may be of another release. Stop it, and run `srpinit daemon`. The disks stay.")
}

// daemonIsBroken reports whether err comes from a daemon that runs and does not work.
// The caller must report that, where with any other error it can do without the daemon.
func daemonIsBroken(err error) bool {
	return errors.Is(err, errProtocol) || errors.Is(err, errNoAnswer)
}

// insist starts the service if need be.
func (c Client) insist(ctx context.Context, r request) (answer response, err error) {
	for range 3 { // one that is just leaving, or has just died
		if answer, err = c.send(ctx, r); !errors.Is(err, errNotRunning) {
			break
		}
		if err := c.Await(ctx); err != nil {
			return answer, err
		}
	}
	return answer, err
}

// Attach implements [attach.Resident].
func (c Client) Attach(ctx context.Context, targets []config.Target, o attach.Options, w attach.Wish) ([]attach.Attachment, []error) {
	if w.Frontend != attach.Socket && os.Geteuid() != 0 {
		err := errors.New("a block device needs root, and no socket is named")
		return nil, []error{attach.Fail(attach.BadInput, err, "Run it as root, or add --socket PATH.")}
	}
	if c.ForRoot || c.Dir.isApart() {
		var err error
		if targets, err = c.Dir.prepareApart(ctx, targets, w); err != nil {
			return nil, []error{err}
		}
	}
	answer, err := c.insist(ctx, request{Operation: opAttach, Targets: targets, Options: o, Wish: w})
	if err != nil {
		return nil, []error{err}
	}
	return answer.Attachments, decodeFailures(answer.Failures)
}

// Attached implements [attach.Resident]. Without a service, it reads what the last one has left.
func (c Client) Attached(ctx context.Context) (attachments []attach.Attachment, err error) {
	answer, err := c.send(ctx, request{Operation: opAttached})
	if !errors.Is(err, errNotRunning) {
		return answer.Attachments, cmp.Or(err, errors.Join(decodeFailures(answer.Failures)...))
	} else if c.Dir == "" {
		return nil, nil
	}
	records, err := c.Dir.load()
	for _, r := range records {
		attachments = append(attachments, r.attachment())
	}
	return attachments, err
}

// Discover implements [attach.Resident].
func (c Client) Discover(ctx context.Context, hosts []string) (units []attach.Unit) {
	answer, err := c.send(ctx, request{Operation: opDiscover, Hosts: hosts})
	if daemonIsBroken(err) {
		for _, host := range hosts {
			units = append(units, attach.Unit{Err: fmt.Errorf("discover %s: %w", host, err)})
		}
	}
	for _, u := range answer.Units {
		units = append(units, attach.Unit{Controllers: u.Controllers, Peer: u.Peer, Err: errors.Join(decodeFailures(u.Failures)...)})
	}
	return units
}

// Plan implements [attach.Resident].
func (c Client) Plan(ctx context.Context, targets []config.Target, o attach.Options) ([]*attach.Service, []error, bool) {
	answer, err := c.send(ctx, request{Operation: opPlan, Targets: targets, Options: o})
	if daemonIsBroken(err) {
		return nil, []error{err}, true
	}
	if answer.Plan == nil {
		return nil, nil, false
	}
	return answer.Plan.Services, decodeFailures(answer.Plan.Failures), true
}

// Probe implements [attach.Resident].
func (c Client) Probe(ctx context.Context, p attach.Path) (attach.Probe, bool) {
	answer, err := c.send(ctx, request{Operation: opProbe, Probed: p})
	if daemonIsBroken(err) {
		return attach.Probe{Failed: attach.StepLogin, Err: err}, true
	}
	if answer.Probe == nil {
		return attach.Probe{}, false
	}
	answer.Probe.Err = errors.Join(decodeFailures(answer.Probe.Failures)...)
	return answer.Probe.Probe, true
}

// one runs a request about one session.
func (c Client) one(ctx context.Context, r request) (a attach.Attachment, err error) {
	answer, err := c.insist(ctx, r)
	if len(answer.Attachments) > 0 {
		a = answer.Attachments[0]
	}
	return a, cmp.Or(err, errors.Join(decodeFailures(answer.Failures)...))
}

// Settle implements [attach.Resident].
func (c Client) Settle(ctx context.Context, path string) (attach.Attachment, error) {
	return c.one(ctx, request{Operation: opSettle, Path: path})
}

// Logout implements [attach.Resident].
func (c Client) Logout(ctx context.Context, path string, force bool) error {
	_, err := c.one(ctx, request{Operation: opLogout, Path: path, Force: force})
	return err
}

// Rescan implements [attach.Resident].
func (c Client) Rescan(ctx context.Context, path string, unused []string) (attach.Attachment, error) {
	return c.one(ctx, request{Operation: opRescan, Path: path, Unused: unused})
}
