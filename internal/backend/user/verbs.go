package user

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
)

// onAdapter completes the path of a route that has an adapter. By default it has the IDs that ib_srp would have there.
func (b *Backend) onAdapter(p backend.Path, route resolve.Route) backend.Path {
	a := route.Adapter
	p.Adapter, p.Transport = a.String(), string(a.Transport())
	p.MaxTransfer = min(p.MaxTransfer, b.cfg.Verbs.Memory/2&^(4<<10-1))
	if !route.Peer.IsValid() {
		p.Local, p.Peer = netip.AddrFrom16(a.GID), netip.AddrFrom16(route.Entry.Addr.GID)
		p.Address = route.Entry.Addr.GID.String()
	}
	switch {
	case p.GUID != 0:
	case b.cfg.UseNodeGUID || ib.IsTopspinOrCisco(p.IOCGUID):
		p.GUID = a.NodeGUID
	default:
		p.GUID = a.GID.GUID()
	}
	if p.GUID == 0 && a.IsIWARP() && !b.resolver.StatesExt(route.Target) {
		p.Ext = ioc.Extension(ib.MACGUID([6]byte(a.MAC())))
	}
	return p
}

// PathOn returns the local end of a path on an adapter's port, with the initiator that the tunables give it there.
func (b *Backend) PathOn(a *localport.Adapter) backend.Path {
	route := resolve.Route{Link: localport.Link{Adapter: a}, Identity: b.cfg.Identity}
	return b.onAdapter(b.newPath(route), route)
}

func transportOf(p backend.Path) localport.Transport { return localport.Transport(p.Transport) }

// verbsConfig sizes and tunes a channel on p, which must carry transfers of up to maxTransfer.
func verbsConfig(cfg config.Config, p backend.Path, maxTransfer int) verbs.Config {
	return verbs.Config{
		QueueDepth: p.QueueDepth, MessageSize: p.MessageSize, Memory: max(cfg.Verbs.Memory, 2*maxTransfer),
		NoWindows: cfg.Verbs.NoWindows, Timeout: cfg.CM.Timeout * time.Duration(cfg.CM.Attempts),
		PathTimeout: cfg.PathTimeout,
	}
}

// Pinned returns how many bytes sessions on some paths may count against the memlock limit.
// Each path on an adapter has its channels, and one more for a probe.
func (b *Backend) Pinned(paths []backend.Path) (bytes int64) {
	for _, p := range paths {
		if p.Adapter != "" {
			bytes += int64(max(b.cfg.Service.Channels, 1)+1) * verbsConfig(b.cfg, p, p.MaxTransfer).Pinned()
		}
	}
	return bytes
}

// prepareVerbs readies the adapters for the paths that no session has yet, and logs in nowhere.
// If the memlock limit is too low for all of them, it takes them all out of the plan.
func (b *Backend) prepareVerbs(ctx context.Context, ways []way, live []backend.Path) ([]way, error) {
	has := func(paths []backend.Path, w way) bool {
		return slices.ContainsFunc(paths, func(p backend.Path) bool {
			return rivalryOf(p) == rivalryOf(w.Path) && p.Address == w.Address && (w.choosesExt || p.Ext == w.Ext)
		})
	}
	isFresh := func(w way) bool { return w.Adapter != "" && !has(live, w) }
	var fresh []backend.Path
	for _, w := range ways {
		if isFresh(w) && !has(fresh, w) {
			fresh = append(fresh, w.Path)
		}
	}
	if len(fresh) == 0 {
		return ways, nil
	}
	b.ports.LoadVerbs(ctx)
	if err := b.ports.CheckMemlock(b.Pinned(fresh)); err != nil {
		return slices.DeleteFunc(ways, isFresh), fmt.Errorf("log in through verbs: %w", err)
	}
	return ways, nil
}

// admit leaves out all new paths through verbs to a service, if a kernel session may have the IDs of one of them.
// The others would give its disks a second device.
func (b *Backend) admit(planned []*backend.Nexus) (admitted []*backend.Nexus, failures []error) {
	isFresh := func(n *backend.Nexus) bool { return n.UsesVerbs() && (b.Attached == nil || b.Attached(n.Key()) == nil) }
	taken := make(map[serviceID]bool)
	for _, n := range planned {
		for _, p := range n.Paths {
			if !isFresh(n) || taken[serviceOf(p)] {
				break
			}
			if err := b.checkPath(p); errcode.Of(err) == errcode.InUse {
				taken[serviceOf(p)] = true
				failures = append(failures, fmt.Errorf("log in to %v: %w", n, err))
			}
		}
	}
	isTaken := func(n *backend.Nexus) bool { return taken[serviceOf(n.Paths[0])] && isFresh(n) }
	return slices.DeleteFunc(planned, isTaken), failures
}

// explainOnFabric gives a failed login by IB CM its hint.
func explainOnFabric(err error) error {
	if isInvalidService(err) {
		return errcode.Wrap(errcode.Refused, err,
			"Nothing listens on that service ID. Compare it with `srpinit list -c`, and check that the target has started.")
	}
	return errcode.OnFabric(err,
		"Check that the target's port is up and in this partition, and that a subnet manager runs.")
}

// adviseVerbs says how to use the adapter, if a target is silent over srpinit's own RoCE beside one.
func (b *Backend) adviseVerbs(p backend.Path, err error) error {
	if p.Adapter == "" && errors.Is(err, connection.ErrTimeout) && !p.Peer.IsLoopback() && b.ports.Owner(p.Local) != nil {
		return b.ports.AdviseVerbs(err)
	}
	return err
}

// newDialer returns what opens the channels of p. endpoint gives srpinit's own RoCE port on an address.
func newDialer(
	p backend.Path, ports *localport.Ports, cfg verbs.Config, endpoint func(netip.Addr) (*roce.Endpoint, error),
) (connection.Dialer, error) {
	if p.Adapter != "" {
		return ports.NewDialer(p.Local, cfg)
	}
	own, err := endpoint(p.Local)
	if err != nil {
		return nil, err
	}
	return own.CM(), nil
}

func (b *Backend) noteSilent(results []resolve.Result) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.silent = slices.DeleteFunc(slices.Clone(results), func(r resolve.Result) bool { return !r.BySilence })
}

// HasStartedOnRoCEv2 reports whether a login that has got no session should be planned again: it has tried an adapter
// for a target that was silent over RoCEv2, and that answers there now. It knocks up to login.attempts times.
func (b *Backend) HasStartedOnRoCEv2(ctx context.Context, failures []error) bool {
	b.mu.Lock()
	silent := b.silent
	b.mu.Unlock()
	if !slices.ContainsFunc(failures, errcode.Retryable) {
		return false
	}
	return slices.Contains(fanout.Map(resolve.ParallelHosts, silent, func(r resolve.Result) bool {
		for n := 0; n < b.cfg.Retry.Attempts && ctx.Err() == nil; n++ {
			if err := b.ports.Knock(ctx, r.Link, r.Target.PKey); err == nil || errcode.Of(err) == errcode.Refused {
				return true
			}
		}
		return false
	}), true)
}
