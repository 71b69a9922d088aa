package resolve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
	"github.com/srpinit/srpinit/mad/umad"
)

// planner finds the routes of one TARGET.
type planner struct {
	*Resolver
	options Options
	kind    PortKind
	scan    func() ([]ioc.Target, []error) // runs once for all TARGETs
	drains  DrainTable
	result  Result
	// byVerbs says that a userspace session is to use an adapter.
	byVerbs bool
}

func (p *planner) usesAdapter() bool { return p.kind == Adapters || p.byVerbs }

// plan adds t's routes to the result. It may add some and still fail.
func (p *planner) plan(ctx context.Context, t config.Target) error {
	switch {
	case !p.usesAdapter() && t.Form == config.FormIOCGUID:
		err := fmt.Errorf("%s can be found only on InfiniBand, and %w", FabricName(t), p.ports.CheckVerbs())
		return p.ports.AdviseVerbs(errcode.Wrap(errcode.NotFound, err,
			"On RoCE, name the target as HOST:PORT. On InfiniBand, use the kernel frontend."))
	case p.usesAdapter() && p.ports.Via().Sim != 0:
		err := errors.New("the simulated subnet carries no sessions")
		return errcode.Wrap(errcode.BadInput, err, "Only `srpinit list` works there.")
	case !p.usesAdapter() || t.Port != 0:
		return p.byAddress(ctx, t)
	}
	p.result.OnFabric = true
	if t.Form == config.FormIOCGUID {
		return p.byScan(t)
	}
	return p.byGID(ctx, t)
}

// admit returns t with the options of the rule that allows entry. If none does, it notes the skip.
func (p *planner) admit(entry login.Target, t config.Target) (_ config.Target, allowed bool) {
	t, err := p.options.admit(entry, t)
	if err != nil {
		p.result.Skipped = append(p.result.Skipped, err)
	}
	return t, err == nil
}

// add adds a route, unless it is a drained one of the kernel's. t comes from admit.
func (p *planner) add(l localport.Link, entry login.Target, t config.Target) {
	route := Route{Link: l, Entry: entry, Target: t, Identity: p.Identity(t)}
	if p.skipsDrained(route.Ports()) && p.kind == Adapters {
		return
	}
	p.result.Routes = append(p.result.Routes, route)
}

// byAddress plans a TARGET that has an IP address. One that states its IDs needs no discovery,
// so it also reaches targets without device management.
func (p *planner) byAddress(ctx context.Context, t config.Target) error {
	var entries []login.Target
	if t.Form != config.FormHost {
		entry, err := p.options.statedEntry(t)
		if err != nil {
			return err
		}
		entries = append(entries, entry)
	}
	l, err := p.link(ctx, t)
	p.result.Link = l
	drained := l.Peer.IsValid() && p.skipsDrained(Route{Link: l, Target: t}.Ports())
	switch {
	case drained && (err != nil || p.kind == Adapters):
		return nil
	case err != nil:
		return err
	}
	if t.Form == config.FormHost {
		entries, err = p.options.entriesOf(p.query(ctx, l, t.Host, p.options.PKey), t)
	}
	for _, entry := range entries {
		entry.Addr.GID = l.Peer.As16()
		if t, allowed := p.admit(entry, t); allowed {
			p.add(l, entry, t)
		}
	}
	if drained { // a port under maintenance need not answer
		return nil
	}
	return err
}

// link finds the local port for a TARGET that has an IP address.
func (p *planner) link(ctx context.Context, t config.Target) (localport.Link, error) {
	local, host := p.ports.Ends(t)
	if !p.usesAdapter() {
		l, err := p.ports.Bind(ctx, local, host)
		if err != nil && t.Form == config.FormHost {
			err = discoveryError(host, err)
		}
		if err == nil && !l.Peer.IsLoopback() {
			p.warnOfAdapter(l)
		}
		if err != nil && p.ports.Owner(l.Local) != nil {
			err = p.ports.AdviseVerbs(err)
			if t.Port == 0 {
				err = errcode.AddHint(err, "On Ethernet, an adapter takes dest=HOST:PORT, not a dgid.")
			} else if p.ports.CheckVerbs() == nil {
				err = errcode.AddHint(err, fmt.Sprintf("To use the adapter, add --via %v.", p.ports.Owner(l.Local)))
			}
		}
		return l, err
	}
	l, err := p.ports.Route(ctx, local, host)
	if err == nil && l.Adapter == nil {
		err = p.ports.NoAdapterError(l)
	}
	if err != nil {
		return l, fmt.Errorf("log in to %s: %w", host, err)
	}
	if cmp.Or(p.options.PKey, t.PKey, ib.DefaultPKey) != ib.DefaultPKey {
		err := errors.New("over RDMA CM the kernel takes the partition from the network interface")
		return l, errcode.Wrap(errcode.BadInput, err, "Leave the P_Key out.")
	}
	return l, nil
}

// warnOfAdapter warns if an adapter may take the packets of srpinit's own RoCE.
func (p *planner) warnOfAdapter(l localport.Link) {
	if err := p.ports.CheckOwnRoCE(l.Local); err != nil {
		p.log.Warn().Msg(err.Error() + ". " + errcode.Hint(err))
	}
}

// byScan plans a TARGET that names a controller or a port on InfiniBand.
func (p *planner) byScan(t config.Target) error {
	targets, failures := p.scan()
	p.skipUnseen(t)
	switch {
	case len(targets) == 0 && len(p.result.Skipped) > 0:
	case len(targets) == 0 && p.options.Fabric:
		return fmt.Errorf("scan the fabric: %w", failures[0])
	case len(targets) == 0:
		return fmt.Errorf("find %s: %w", FabricName(t), failures[0])
	}
	named, unknown := p.wanted(targets, t)
	var noService error
	for n, a := range p.ports.Adapters() {
		if !p.options.allowsPort(a) {
			continue
		}
		entries := entriesOn(a, named, p.options.PKey)
		if !p.ChoosesExt(t) {
			entries = rotate(entries, n)
		}
		entries, err := p.options.choose(FabricName(t), entries)
		noService = cmp.Or(noService, err)
		for _, entry := range entries {
			if t, allowed := p.admit(entry, t); allowed {
				p.add(localport.Link{Adapter: &a}, entry, t)
			}
		}
	}
	gap := p.mayHidePaths(failures) // nobody can tell whether one hides a path to this controller
	if p.options.Fabric || len(p.result.Routes)+len(p.result.Skipped) > 0 {
		return gap
	}
	if err := cmp.Or(noService, unknown); err != nil {
		return err
	}
	return errcode.Wrap(errcode.NotFound, fmt.Errorf("the fabric has no controller %s in that partition", FabricName(t)),
		"`srpinit list` shows the controllers and their partitions.")
}

// wanted returns those of a scan's services that a login to t wants, or else why there is none.
func (p *planner) wanted(found []ioc.Target, t config.Target) ([]ioc.Target, error) {
	if p.options.Fabric {
		return withoutControllers(found, p.options.Except), nil
	}
	return p.Named(found, t)
}

// entriesOn returns the services that a scan has found through one port, in key's partition unless key is zero.
func entriesOn(a localport.Adapter, services []ioc.Target, key mad.PKey) (entries []login.Target) {
	for _, s := range services {
		if s.Port == a.String() && (key == 0 || key.Partition() == s.Addr.PKey.Partition()) {
			entries = append(entries, login.NewTarget(s.Addr, s.Controller, s.Service))
		}
	}
	return entries
}

// rotate makes the nth local port start with another target port.
// With one stated extension, each local port can use only its first.
func rotate(entries []login.Target, n int) []login.Target {
	var starts []int
	for i := range entries {
		if i == 0 || entries[i].Addr.GID != entries[i-1].Addr.GID {
			starts = append(starts, i)
		}
	}
	if len(starts) == 0 {
		return nil
	}
	return slices.Concat(entries[starts[n%len(starts)]:], entries[:starts[n%len(starts)]])
}

// mayHidePaths warns of failures, or returns them if every path is required.
func (p *planner) mayHidePaths(failures []error) error {
	failures = filter(failures, func(failure error) bool { return !p.hidesOnlyDrained(failure) })
	if p.options.RequireAll {
		return errors.Join(failures...)
	}
	for _, failure := range failures {
		p.log.Warn().Err(failure).Msg("a path may be missing")
	}
	return nil
}

// byGID plans a TARGET that states its IDs and its GID on InfiniBand. It takes every local port that has a path.
func (p *planner) byGID(ctx context.Context, t config.Target) error {
	entry, err := p.options.statedEntry(t)
	if err != nil {
		return err
	}
	entry.PortGUID = t.DGID.GUID()
	t, allowed := p.admit(entry, t)
	if !allowed {
		return nil
	}
	ports, unready, err := p.sources(t, cmp.Or(entry.Addr.PKey, ib.DefaultPKey))
	if err != nil {
		return fmt.Errorf("log in to %v: %w", t.DGID, err)
	}
	for _, a := range p.connected(ctx, ports, entry.Addr) {
		p.add(localport.Link{Adapter: &a}, entry, t)
	}
	return p.mayHidePaths(unready)
}

// sources returns the active InfiniBand ports in a partition that the user allows.
// unready says why ports that have a cable are not active.
func (p *planner) sources(t config.Target, key mad.PKey) (ports []localport.Adapter, unready []error, err error) {
	needsSGID := t.SGID != mad.GID{} && !p.ports.Via().IsSet()
	for _, a := range p.ports.Allowed() {
		inactive := a.Check()
		switch {
		case a.RoCE || needsSGID && t.SGID != a.GID || !p.options.allowsPort(a):
		case p.skipsDrained(a.String(), t.DGID.String()) && (p.kind == Adapters || inactive != nil):
		case inactive != nil:
			err = cmp.Or(err, inactive)
			if !errors.Is(inactive, umad.ErrDown) {
				unready = append(unready, inactive)
			}
		case !a.InPartition(key):
			err = errcode.Wrap(errcode.NotFound, fmt.Errorf("%v is not in partition %04x", a.Info, uint16(key)),
				"Check the P_Key, and the subnet manager's partitions.")
		default:
			ports = append(ports, a)
		}
	}
	switch {
	case len(ports) > 0:
		return ports, unready, nil
	case err != nil:
		return nil, nil, err
	case len(p.result.Skipped) > 0:
		return nil, nil, nil
	case !p.ports.HasInfiniBand():
		err = fmt.Errorf("%s logs in to a dgid only over InfiniBand, and %w", p.driver(), p.ports.NoFabricError())
		return nil, nil, errcode.Wrap(errcode.BadInput, err, "On RoCE, name the target as HOST:PORT, or use --frontend nbd.")
	default:
		err = fmt.Errorf("no port of this machine has the GID %v", t.SGID)
		return nil, nil, errcode.Wrap(errcode.NotFound, err, "Leave the root path's SGID empty, or use --via.")
	}
}

func (p *planner) driver() string {
	if p.byVerbs {
		return "an adapter"
	}
	return "the kernel"
}

// connected leaves out the ports for which the subnet manager says that there is no path. That needs umad.
// If that would leave none, it returns all, so that the logins report it and try again.
func (p *planner) connected(ctx context.Context, ports []localport.Adapter, to mad.Addr) []localport.Adapter {
	if len(ports) < 2 {
		return ports
	}
	noPath := fanout.Map(len(ports), ports, func(a localport.Adapter) bool {
		port := p.ports.Open(ctx, &a)
		if port.Err != nil { // most often, the user is not root
			return false
		}
		_, err := p.PathRecord(ctx, port, to)
		return errors.Is(err, sa.ErrNoRecords)
	})
	var connected []localport.Adapter
	for i, a := range ports {
		if !noPath[i] {
			connected = append(connected, a)
		}
	}
	if len(connected) == 0 {
		return ports
	}
	return connected
}
