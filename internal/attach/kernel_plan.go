package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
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

// kernelPath is one path for the kernel. It has a request for each partition that may carry it.
type kernelPath struct {
	requests []ibsrp.Request
	luns     []uint64 // all, if empty
	// choosesExt says that no initiator extension is stated.
	choosesExt bool
	// heardOf is when the subnet manager has last told of the path, if that is known.
	heardOf time.Time
}

// kernelSlot is what the kernel compares when it refuses a second session.
type kernelSlot struct {
	port       ibsrp.Port
	ioc        mad.GUID
	idExt, ext ioc.Extension
}

func slotOf(r ibsrp.Request) kernelSlot {
	return kernelSlot{r.Port, r.Target.IOCGUID, r.Target.IDExt, r.Identity.Extension(r.Target)}
}

func (p *kernelPath) String() string {
	r := p.requests[0]
	return fmt.Sprintf("%s (id_ext %v) from %v", r.Address(), r.Target.IDExt, r.Port)
}

// kernelPlanner finds every path to some targets.
type kernelPlanner struct {
	*Host
	Options
	scan    func() ([]ioc.Target, []error) // runs once
	skipped *[]error                       // of the target in hand
}

// planKernel returns the paths in rounds. Those that the kernel takes for the same are
// in different rounds, so that the first of them that works is the one that gets those IDs.
func (h *Host) planKernel(ctx context.Context, targets []config.Target, o Options) (rounds [][]*kernelPath, failures []error) {
	ctx, cancel := discoveryTime(ctx, len(targets) > 1 || targets[0].Form == config.FormIOCGUID)
	defer cancel()
	scan := sync.OnceValues(func() ([]ioc.Target, []error) {
		if len(o.Known) > 0 {
			return o.Known, nil
		}
		return h.sharedScan(ctx)
	})
	type result struct {
		requests []ibsrp.Request
		skipped  []error
		err      error
	}
	var slots []kernelSlot
	rivals := make(map[kernelSlot][]*kernelPath)
	for i, found := range fanout.Map(parallelHosts, targets, func(t config.Target) (r result) {
		r.requests, r.err = kernelPlanner{h, o, scan, &r.skipped}.requests(ctx, t)
		return r
	}) {
		if failures = append(failures, found.skipped...); found.err != nil {
			failures = append(failures, found.err)
		}
		for _, r := range found.requests {
			if err := o.Holds.check(requestKey(r), &kernelPath{requests: []ibsrp.Request{r}}); err != nil {
				failures = append(failures, err)
				continue
			}
			key, luns := slotOf(r), o.luns(targets[i])
			if rivals[key] == nil {
				slots = append(slots, key)
			}
			n := slices.IndexFunc(rivals[key], func(p *kernelPath) bool { return p.requests[0].Address() == r.Address() })
			if n < 0 {
				n = len(rivals[key])
				rivals[key] = append(rivals[key], &kernelPath{luns: luns, choosesExt: true, heardOf: o.KnownAt})
			}
			p := rivals[key][n]
			p.choosesExt = p.choosesExt && h.choosesExt(targets[i])
			p.add(r, luns)
		}
	}
	for _, key := range slots {
		slices.SortStableFunc(rivals[key], byClaimToIDs)
		for n, p := range rivals[key] {
			if n == len(rounds) {
				rounds = append(rounds, nil)
			}
			rounds[n] = append(rounds[n], p)
		}
	}
	return rounds, failures
}

// byClaimToIDs puts the paths that state their IDs first, and then the others from the lowest target port.
func byClaimToIDs(a, b *kernelPath) int {
	order := func(p *kernelPath) string {
		if p.choosesExt {
			return p.requests[0].Address()
		}
		return ""
	}
	return cmp.Compare(order(a), order(b))
}

// sharedScan joins a scan that is under way, so that a file's many targets cost the subnet manager one.
func (h *Host) sharedScan(ctx context.Context) ([]ioc.Target, []error) {
	type found struct {
		targets  []ioc.Target
		failures []error
	}
	result, _, _ := h.ports.Scans().Do(h.cfg.Via, func() (any, error) {
		targets, failures := h.Scan(ctx)
		return found{targets, failures}, nil
	})
	f, _ := result.(found)
	return f.targets, f.failures
}

// admitted returns the target with its rule's options, or notes that the entry is skipped.
func (k kernelPlanner) admitted(entry login.Target, t config.Target) (config.Target, bool) {
	t, err := k.admit(entry, t)
	if err != nil {
		*k.skipped = append(*k.skipped, err)
	}
	return t, err == nil
}

func (p *kernelPath) add(r ibsrp.Request, luns []uint64) {
	if p.luns = mergeLUNs(p.luns, luns); !slices.ContainsFunc(p.requests, func(q ibsrp.Request) bool { return q.Target == r.Target }) {
		p.requests = append(p.requests, r)
	}
}

// requests may return both requests and an error.
func (k kernelPlanner) requests(ctx context.Context, t config.Target) ([]ibsrp.Request, error) {
	switch {
	case k.ports.Via().Sim != 0:
		return nil, errcode.Wrap(errcode.BadInput, errors.New("the simulated subnet carries no sessions"), "Only `srpinit list` works there.")
	case t.Form == config.FormIOCGUID:
		return k.byScan(t)
	case t.Port != 0:
		return k.byAddress(ctx, t)
	default:
		return k.byGID(ctx, t)
	}
}

func (k kernelPlanner) byAddress(ctx context.Context, t config.Target) (requests []ibsrp.Request, err error) {
	l, err := k.ports.Route(ctx, t.Source, t.Host)
	if err == nil && l.Adapter == nil {
		err = errcode.Wrap(errcode.NotFound, fmt.Errorf("the kernel has no RDMA adapter on %v", l.Local),
			"Load the adapter's driver, add soft RoCE with `rdma link add rxe0 type rxe netdev IFACE`, or use --frontend nbd.")
	}
	if err != nil {
		return nil, fmt.Errorf("log in to %s: %w", t.Host, err)
	}
	if key := cmp.Or(k.PKey, t.PKey, ib.DefaultPKey); key != ib.DefaultPKey {
		return nil, errcode.Wrap(errcode.BadInput, errors.New("over RDMA CM the kernel takes the partition from the network interface"), "Leave the P_Key out.")
	}
	entries := make([]login.Target, 1)
	if t.Form == config.FormHost {
		entries, err = k.entriesOf(k.discoverByKernel(ctx, l, t.Host, 0), t)
	} else if entries[0], err = k.statedEntry(t); err != nil {
		return nil, err
	}
	for _, entry := range entries {
		entry.Addr.GID = l.Peer.As16()
		t, ok := k.admitted(entry, t)
		if !ok {
			continue
		}
		r, err := k.request(l.Adapter, entry, t)
		if err != nil {
			return nil, err
		}
		if r.Dest = netip.AddrPortFrom(l.Peer, t.Port); l.Pinned {
			r.Source = l.Local
		}
		requests = append(requests, r)
	}
	return requests, err
}

// doubt warns of failures, or returns them if every path is required.
func (k kernelPlanner) doubt(failures []error) error {
	if k.RequireAll {
		return errors.Join(failures...)
	}
	for _, failure := range failures {
		k.log.Warn().Err(failure).Msg("a path may be missing")
	}
	return nil
}

// rotate lets the nth local port start with another target port, as only its first will do with one stated extension.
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

func (k kernelPlanner) byScan(t config.Target) (requests []ibsrp.Request, err error) {
	targets, failures := k.scan()
	named, unknown := k.named(targets, t, k.Options)
	for n, a := range k.ports.Adapters() {
		var entries []login.Target
		for _, found := range named {
			if found.Port == a.String() && (k.PKey == 0 || k.PKey.Partition() == found.Addr.PKey.Partition()) {
				entries = append(entries, login.NewTarget(found.Addr, found.Controller, found.Service))
			}
		}
		if !k.choosesExt(t) {
			entries = rotate(entries, n)
		}
		entries, failure := k.choose(scanName(t), entries)
		err = cmp.Or(err, failure)
		for _, entry := range entries {
			t, ok := k.admitted(entry, t)
			if !ok {
				continue
			}
			r, err := k.request(&a, entry, t)
			if err != nil {
				return nil, err
			}
			requests = append(requests, r)
		}
	}
	if len(targets) == 0 && k.Fabric {
		return nil, fmt.Errorf("scan the fabric: %w", failures[0])
	} else if len(targets) == 0 {
		return nil, fmt.Errorf("find %s: %w", scanName(t), failures[0])
	}
	if gap := k.doubt(failures); k.Fabric || len(requests)+len(*k.skipped) > 0 { // whether one hides a path to this controller, nobody can tell
		return requests, gap
	}
	return nil, cmp.Or(err, unknown, errcode.Wrap(errcode.NotFound, fmt.Errorf("the fabric has no controller %s in that partition", scanName(t)),
		"`srpinit list` shows the controllers that there are, and their partitions."))
}

// byGID needs no scan. It takes every local port that has a path.
func (k kernelPlanner) byGID(ctx context.Context, t config.Target) (requests []ibsrp.Request, err error) {
	entry, err := k.statedEntry(t)
	if err != nil {
		return nil, err
	}
	entry.PortGUID = t.DGID.GUID()
	t, ok := k.admitted(entry, t)
	if !ok {
		return nil, nil
	}
	ports, unready, err := k.sources(t, cmp.Or(entry.Addr.PKey, ib.DefaultPKey))
	if err != nil {
		return nil, fmt.Errorf("log in to %v: %w", t.DGID, err)
	}
	if len(ports) > 1 {
		var connected []localport.Adapter
		for i, ok := range fanout.Map(len(ports), ports, func(a localport.Adapter) bool { return k.mayReach(ctx, a, entry.Addr) }) {
			if ok {
				connected = append(connected, ports[i])
			}
		}
		if len(connected) > 0 { // otherwise the logins say so, and try again
			ports = connected
		}
	}
	for _, a := range ports {
		r, err := k.request(&a, entry, t)
		if err != nil {
			return nil, err
		}
		requests = append(requests, r)
	}
	return requests, k.doubt(unready)
}

// sources returns the active InfiniBand ports in a partition that the user allows, and what keeps cabled ones from being so.
func (k kernelPlanner) sources(t config.Target, key mad.PKey) (ports []localport.Adapter, unready []error, err error) {
	for _, a := range k.ports.Adapters() {
		switch {
		case a.RoCE || !k.ports.Allows(a.ID()):
		case t.SGID != mad.GID{} && t.SGID != a.GID && !k.ports.Via().IsSet():
		case a.Check() != nil:
			if err = cmp.Or(err, a.Check()); !errors.Is(a.Check(), umad.ErrDown) {
				unready = append(unready, a.Check())
			}
		case !a.InPartition(key):
			err = errcode.Wrap(errcode.NotFound, fmt.Errorf("%v is not in partition %04x", a.Info, uint16(key)), "Check the P_Key, and the subnet manager's partitions.")
		default:
			ports = append(ports, a)
		}
	}
	switch {
	case len(ports) > 0:
		return ports, unready, nil
	case err != nil:
		return nil, nil, err
	case !k.ports.HasInfiniBand():
		return nil, nil, errcode.Wrap(errcode.BadInput, fmt.Errorf("the kernel logs in to a dgid only over InfiniBand, and %w", k.ports.NoFabricError()),
			"On RoCE, name the target as HOST:PORT, or use --frontend nbd.")
	default:
		return nil, nil, errcode.Wrap(errcode.NotFound, fmt.Errorf("no port of this machine has the GID %v", t.SGID), "Leave the root path's SGID empty, or use --via.")
	}
}

// mayReach is false only if the subnet manager says that there is no path.
func (h *Host) mayReach(ctx context.Context, a localport.Adapter, to mad.Addr) bool {
	p := h.ports.Open(ctx, &a)
	if p.Err != nil {
		return true
	}
	_, err := h.askPath(ctx, p, to)
	return !errors.Is(err, sa.ErrNoRecords)
}

func (k kernelPlanner) request(a *localport.Adapter, entry login.Target, t config.Target) (ibsrp.Request, error) {
	id, guid := k.identity(t), a.GID.GUID()
	if k.cfg.UseNodeGUID {
		id.GUID = cmp.Or(id.GUID, a.NodeGUID)
	}
	switch {
	case id.GUID == 0 || id.GUID == guid:
	case t.InitiatorGUID != 0: // a boot must go on, and the ACL may admit both
		k.log.Warn().Stringer("asked", id.GUID).Stringer("using", guid).Msg("the kernel cannot choose the initiator's GUID, so the root path's is ignored")
	default:
		return ibsrp.Request{}, errcode.Wrap(errcode.BadInput, fmt.Errorf("the kernel cannot log in with the GUID %v: on %v it always uses %v", id.GUID, a, guid),
			"Leave --initiator-guid out, and put that GUID in the target's ACL.")
	}
	id.GUID, id.NodeGUID = guid, a.NodeGUID
	options := make(map[string]int)
	maps.Copy(options, k.cfg.Kernel.Options)
	maps.Copy(options, t.Options)
	return ibsrp.Request{
		Port: ibsrp.Port(a.ID()), Target: entry, Identity: id, Options: options, Timers: k.cfg.Kernel.Timers, Timeout: k.cfg.Kernel.LoginTimeout,
		Discovered: t.Form == config.FormIOCGUID || t.Form == config.FormHost,
	}, nil
}
