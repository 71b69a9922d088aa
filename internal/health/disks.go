package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/wire"
)

// trouble is what it means for a disk that one of its paths, whose session runs, is in some state.
type trouble struct {
	cause Cause
	// verb follows the disk's name.
	verb, next string
	// fatal says that another path does not make up for it.
	fatal bool
}

// troubles is by the path's state.
var troubles = map[string]trouble{
	string(backend.FaultGone): {
		CauseLUNGone, "has been unmapped",
		"Map it again on the target, or unmount it and retire it with `srpinit logout WHAT --lun N`.", false,
	},
	string(backend.FaultShrunk): {
		CauseLUNShrunk, "has shrunk",
		"Give it its old size on the target. If the new size is meant, unmount it, log out, and log in again.", true,
	},
	string(backend.FaultChanged): {
		CauseLUNChanged, "has been replaced",
		"Map the old disk there again, or unmount it and run `srpinit rescan`.", true,
	},
	string(backend.FaultReserved): {
		CauseLUNReserved, "is reserved by another host",
		"Release the reservation on the host that holds it, or register this host with it.", true,
	},
	string(backend.FaultRefusing): {CauseLUNRefusing, "refuses commands", "Check the LUN on the target.", false},
	string(backend.FaultWriteLost): {
		CauseWriteLost, "fails every flush",
		"Unmount it, run `srpinit logout --force WHAT`, log in again, and check its data.", true,
	},
	string(backend.FaultOffline): {
		CauseOffline, "is offline", "dmesg says why. Unmount it, and run `srpinit rescan`.", false,
	},
	string(backend.FaultUnfenced): {CauseUnfenced, "fails writes", "", true},
	string(backend.FaultExport): {
		CauseExportGone, "cannot be opened", "Log in again, or run `srpinit up`.", true,
	},
	Absent: {
		CauseLUNAbsent, "is missing",
		"Check that the target maps it to each initiator port, and run `srpinit rescan`.", false,
	},
	Retired: {CauseLUNRetired, "is retired", "Retire it on its other paths too. " + afterRetired, false},
	Faulty: {
		CauseMapFailed, "has been failed by multipath",
		"multipathd uses the path again once its check passes. `multipathd show paths` shows the result.", false,
	},
	Unused: {
		CauseMapLacks, "is not in its multipath map",
		"Check that multipathd is running, and that its blacklist does not have the device.", false,
	},
	string(backend.AccessUnavailable): {
		CauseUnavailable, "is unavailable", "Check the controller that has that port on the target.", false,
	},
	Broken: {CauseDiskFailing, "fails all I/O", "Unmount it, and run `srpinit rescan`.", false},
}

const afterRetired = "To have it back instead, run `srpinit login TARGET --lun N`."

// label names a disk in a finding.
func (g *group) label() string {
	text := fmt.Sprintf("LUN %d of %s", g.LUN, g.targets[0].label())
	if strings.HasPrefix(g.Device, "/") {
		text += " (" + g.Device + ")"
	}
	return text
}

func (d *diagnosis) addToDisk(g *group, f Finding) {
	f.Target, f.Disk, f.disk = g.Target, g.Name(), g
	d.add(g.optional(), f)
}

func (d *diagnosis) judgeDisk(g *group) {
	troubled := d.findDiskPaths(g)
	minPaths := 0
	for _, t := range g.targets {
		minPaths = max(minPaths, t.asked.MinPaths)
	}
	g.Wanted, g.Running = max(len(g.Paths), minPaths), countWorking(g.Paths)
	active := slices.ContainsFunc(g.members, func(m *member) bool { return m.active })
	switch {
	case !active:
		g.Level = limit(Failed, g.optional())
	case g.Running < g.Wanted:
		g.Level = Degraded
	}

	explained := d.noteTroubles(g, troubled, active)
	down := !slices.ContainsFunc(g.targets, func(t *target) bool { return t.has(backend.Running) })
	enough := !slices.ContainsFunc(g.targets, func(t *target) bool { return t.Running < t.asked.MinPaths })
	switch {
	case explained || down:
	case !active:
		d.addToDisk(g, g.noActivePath())
	case g.Running < minPaths && enough:
		d.addToDisk(g, d.tooFewPaths(g.label(), g.Paths, minPaths))
	}
}

func (g *group) noActivePath() Finding {
	var states []string
	next := "I/O waits or fails until a path is back. `srpinit doctor` tests each step."
	for _, p := range g.Paths {
		if p.Works && p.State == backend.Running {
			states = addOnce(states, string(cmp.Or(p.Access, backend.AccessStandby)))
			next = "Make one of these ports active on the target, or log in to one that is."
		} else {
			states = addOnce(states, p.State)
		}
	}
	return Finding{
		Level: Failed, Cause: CauseNoActivePath, Next: next,
		Text: g.label() + " has no active path: they are " + strings.Join(states, " or "),
	}
}

// noteTroubles makes one finding of a state that all of a disk's sessions share, and otherwise one for each path.
// It reports whether one of them has failed the disk.
func (d *diagnosis) noteTroubles(g *group, troubled []Path, active bool) (failed bool) {
	running := slices.ContainsFunc(g.Paths, func(p Path) bool { return p.State == backend.Running })
	for i, p := range troubled {
		t := troubles[p.State]
		alike := func(other Path) bool { return other.State == p.State }
		everywhere := !active && !running && p.State != Absent && p.State != Retired
		switch {
		case !everywhere && (!t.fatal || p.alone):
			f := p.finding(Degraded, t.cause)
			f.Text, f.Next = because(g.label()+" "+t.verb+" on "+p.label(), p.Reason), t.next
			d.addToDisk(g, f)
		case !slices.ContainsFunc(troubled[:i], alike):
			failed = true
			d.addToDisk(g, Finding{
				Level: Failed, Cause: t.cause, Text: because(g.label()+" "+t.verb, p.Reason), Next: t.next,
			})
		}
	}
	return failed
}

// findDiskPaths gives a disk those paths of its targets that lead to it, or should.
// It returns those that fail for this disk alone.
func (d *diagnosis) findDiskPaths(g *group) (troubled []Path) {
	var failed []string
	if g.mapped.Path != "" {
		failed, _ = d.failedPaths(g.mapped) // only root may ask
	}
	for _, t := range g.targets {
		for _, p := range t.Paths {
			if !g.belongs(t, p) || slices.ContainsFunc(g.Paths, func(q Path) bool { return q.id == p.id }) {
				continue
			}
			before := p.State
			p = g.onPath(p, failed)
			g.Paths = append(g.Paths, p)
			if p.State != before {
				troubled = append(troubled, p)
			}
		}
	}
	slices.SortStableFunc(g.Paths, comparePaths)
	return troubled
}

// belongs reports whether a path of t should lead to g. Another of t's services has disks of its own.
func (g *group) belongs(t *target, p Path) bool {
	service := serviceOf(p.id.key)
	same := slices.IndexFunc(g.members, func(m *member) bool { return m.service == service })
	at := slices.IndexFunc(t.sessions, func(a *backend.Attachment) bool { return a.Name == p.Session })
	switch {
	case at < 0:
		return same >= 0 ||
			!slices.ContainsFunc(t.sessions, func(a *backend.Attachment) bool { return serviceOf(a.Key()) == service })
	case slices.ContainsFunc(g.members, func(m *member) bool { return m.session == t.sessions[at] }):
		return true
	}
	return same >= 0 && g.members[same].session.Frontend == backend.Kernel && g.expectedOn(t, t.sessions[at])
}

// expectedOn reports whether a session of t that leads to g's service has been asked to show g.
func (g *group) expectedOn(t *target, a *backend.Attachment) bool {
	own := kernel.SessionOf(*a).LUNs()
	asked := len(own) == 0 || slices.Contains(own, g.LUN) || slices.Contains(t.asked.LUNs, g.LUN)
	return a.Frontend == backend.Kernel && asked
}

// onPath returns one of the target's paths as it is for g. failed is the devices that g's map has failed.
func (g *group) onPath(p Path, failed []string) Path {
	i := slices.IndexFunc(g.members, func(m *member) bool { return m.session.Name == p.Session })
	if i < 0 {
		if p.Works {
			p.State, p.Works = g.absence(p), false
		}
		return p
	}
	m := g.members[i]
	p.Device = m.Device
	if len(g.members) > 1 {
		p.Device = m.device()
	}
	if p.id.index < len(m.IO) {
		p.IO = m.IO[p.id.index]
	}
	if p.id.index < len(m.Paths) {
		return g.onOwnPath(m, p)
	}
	if p.id.index != activePath(m.session) {
		p.Works = p.Works && m.Problem == ""
		return p
	}
	p.Access = m.Access
	if m.Standby {
		p.Access = cmp.Or(m.Access, backend.AccessStandby)
	}
	state := g.stateOf(m, failed)
	if state != "" && (p.Works || troubles[state].fatal) {
		p.State, p.Reason, p.Works = state, wire.Line(m.Problem), false
	}
	m.active = p.Works && !m.passive()
	return p
}

// onOwnPath is onPath for a userspace session that knows the disk's condition on each path.
func (g *group) onOwnPath(m *member, p Path) Path {
	there := m.Paths[p.id.index]
	p.Access = there.Access
	state, reason := g.stateOf(m, nil), m.Problem
	if state == "" {
		state, reason, p.alone = stateOn(there), there.Problem, true
	}
	speaksForSession := !p.alone && troubles[state].fatal && p.id.index == activePath(m.session)
	if state != "" && (p.Works || speaksForSession) {
		p.State, p.Reason, p.Works = state, wire.Line(reason), false
	}
	m.active = m.active || p.Works && p.State == backend.Running && there.Access.Active()
	return p
}

// stateOn returns the key of troubles for a disk's condition on one path, or "".
func stateOn(there backend.DiskPath) string {
	_, known := troubles[string(there.Fault)]
	switch {
	case there.Fault == backend.FaultGone:
		return Absent
	case known:
		return string(there.Fault)
	case there.Fault != "":
		return Broken
	case there.Access == backend.AccessUnavailable || there.Access == backend.AccessOffline:
		return string(backend.AccessUnavailable)
	}
	return ""
}

// absence returns the state of a path whose session does not show g.
func (g *group) absence(p Path) string {
	for _, t := range g.targets {
		for _, a := range t.sessions {
			if a.Name == p.Session && slices.Contains(a.Retired, g.LUN) {
				return Retired
			}
		}
	}
	return Absent
}

// stateOf returns the key of troubles that applies to m, or "".
func (g *group) stateOf(m *member, failed []string) string {
	_, known := troubles[string(m.Fault)]
	switch {
	case known:
		return string(m.Fault)
	case m.Unfenced():
		return string(backend.FaultUnfenced)
	case m.Problem != "" || m.Fault != "":
		return Broken
	case m.Access == backend.AccessUnavailable || m.Access == backend.AccessOffline:
		return string(backend.AccessUnavailable)
	case m.passive(): // multipathd may fail a standby path, or leave it out because it shows no size
		return ""
	case g.mapped.Path != "" && m.mapped.Path == "" && m.session.Frontend == backend.Kernel:
		return Unused
	case slices.Contains(failed, m.Device):
		return Faulty
	}
	return ""
}
