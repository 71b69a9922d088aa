package attach

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// srpinit's own RoCEv2 works beside an iWARP or RoCE v1 port, and each reaches other targets. So there the target
// decides. One that has both stays in userspace, where it has the initiator ID and the devices that it has always had.

// linkBeside returns the way to t, if that leads through such a port and the user has not chosen the port.
func (h *Host) linkBeside(ctx context.Context, t config.Target) (_ localport.Link, beside bool) {
	if t.Port == 0 || h.Ports.Via().IsPort() {
		return localport.Link{}, false
	}
	l, err := h.Ports.Route(ctx, t.Source, t.Host) // the login reports that
	return l, l.Adapter.LacksRoCEv2() || err == nil && l.Missing != nil && l.Missing.IWARP
}

// linkByRoCEv1 returns the way to a host, if a login to it would use a port that has only RoCE v1.
func (h *Host) linkByRoCEv1(ctx context.Context, host string) (_ localport.Link, found bool) {
	isV1 := func(a localport.Adapter) bool { return a.Transport() == localport.RoCEv1 }
	if !slices.ContainsFunc(h.Ports.Adapters(), isV1) {
		return localport.Link{}, false
	}
	const anyPort = 1 // discovery needs none
	t := config.Target{Form: config.FormHost, Host: host, Port: anyPort}
	l, beside := h.linkBeside(ctx, t)
	return l, beside && l.Adapter != nil && isV1(*l.Adapter) && h.chooseBeside(ctx, t, l).usesKernel()
}

// chooseBeside goes by the sessions that there are, and otherwise by where the target answers.
func (h *Host) chooseBeside(ctx context.Context, t config.Target, l localport.Link) choice {
	if c, found := h.choiceOfSessions(ctx, t, l); found {
		return c
	}
	// The adapter comes first, or a target with both that starts in between would seem to lack RoCEv2.
	onlyUserCanWait := l.Adapter != nil && !l.Adapter.IsIWARP() && h.isSilentOnAdapter(ctx, l)
	answered, err := h.askOverRoCEv2(ctx, t, l)
	switch {
	case answered:
		return inUserspace
	case errcode.Of(err) == errcode.InUse:
		return inKernel
	case onlyUserCanWait: // the kernel would try for a minute, and cannot be stopped
		return inUserspaceSilent
	case l.Adapter != nil && l.Adapter.Check() != nil:
		return inKernelPortDown
	}
	return inKernelOnTrial
}

// askOverRoCEv2 knocks at t. A refusal is an answer.
func (h *Host) askOverRoCEv2(ctx context.Context, t config.Target, l localport.Link) (answered bool, err error) {
	ctx, cancel := limitQuestion(ctx)
	defer cancel()
	err = h.knockOverUDP(ctx, l, t.PKey)
	if err != nil && errcode.Of(err) != errcode.Refused {
		return false, err
	}
	h.log.Debug().Stringer("peer", l.Peer).Msg("the target has RoCEv2, which the kernel's port lacks")
	return true, nil
}

// choiceOfSessions returns the backend that has a session to t or to its service. The other would attach it twice.
func (h *Host) choiceOfSessions(ctx context.Context, t config.Target, l localport.Link) (_ choice, found bool) {
	serves := func(a backend.Attachment) bool {
		return statesService(t, a.IOCGUID, a.IDExt) || h.LeadsTo(a, t, l.Peer)
	}
	ours, err := h.byDaemon.List(ctx)
	if err != nil {
		ours = h.Daemon.Recorded()
	}
	if slices.ContainsFunc(ours, serves) {
		return inUserspace, true
	}
	kernels, _ := h.Kernel.List(ctx) // the login reports that
	return inKernelBySession, slices.ContainsFunc(kernels, serves)
}

func statesService(t config.Target, controller mad.GUID, ext ioc.Extension) bool {
	return t.Form != config.FormHost && t.IOCGUID == controller && t.IDExt == ext
}

func (h *Host) isSilentOnAdapter(ctx context.Context, l localport.Link) bool {
	ctx, cancel := limitQuestion(ctx)
	defer cancel()
	ctx, cancel = errcode.WithTimeout(ctx, localport.KnockTime)
	defer cancel()
	return errcode.Of(h.Resolver.DiscoverOn(ctx, l).Err) == errcode.TimedOut
}

// limitQuestion leaves most of the time for the login.
func limitQuestion(ctx context.Context) (context.Context, context.CancelFunc) {
	return errcode.WithShare(ctx, 4)
}

// knockOverUDP is [localport.Ports.Knock]. It goes through the daemon where that has the local port.
func (h *Host) knockOverUDP(ctx context.Context, l localport.Link, pkey mad.PKey) error {
	err := h.Ports.Knock(ctx, l, pkey)
	if errcode.Of(err) != errcode.InUse {
		return err
	}
	ctx, cancel := errcode.WithTimeout(ctx, localport.KnockTime)
	defer cancel()
	const anyGUID = 1 // the request is refused before its IDs are read
	found, ok := h.Daemon.Probe(ctx, backend.Path{
		Address: l.Peer.String(), Local: l.Local, Peer: l.Peer, PKey: pkey, ServiceID: localport.KnockService,
		Class: ioc.ClassSRP, GUID: anyGUID,
	})
	if ok {
		return found.Err
	}
	return err
}

// weightiest returns the choice that has most weight among the addresses of the service of targets[i].
func weightiest(targets []config.Target, choices []choice, i int) choice {
	c := choices[i]
	for j, other := range targets {
		if statesService(targets[i], other.IOCGUID, other.IDExt) {
			c = max(c, choices[j])
		}
	}
	return c
}

// askWithoutAdapter asks each address that no adapter leads to, if another address would take it to the kernel.
func (h *Host) askWithoutAdapter(ctx context.Context, targets []config.Target, choices []choice) []choice {
	indices := make([]int, len(targets))
	for i := range indices {
		indices[i] = i
	}
	return fanout.Map(resolve.ParallelHosts, indices, func(i int) choice {
		if choices[i] == inUserspaceNoAdapter && weightiest(targets, choices, i) == inKernelOnTrial &&
			h.answersOverRoCEv2(ctx, targets[i]) {
			return inUserspace
		}
		return choices[i]
	})
}

func (h *Host) answersOverRoCEv2(ctx context.Context, t config.Target) bool {
	host := t.Host
	if t.Port == 0 {
		host = netip.AddrFrom16(t.DGID).Unmap().String()
	}
	l, err := h.Ports.Route(ctx, t.Source, host)
	if err != nil {
		return false // the login reports that
	}
	answered, _ := h.askOverRoCEv2(ctx, t, l)
	return answered
}

// keepServicesTogether gives the addresses of a service one backend. Two would attach its disks twice.
func keepServicesTogether(targets []config.Target, choices []choice) []choice {
	together := slices.Clone(choices)
	for i, c := range choices {
		if !c.staysInKernel() {
			together[i] = weightiest(targets, choices, i)
		}
	}
	return together
}

// haveStartedOnRoCEv2 reports whether all the targets for which the kernel has failed belong in userspace by now.
func (h *Host) haveStartedOnRoCEv2(ctx context.Context, targets []config.Target, failures []error) bool {
	unanswered := func(err error) bool {
		return errors.Is(err, ibsrp.ErrIWARPConnect) || errcode.Of(err) == errcode.TimedOut
	}
	if ctx.Err() != nil || !slices.ContainsFunc(failures, unanswered) {
		return false
	}
	byKernel, _ := h.Divide(ctx, targets, backend.Auto)
	return len(byKernel) == 0
}
