package up

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/resolve"
)

// lookUpTime is our choice: how long a diagnosis may spend on the host names that the record does not know.
const lookUpTime = 2 * time.Second

// Health returns the diagnosis of the machine, and its sessions. It compares them with the desired state,
// and with what any other config file has brought up. It takes no lock and changes nothing, so it may run beside
// any other method.
func (rc *Reconciler) Health(ctx context.Context) (health.Report, []backend.Attachment) {
	in := rc.gather(ctx, checked)
	return health.Diagnose(in), in.Sessions
}

// Unchecked is [Reconciler.Health] without the checks that ask a target or the fabric.
func (rc *Reconciler) Unchecked(ctx context.Context) (health.Report, []backend.Attachment) {
	in := rc.gather(ctx, unchecked)
	return health.Diagnose(in), in.Sessions
}

// depth says whether a diagnosis makes the checks that ask a target, the fabric or the kernel's log.
type depth bool

const (
	checked   depth = true
	unchecked depth = false
)

// gatherer fills an input in.
type gatherer struct {
	*Reconciler
	health.Input
	host *attach.Host
	// anywhere has the sessions outside --via too.
	anywhere []backend.Attachment
}

func (rc *Reconciler) gather(ctx context.Context, d depth) health.Input {
	rc, asRoot := rc.owner()
	g := &gatherer{Reconciler: rc, Input: health.Input{Root: rc.Root}}
	host, err := rc.NewHost(rc.Console)
	if err != nil {
		g.Unreadable = err
		return g.Input
	}
	defer host.Close()
	g.host, g.Drains = host, resolve.DrainsIn(rc.RunDir).List()
	// Records come first: a session is recorded only after its login, and so will not seem lost.
	own, recordErr := rc.readRecord()
	if recordErr != nil {
		own = newRecord(rc.Desired.Name)
	}
	records := rc.otherRecords()
	if d == checked {
		g.KernelLog = func() (texts []string) {
			for _, m := range host.Driver.Messages() {
				texts = append(texts, m.Text)
			}
			return texts
		}
		g.Sessions, err = host.Checked(ctx)
	} else {
		g.Sessions, err = host.Attached(ctx)
	}
	g.Unreadable = errors.Join(err, recordErr)
	if asRoot && own.hasUserSessions() {
		g.Unreadable = errors.Join(g.Unreadable, errRootsDaemon)
		return g.Input // which would otherwise call them lost
	}
	g.anywhere = g.Sessions
	if rc.Config.Via != "" {
		g.anywhere, _ = host.AttachedAnywhere(ctx) // Unreadable has the same failure
	}
	if rc.Desired.isEmpty() {
		records = slices.Insert(records, 0, own)
	} else {
		g.addDesired(ctx, own)
	}
	for _, r := range records {
		g.addRecorded(r)
	}
	return g.Input
}

var errRootsDaemon = errcode.Wrap(errcode.Failed, errors.New("root's daemon runs those of the config file"),
	"Run it as root.")

// owner returns rc as the user who has brought the file up has it. asRoot says that this is root, and not rc's user.
func (rc *Reconciler) owner() (_ *Reconciler, asRoot bool) {
	roots := *rc
	roots.RunDir = rc.RootRunDir
	if rc.HasRecord() || !roots.HasRecord() {
		return rc, false
	}
	return &roots, true
}

func (r *record) hasUserSessions() bool {
	for _, t := range r.Targets {
		for _, p := range t.Paths {
			if !p.Kernel {
				return true
			}
		}
	}
	return false
}

// addDesired adds all that the file asks for. r is its record.
func (g *gatherer) addDesired(ctx context.Context, r *record) {
	ctx, cancel := context.WithTimeout(ctx, lookUpTime)
	defer cancel()
	for _, t := range g.targets(true) {
		if t.Name == fabricName {
			g.addFabric(r.pathsOf(t.entry, g.Desired.Rules), t.Optional)
		} else if !t.Optional || !r.named(t.Name).Denied {
			g.Targets = append(g.Targets, g.wantedBy(ctx, t, r))
		}
	}
	for _, m := range g.mounts() {
		g.Mounts = append(g.Mounts, health.WantedMount{
			Path: m.Name, Optional: m.Optional, ReadOnly: asksReadOnly(m.entry.Options), Device: r.Mounts[m.Name].Device,
		})
	}
}

// wantedBy returns what a target of the file should have.
func (g *gatherer) wantedBy(ctx context.Context, t *target, r *record) health.WantedTarget {
	e, paths := t.entry, r.pathsOf(t.entry, g.Desired.Rules)
	w := health.WantedTarget{Name: e.Name, Optional: t.Optional, MinPaths: e.MinPaths, LUNs: lunsOf(e)}
	w.Unseen, w.ReadOnly = r.unseen(w.LUNs, paths, nil), e.ReadOnly
	w.Removed = removedPorts(ctx, g.host, e, paths, g.Sessions)
	w.NeedsAdapter = e.Frontend == string(backend.Kernel) ||
		!slices.ContainsFunc(e.Paths, func(p config.Target) bool { return p.Form != config.FormIOCGUID })
	var unreached []health.MissingPath
	before := r.named(e.Name)
	for i, address := range e.Addresses {
		reason, failed := before.Unreached[address]
		known := slices.Contains(before.Addresses, address)
		var reached []backend.Attachment
		if !known || len(paths) == 0 || !isHostName(e.Paths[i].Host) {
			reached = reachedBy(ctx, g.host, e, address, g.Sessions)
		}
		reached = append(reached, g.recordedAt(r, e, address)...)
		for _, a := range reached {
			w.Sessions = append(w.Sessions, a.Key())
		}
		if len(reached) == 0 && (failed || !known) && !remembers(paths, address) {
			unreached = append(unreached, health.MissingPath{TargetPort: address, Reason: reason})
		}
	}
	g.addPaths(&w, paths)
	w.Missing = append(w.Missing, unreached...)
	return w
}

// recordedAt returns the sessions that address led to, by a record of the first release.
func (g *gatherer) recordedAt(r *record, e config.Entry, address string) []backend.Attachment {
	return slices.DeleteFunc(slices.Clone(g.Sessions), func(a backend.Attachment) bool {
		otherService := !a.HasIDExt(e.IDExt)
		return len(r.Targets) > 0 || otherService || !slices.Contains(r.Sessions[a.Key()].Addresses, address)
	})
}

func isHostName(host string) bool {
	_, err := netip.ParseAddr(host)
	return host != "" && err != nil
}

func remembers(paths map[string]pathRecord, address string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(paths)), func(p pathRecord) bool {
		return slices.Contains(p.Addresses, address)
	})
}

// addPaths gives w each remembered path, as a session or as missing.
func (g *gatherer) addPaths(w *health.WantedTarget, paths map[string]pathRecord) {
	var lost []string
	for _, key := range slices.Sorted(maps.Keys(paths)) {
		if i := slices.IndexFunc(g.Sessions, paths[key].matcher(key)); i >= 0 {
			w.Sessions = append(w.Sessions, g.Sessions[i].Key())
		} else if !hasKey(g.anywhere, key) {
			lost = append(lost, key)
		}
	}
	slices.Sort(w.Sessions)
	w.Sessions = slices.Compact(w.Sessions)
	for _, key := range lost {
		p := paths[key]
		if slices.ContainsFunc(g.Sessions, func(a backend.Attachment) bool {
			return p.replacedBy(a) && slices.Contains(w.Sessions, a.Key())
		}) {
			continue
		}
		if SuppressedIn(g.RunDir).Has(key) {
			p.Reason = "it was logged out by hand"
		}
		w.NeedsAdapter = w.NeedsAdapter || p.Kernel && len(w.Sessions) == 0
		for _, e := range p.Ends {
			w.Missing = append(w.Missing,
				health.MissingPath{Key: key, LocalPort: e.Local, TargetPort: e.Target, Reason: p.Reason, Since: p.Lost})
		}
	}
}

// matcher returns a test for the session that p was recorded from.
// Without root, the address of a kernel session over RDMA CM may be unknown.
func (p pathRecord) matcher(key string) func(backend.Attachment) bool {
	return func(a backend.Attachment) bool {
		return a.Key() == key || a.Address == "" && strings.HasPrefix(key, a.Key())
	}
}

// addFabric adds each service that the rules have attached.
// One that has gone is required only if the file names no target, and no other service is left.
func (g *gatherer) addFabric(paths map[string]pathRecord, optional bool) {
	services := make(map[string]map[string]pathRecord)
	for key, p := range paths {
		name := p.Service.IOCGUID.String() + "-" + p.Service.IDExt.String()
		if services[name] == nil {
			services[name] = make(map[string]pathRecord)
		}
		services[name][key] = p
		optional = optional || hasKey(g.anywhere, key)
	}
	for name, own := range services { // the diagnosis sorts them
		w := health.WantedTarget{Name: name, NeedsAdapter: true}
		g.addPaths(&w, own)
		w.Optional = optional && len(w.Sessions) == 0
		g.addUnlessKnown(w, "")
	}
	if len(paths) == 0 && !optional && !g.host.Ports.HasFabric() {
		g.Targets = append(g.Targets, health.WantedTarget{Name: fabricName, NeedsAdapter: true})
	}
}

// addRecorded adds what a file has brought up. What it has only asked for does not count without the file,
// but for the root's targets, which have none.
func (g *gatherer) addRecorded(r *record) {
	for _, t := range r.Targets {
		switch {
		case len(t.Paths) == 0 && r.isRoots():
			g.addUnreached(g.wantedByRecord(t), r.File)
		case len(t.Paths) == 0:
		case t.Name == fabricName:
			g.addFabric(t.Paths, t.Optional)
		default:
			g.addUnlessKnown(g.wantedByRecord(t), r.File)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(r.Mounts)) {
		made := r.Mounts[path]
		i := slices.IndexFunc(g.Mounts, func(m health.WantedMount) bool { return m.Path == path })
		if i < 0 {
			g.Mounts = append(g.Mounts, health.WantedMount{
				Path: path, Optional: made.Optional, ReadOnly: asksReadOnly(made.Options), Device: made.Device,
			})
		} else if g.Mounts[i].Device == "" {
			g.Mounts[i].Device = made.Device
		}
	}
}

func (g *gatherer) wantedByRecord(t *targetRecord) health.WantedTarget {
	w := health.WantedTarget{Name: t.Name, Optional: t.Optional, MinPaths: t.MinPaths, LUNs: t.LUNs, Unseen: t.Unseen}
	w.ReadOnly, w.Removed = t.ReadOnly, make(map[string][]string)
	for key, p := range t.Paths {
		w.Removed[key] = p.Ports.removed(t.Addresses)
	}
	g.addPaths(&w, t.Paths)
	for _, address := range slices.Sorted(maps.Keys(t.Unreached)) {
		if !remembers(t.Paths, address) && !g.hasAddress(w, address) {
			w.Missing = append(w.Missing, health.MissingPath{TargetPort: address, Reason: t.Unreached[address]})
		}
	}
	return w
}

// hasAddress reports whether a login by hand has given one of w's sessions that address.
func (g *gatherer) hasAddress(w health.WantedTarget, address string) bool {
	return slices.ContainsFunc(g.Sessions, func(a backend.Attachment) bool {
		return slices.Contains(w.Sessions, a.Key()) &&
			slices.ContainsFunc(endsOf(a), func(e ends) bool { return e.Target == address })
	})
}

// addUnlessKnown adds a target of a file, unless another file has one with some of its paths.
// That one then gets the paths that it lacks.
func (g *gatherer) addUnlessKnown(w health.WantedTarget, file string) {
	keys := keysOf(w)
	if len(keys) == 0 { // all are outside --via
		return
	}
	i := slices.IndexFunc(g.Targets, func(other health.WantedTarget) bool { return overlap(keys, keysOf(other)) })
	if i < 0 {
		g.add(w, file)
		return
	}
	known := &g.Targets[i]
	has := keysOf(*known)
	known.ReadOnly = known.ReadOnly || w.ReadOnly
	for key, ports := range known.Removed { // the other file may still have the address
		known.Removed[key] = slices.DeleteFunc(ports, func(port string) bool {
			return slices.Contains(keys, key) && !slices.Contains(w.Removed[key], port)
		})
	}
	for _, key := range w.Sessions {
		if !slices.Contains(has, key) {
			known.Sessions = append(known.Sessions, key)
		}
	}
	for _, p := range w.Missing {
		if p.Key != "" && !slices.Contains(has, p.Key) || p.Key == "" && !g.covers(*known, p.TargetPort) {
			known.Missing = append(known.Missing, p)
		}
	}
}

// addUnreached adds a target that has never had a path, unless the others have all its addresses.
func (g *gatherer) addUnreached(w health.WantedTarget, file string) {
	w.Missing = slices.DeleteFunc(w.Missing, func(p health.MissingPath) bool {
		return slices.ContainsFunc(g.Targets, func(other health.WantedTarget) bool { return g.covers(other, p.TargetPort) })
	})
	if len(w.Missing) > 0 {
		g.add(w, file)
	}
}

// add adds a target of a file, under a name that no other has.
func (g *gatherer) add(w health.WantedTarget, file string) {
	if slices.ContainsFunc(g.Targets, func(other health.WantedTarget) bool { return other.Name == w.Name }) {
		w.Name += "@" + filepath.Base(file)
	}
	g.Targets = append(g.Targets, w)
}

// covers reports whether w has a path to that address, or already misses one.
func (g *gatherer) covers(w health.WantedTarget, address string) bool {
	return g.hasAddress(w, address) ||
		slices.ContainsFunc(w.Missing, func(p health.MissingPath) bool { return p.TargetPort == address })
}

// keysOf returns those of the sessions that w has, or has lost.
func keysOf(w health.WantedTarget) []string {
	keys := slices.Clone(w.Sessions)
	for _, p := range w.Missing {
		if p.Key != "" {
			keys = append(keys, p.Key)
		}
	}
	return keys
}

// asksReadOnly reports whether mount options do. The last of ro and rw counts.
func asksReadOnly(options string) (readOnly bool) {
	for option := range strings.SplitSeq(options, ",") {
		option = strings.TrimSpace(option)
		readOnly = option == "ro" || readOnly && option != "rw"
	}
	return readOnly
}
