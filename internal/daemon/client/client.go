// Package client calls the daemon through its control socket, and starts it when a call needs one.
// [Backend] offers the daemon's sessions as a backend.
package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Client makes the calls of the daemon's protocol. It holds no connection, and is safe for concurrent use.
// The zero value finds no daemon.
type Client struct {
	Dir rundir.Dir
	// Settings is [config.Config.Settings].
	Settings []string
	// Log gets the daemon's events for each call, in zerolog's JSON.
	Log io.Writer
	// Supervised makes a call wait for the daemon, where otherwise it starts one.
	Supervised bool
	// ForRoot starts an isolated daemon, which outlives the initramfs and every init's shutdown.
	ForRoot bool
}

// Attach logs in to the targets, and starts the daemon if need be.
func (c Client) Attach(
	ctx context.Context, targets []config.Target, o resolve.Options, how backend.AttachOptions,
) ([]backend.Attachment, []error) {
	if how.Frontend != backend.Socket && os.Geteuid() != 0 {
		err := errors.New("a block device needs root, and no socket is named")
		return nil, []error{errcode.Wrap(errcode.BadInput, err, "Run it as root, or add --socket PATH.")}
	}
	if c.ForRoot || c.Dir.IsIsolated() {
		resolved, err := prepareIsolated(ctx, targets, how)
		if err != nil {
			return nil, []error{err}
		}
		targets = resolved
	}
	answer, err := c.callOrStart(ctx, api.Request{
		Operation: api.OpAttach, Targets: targets,
		Options: convert.EncodeOptions(o), AttachOptions: convert.EncodeAttachOptions(how),
	})
	if err != nil {
		return nil, []error{err}
	}
	return convert.Each(answer.Attachments, convert.DecodeAttachment), convert.DecodeFailures(answer.Failures)
}

// List lists the daemon's sessions. Without a daemon, it reads the records that the last one has left.
func (c Client) List(ctx context.Context) ([]backend.Attachment, error) { return c.list(ctx, false) }

// Checked is List after the daemon has briefly asked the targets about their LUNs and paths.
func (c Client) Checked(ctx context.Context) ([]backend.Attachment, error) { return c.list(ctx, true) }

type recentProbesKey struct{}

// WithRecentProbes returns a context in which [Client.Checked] makes no trial login, and reports what the daemon's own
// last probes have found. It is for frequent callers, as a target logs each login.
func WithRecentProbes(ctx context.Context) context.Context {
	return context.WithValue(ctx, recentProbesKey{}, true)
}

func (c Client) list(ctx context.Context, check bool) ([]backend.Attachment, error) {
	noProbes := ctx.Value(recentProbesKey{}) != nil
	answer, err := c.call(ctx, api.Request{Operation: api.OpAttached, Check: check, NoProbes: noProbes})
	if errors.Is(err, errNotRunning) {
		return c.stopped()
	}
	if err != nil {
		return nil, err
	}
	attached := convert.Each(answer.Attachments, convert.DecodeAttachment)
	for i := range attached {
		completeOldListing(&attached[i], check)
	}
	return attached, joinFailures(answer)
}

// stopped describes the recorded sessions.
func (c Client) stopped() ([]backend.Attachment, error) {
	if c.Dir == "" {
		return nil, nil
	}
	const reason = "the daemon is not running; `srpinit daemon`, login, rescan or logout starts it"
	var attachments []backend.Attachment
	records, err := c.Dir.Records()
	for _, r := range records {
		attachments = append(attachments, rundir.Describe(r, reason))
	}
	return attachments, err
}

// Recorded returns the sessions that have records, and does not call the daemon.
// It leaves out what cannot be read, and its states mean nothing.
func (c Client) Recorded() []backend.Attachment {
	attachments, _ := c.stopped()
	return attachments
}

// Discover asks hosts for their SRP services through the daemon's ports. It returns nil if there is no daemon.
func (c Client) Discover(ctx context.Context, hosts []string) []resolve.Unit {
	answer, err := c.call(ctx, api.Request{Operation: api.OpDiscover, Hosts: hosts})
	if daemonIsBroken(err) {
		return convert.Each(hosts, func(host string) resolve.Unit {
			return resolve.Unit{Err: fmt.Errorf("discover %s: %w", host, err)}
		})
	}
	return convert.Each(answer.Units, convert.DecodeUnit)
}

// Plan has the daemon resolve targets to paths. ok is false if the caller must do that itself.
func (c Client) Plan(
	ctx context.Context, targets []config.Target, o resolve.Options,
) (nexuses []*backend.Nexus, failures []error, ok bool) {
	answer, err := c.call(ctx, api.Request{Operation: api.OpPlan, Targets: targets, Options: convert.EncodeOptions(o)})
	if daemonIsBroken(err) {
		return nil, []error{err}, true
	}
	if answer.Plan == nil {
		return nil, nil, false
	}
	return convert.Each(answer.Plan.Nexuses, convert.DecodeNexus), convert.DecodeFailures(answer.Plan.Failures), true
}

// Probe has the daemon try a login on p. ok is false if the caller must do that itself.
func (c Client) Probe(ctx context.Context, p backend.Path) (found probe.Result, ok bool) {
	answer, err := c.call(ctx, api.Request{Operation: api.OpProbe, Probed: convert.EncodePath(p)})
	if daemonIsBroken(err) {
		return probe.Result{Failed: probe.StepLogin, Err: err}, true
	}
	if answer.Probe == nil {
		return probe.Result{}, false
	}
	return convert.DecodeProbe(*answer.Probe), true
}

// Settle waits a little for a session that has no path, and describes it.
func (c Client) Settle(ctx context.Context, name string) (backend.Attachment, error) {
	return c.callSession(ctx, api.Request{Operation: api.OpSettle, Name: name})
}

// Logout ends a session. Unless forced, it flushes first, and refuses if that would lose data.
func (c Client) Logout(ctx context.Context, name string, force bool) error {
	_, err := c.callSession(ctx, api.Request{Operation: api.OpLogout, Name: name, Force: force})
	return err
}

// Rescan updates a session's disks. It removes a block device only if that is among unused.
func (c Client) Rescan(ctx context.Context, name string, unused []string) (backend.Attachment, error) {
	return c.callSession(ctx, api.Request{Operation: api.OpRescan, Name: name, Unused: unused})
}

// callSession sends a request about one session, and starts the daemon if need be.
// It may return both the session and an error.
func (c Client) callSession(ctx context.Context, r api.Request) (backend.Attachment, error) {
	answer, err := c.callOrStart(ctx, r)
	if err != nil {
		return backend.Attachment{}, err
	}
	if len(answer.Attachments) == 0 {
		return backend.Attachment{}, explainOldDaemon(joinFailures(answer))
	}
	return convert.DecodeAttachment(answer.Attachments[0]), joinFailures(answer)
}

func joinFailures(answer api.Response) error {
	return errors.Join(convert.DecodeFailures(answer.Failures)...)
}
