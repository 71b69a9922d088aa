package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// backendOf returns the backend that keeps a.
func (h *Host) backendOf(a backend.Attachment) backend.Backend {
	if a.Frontend == backend.Kernel {
		return h.Kernel
	}
	return h.byDaemon
}

// Attach logs in to the targets and waits for their disks, which stay when the process has gone.
// Whatever could not be attached is in failures, and the rest is attached all the same.
func (h *Host) Attach(
	ctx context.Context, targets []config.Target, o resolve.Options, w backend.AttachOptions,
) (attached []backend.Attachment, failures []error) {
	if len(o.Known) > 0 {
		h.Ports.UseWatched()
	}
	choices := h.chooseEach(ctx, targets, func(t config.Target) choice { return h.loadAndChoose(ctx, t, w.Frontend) })
	byKernel, byUser := divide(targets, choices)
	var more []backend.Attachment
	var moreFailures []error
	var both sync.WaitGroup
	if len(byUser) > 0 {
		both.Go(func() {
			more, moreFailures = h.byDaemon.Attach(ctx, byUser, o, w)
			moreFailures = h.blameDaemon(ctx, byUser, moreFailures)
		})
	}
	if len(byKernel) > 0 {
		attached, failures = h.Kernel.Attach(ctx, byKernel, o, w)
	}
	both.Wait()
	onTrial := !slices.ContainsFunc(choices, choice.staysInKernel)
	if len(attached) == 0 && onTrial && h.haveStartedOnRoCEv2(ctx, byKernel, failures) {
		var late []backend.Attachment
		late, failures = h.byDaemon.Attach(ctx, byKernel, o, w)
		more = append(more, late...)
	}
	failures = append(failures, moreFailures...)
	for _, a := range more {
		if len(a.Disks) > 0 || len(a.Retired) == 0 || w.Adopt { // up only wants the session to be there
			attached = append(attached, a)
			continue
		}
		err := fmt.Errorf("%s has no disk left, and LUN %d is retired", a.Name, a.Retired[0])
		failures = append(failures, errcode.Wrap(errcode.NotFound, err, "A login that names a LUN brings it back."))
	}
	return attached, failures
}

// PlanUser is [user.Backend.Plan]. It asks the daemon if that runs, because the daemon may have the local port,
// and its own tunables would shape a login.
func (h *Host) PlanUser(ctx context.Context, targets []config.Target, o resolve.Options) ([]*backend.Nexus, []error) {
	if nexuses, failures, ok := h.Daemon.Plan(ctx, targets, o); ok {
		return nexuses, h.blameDaemon(ctx, targets, failures)
	}
	return h.User.Plan(ctx, targets, o)
}

// Discover asks hosts for their SRP services, all at once. It goes through the daemon where that has the local port.
// The results are in the same order.
func (h *Host) Discover(ctx context.Context, hosts []string) []resolve.Unit {
	return fanout.Map(resolve.ParallelHosts, hosts, func(host string) resolve.Unit {
		if l, found := h.linkByRoCEv1(ctx, host); found {
			return h.Resolver.DiscoverOn(ctx, l)
		}
		u := h.Resolver.Discover(ctx, host)
		if u.Port != "" || errcode.Of(u.Err) != errcode.InUse {
			return u
		}
		if units := h.Daemon.Discover(ctx, []string{host}); len(units) == 1 {
			return units[0]
		}
		return u
	})
}

// Sessions returns the sessions that outlive a command, whoever made them, on the local ports that --via allows.
// One backend's failure does not hide the other's sessions.
func (h *Host) Sessions(ctx context.Context) ([]backend.Attachment, error) {
	return h.sessions(ctx, h.byDaemon.List)
}

func (h *Host) sessions(
	ctx context.Context, listOurs func(context.Context) ([]backend.Attachment, error),
) ([]backend.Attachment, error) {
	kernels, kernelErr := h.Kernel.List(ctx)
	kernels = slices.DeleteFunc(kernels, func(a backend.Attachment) bool {
		return !h.Ports.Allows(localport.ID(kernel.SessionOf(a).Port))
	})
	via := h.Ports.Via()
	if via.Sim != 0 {
		return kernels, kernelErr
	}
	ours, daemonErr := listOurs(ctx)
	ours = slices.DeleteFunc(ours, func(a backend.Attachment) bool {
		return via.IsSet() && !slices.ContainsFunc(a.Paths, h.allowsPath)
	})
	return append(kernels, ours...), errors.Join(kernelErr, daemonErr)
}

// allowsPath reports whether --via names p's local address, or its adapter's port.
func (h *Host) allowsPath(p backend.Path) bool {
	return p.Local == h.Ports.Via().Addr ||
		slices.ContainsFunc(h.Ports.Allowed(), func(a localport.Adapter) bool { return a.String() == p.Adapter })
}

// Attached is [Host.Sessions] with all the facts that can be read without asking a target.
func (h *Host) Attached(ctx context.Context) ([]backend.Attachment, error) {
	attachments, err := h.Sessions(ctx)
	h.Kernel.AddFacts(attachments)
	return attachments, err
}

// Checked is [Host.Attached] after every check of the paths and the LUNs that does not disturb them.
func (h *Host) Checked(ctx context.Context) ([]backend.Attachment, error) {
	attachments, err := h.sessions(ctx, h.byDaemon.Checked)
	h.Kernel.AddFacts(attachments)
	return h.Kernel.Check(ctx, attachments), err
}

// AttachedAnywhere is [Host.Sessions] whatever --via says.
func (h *Host) AttachedAnywhere(ctx context.Context) ([]backend.Attachment, error) {
	kernels, kernelErr := h.Kernel.List(ctx)
	ours, daemonErr := h.byDaemon.List(ctx)
	return append(kernels, ours...), errors.Join(kernelErr, daemonErr)
}
