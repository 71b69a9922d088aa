package health

import (
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/resolve"
)

// target is a [Target] with what it is made from.
type target struct {
	Target
	asked    WantedTarget
	sessions []*backend.Attachment
}

// serviceOf returns the part of a session's key that names its controller and id_ext, or "" for no key.
func serviceOf(key string) string {
	parts := strings.SplitN(key, "-", 3)
	return strings.Join(parts[:min(len(parts), 2)], "-")
}

// named reports whether the config file has given w its name.
func (w WantedTarget) named() bool {
	return !slices.ContainsFunc(w.Sessions, func(key string) bool { return serviceOf(key) == w.Name }) &&
		!slices.ContainsFunc(w.Missing, func(p MissingPath) bool { return serviceOf(p.Key) == w.Name })
}

// findTargets gives each session and each missing path to its targets.
func (d *diagnosis) findTargets() {
	for _, asked := range d.Targets {
		d.targets = append(d.targets, &target{Target: Target{Name: asked.Name, Configured: asked.named()}, asked: asked})
	}
	named := slices.Clone(d.targets)
	for i := range d.Sessions {
		a := &d.Sessions[i]
		key := a.Key()
		owners := slices.DeleteFunc(slices.Clone(named), func(t *target) bool {
			return !slices.Contains(t.asked.Sessions, key)
		})
		if len(owners) == 0 {
			owners = append(owners, d.unnamed(key))
		}
		for _, t := range owners {
			t.sessions = append(t.sessions, a)
		}
	}
	slices.SortStableFunc(d.targets, func(a, b *target) int {
		switch {
		case a.Configured && !b.Configured:
			return -1
		case b.Configured && !a.Configured:
			return 1
		}
		return compareNames(a.Name, b.Name)
	})
	for _, t := range d.targets {
		d.findPaths(t)
	}
}

// unnamed returns the target for the service of a session's key, and makes it if need be.
func (d *diagnosis) unnamed(key string) *target {
	name := serviceOf(key)
	i := slices.IndexFunc(d.targets, func(t *target) bool { return !t.Configured && t.Name == name })
	if i >= 0 {
		return d.targets[i]
	}
	t := &target{Target: Target{Name: name}}
	d.targets = append(d.targets, t)
	return t
}

func (d *diagnosis) findPaths(t *target) {
	for _, a := range t.sessions {
		t.Paths = append(t.Paths, pathsOf(a)...)
	}
	for _, missing := range t.asked.Missing {
		t.Paths = append(t.Paths, d.missingPath(missing))
	}
	for _, address := range t.awaited() {
		p := d.missingPath(MissingPath{TargetPort: address, Reason: "it has not answered since the login"})
		awaits := func(a *backend.Attachment) bool { return slices.Contains(a.Awaited, address) }
		p.awaitedBy = t.sessions[slices.IndexFunc(t.sessions, awaits)].Name
		t.Paths = append(t.Paths, p)
	}
	for _, drain := range d.Drains {
		for _, ended := range drain.Paths {
			if t.lacks(ended) {
				t.Paths = append(t.Paths, drainedPath(drain, ended))
			}
		}
	}
	slices.SortStableFunc(t.Paths, comparePaths)
	t.Wanted = max(len(t.Paths), t.asked.MinPaths)
	t.Running = countWorking(t.Paths)
}

// awaited returns the addresses that the logins of t's sessions have named, and that are no path of t yet.
// It returns none for a target of a config file, which says itself what it still wants.
func (t *target) awaited() (addresses []string) {
	if len(t.asked.Sessions) > 0 {
		return nil
	}
	for _, a := range t.sessions {
		for _, address := range a.Awaited {
			listed := slices.ContainsFunc(t.Paths, func(p Path) bool { return p.TargetPort == address })
			if !listed && !slices.Contains(addresses, address) {
				addresses = append(addresses, address)
			}
		}
	}
	return addresses
}

// lacks reports whether a path that a drain has ended led to one of t's services, and t does not list it yet.
func (t *target) lacks(ended resolve.DrainedPath) bool {
	listed := slices.ContainsFunc(t.Paths, func(p Path) bool {
		return p.id.key == ended.Key || p.id.key == "" && p.TargetPort == ended.TargetPort
	})
	return !listed && slices.ContainsFunc(t.sessions, func(a *backend.Attachment) bool {
		return a.IOCGUID == ended.IOCGUID && a.IDExt == ended.IDExt
	})
}

// label names t in a finding.
func (t *target) label() string { return "target " + t.Name }

func (d *diagnosis) addToTarget(t *target, f Finding) {
	f.Target = t.Name
	d.add(t.asked.Optional, f)
}

func (d *diagnosis) judgeTarget(t *target) {
	if len(t.sessions) == 0 {
		d.addToTarget(t, d.unattached(t))
		return
	}
	for _, p := range t.Paths {
		if !p.Works && p.State != backend.Stopped {
			d.addToTarget(t, d.judgePath(t, p))
		}
	}
	stopped := slices.IndexFunc(t.sessions, func(a *backend.Attachment) bool { return a.State == backend.Stopped })
	switch {
	case stopped >= 0:
		a := t.sessions[stopped]
		d.addToTarget(t, Finding{
			Level: Failed, Cause: CauseDaemonStopped, Text: because(t.label()+": "+a.Name+" is stopped", a.Reason),
			Next: "I/O waits until a daemon takes the session over. `srpinit daemon` starts one.",
		})
	case !t.has(backend.Running) && !t.has(Stalled):
		d.addToTarget(t, Finding{
			Level: Failed, Cause: CauseNoPath, Text: t.label() + " has no working path",
			Next: "I/O waits or fails until a path is back. `srpinit doctor` tests each step.",
		})
	case t.Running > 0 && t.Running < t.asked.MinPaths:
		d.addToTarget(t, d.tooFewPaths(t.label(), t.Paths, t.asked.MinPaths))
	}
	d.judgeLUNs(t)
}

// has reports whether one of t's paths is in a state.
func (t *target) has(state string) bool {
	return slices.ContainsFunc(t.Paths, func(p Path) bool { return p.State == state })
}

func (d *diagnosis) tooFewPaths(subject string, paths []Path, wanted int) Finding {
	running := countWorking(paths)
	drained := keep(paths, func(p Path) bool { return p.State == backend.Drained })
	var steps []string
	for _, drain := range d.Drains {
		if slices.ContainsFunc(drained, func(p Path) bool { return drain.Covers(p.LocalPort, p.TargetPort) }) {
			steps = append(steps, "`srpinit login "+drain.Port+"` ends the drain of that port.")
		}
	}
	if len(steps) == 0 || running+len(drained) < wanted {
		steps = append(steps, "`srpinit list` shows the paths that answer, and `srpinit up` logs in to those not drained.")
	}
	return Finding{
		Level: Degraded, Cause: CauseTooFewPaths, Next: strings.Join(steps, " "),
		Text: fmt.Sprintf("%s has %d of the %d working paths that the config file asks for", subject, running, wanted),
	}
}

// unattached says why a target has no session.
func (d *diagnosis) unattached(t *target) Finding {
	f := Finding{
		Level: Failed, Cause: CauseNotAttached, Text: t.label() + " is not attached",
		Next: "`srpinit up` attaches it, or says why it cannot.",
	}
	explained := slices.IndexFunc(t.Paths, func(p Path) bool { return p.Reason != "" })
	switch {
	case t.asked.NeedsAdapter && len(sysfs.At(d.Root).List("sys/class/infiniband", "*")) == 0:
		f.Cause = CauseNoAdapter
		f.Text += ", and this host has no RDMA adapter"
		f.Next = "Check that the adapter's driver is loaded. dmesg may say why it has gone."
	case d.Unreadable != nil:
		f.Cause = CauseUnreadable
		f.Text = t.label() + " is not among the sessions that can be read"
		f.Next = ""
	case len(t.Paths) > 0 && !slices.ContainsFunc(t.Paths, func(p Path) bool { return p.State != backend.Drained }):
		f.Text += ": all its paths are drained"
		f.Next = "`srpinit login PORT` ends the drain of a port."
	case explained >= 0:
		f.Text = because(f.Text, t.Paths[explained].Reason)
	}
	return f
}

const afterNoDisk = "Check which LUNs the target maps to this host, and run `srpinit rescan`."

// judgeLUNs notes the disks that no path shows. While a session is down, what it would show is not known.
func (d *diagnosis) judgeLUNs(t *target) {
	if t.Running == 0 {
		return
	}
	hasDisk := slices.ContainsFunc(t.sessions, func(a *backend.Attachment) bool { return len(a.Disks) > 0 })
	for _, lun := range slices.Compact(slices.Sorted(slices.Values(t.asked.LUNs))) {
		switch {
		case slices.ContainsFunc(t.sessions, func(a *backend.Attachment) bool { return shows(a, lun) }):
		case slices.ContainsFunc(t.sessions, func(a *backend.Attachment) bool { return slices.Contains(a.Retired, lun) }):
			d.addToTarget(t, Finding{
				Level: Degraded, Cause: CauseLUNRetired,
				Text: fmt.Sprintf("LUN %d of %s is retired, but the config file names it", lun, t.label()),
				Next: "Take it out of the target's `luns`. " +
					fmt.Sprintf("To have it back instead, run `srpinit login %s --lun %d`.", t.Name, lun),
			})
		default:
			f := Finding{Level: Failed, Cause: CauseNoDisk, Next: afterNoDisk}
			f.Text = fmt.Sprintf("%s shows no disk at LUN %d", t.label(), lun)
			if hasDisk && slices.Contains(t.asked.Unseen, lun) {
				f.Level = Degraded
			}
			d.addToTarget(t, f)
		}
	}
	if len(t.asked.LUNs) == 0 {
		d.judgeEmptyServices(t)
	}
}

func shows(a *backend.Attachment, lun uint64) bool {
	return slices.ContainsFunc(a.Disks, func(disk backend.Disk) bool { return disk.Number == lun })
}

// judgeEmptyServices notes the services that show no disk, unless their LUNs have been retired.
func (d *diagnosis) judgeEmptyServices(t *target) {
	withLUN := make(map[string]bool)
	for _, a := range t.sessions {
		if len(a.Disks)+len(a.Retired) > 0 {
			withLUN[serviceOf(a.Key())] = true
		}
	}
	if len(withLUN) == 0 {
		d.addToTarget(t, Finding{Level: Failed, Cause: CauseNoDisk, Text: t.label() + " shows no disk", Next: afterNoDisk})
		return
	}
	for _, p := range t.Paths {
		if p.State == backend.Running && !withLUN[serviceOf(p.id.key)] {
			f := p.finding(Degraded, CauseNoDisk)
			f.Text, f.Next = t.subject(p)+" shows no disk", afterNoDisk
			d.addToTarget(t, f)
		}
	}
}
