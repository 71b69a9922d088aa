//go:build !nometrics

package metrics

import (
	"cmp"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/stats"
)

// memory is the last report, and what earlier ones had and has since been lost.
// An alert cannot fire on a series that has vanished. What an operator has removed is forgotten.
type memory struct {
	targets map[string]*knownTarget
}

type knownTarget struct {
	health.Target
	paths knownPaths
	disks map[stats.DiskKey]*knownDisk
}

type knownDisk struct {
	health.Disk
	paths knownPaths
}

type knownPaths map[stats.PathKey]*knownPath

type knownPath struct {
	health.Path
	stats.Tally
	// sessionKey is that of its last session.
	sessionKey string
	// listed says that the last report had it.
	listed bool
}

// scrape is a state, and when it was read.
type scrape struct {
	State
	now time.Time
}

func (m *memory) update(state State, now time.Time) {
	s, before := scrape{state, now}, m.targets
	m.targets = make(map[string]*knownTarget)
	for _, t := range state.Report.Targets {
		m.targets[t.Name] = cmp.Or(before[t.Name],
			&knownTarget{paths: make(knownPaths), disks: make(map[stats.DiskKey]*knownDisk)})
	}
	for name, known := range before {
		if m.targets[name] == nil && known.wasLost(s) {
			m.targets[name] = known
		}
	}
	for name, known := range m.targets {
		known.update(name, s)
	}
}

// wasLost reports whether a target has left the report without an operator's doing.
// The kernel removes a session only after it has been down for a time, and the file's targets are always listed.
func (t *knownTarget) wasLost(s scrape) bool {
	if !s.Readable {
		return true
	}
	for _, p := range t.paths {
		if p.Works || p.wasEnded(s) {
			return false
		}
	}
	return !t.Configured && len(t.paths) > 0
}

// wasEnded reports whether something other than a loss accounts for the absence of p.
func (p *knownPath) wasEnded(s scrape) bool {
	renamed := slices.ContainsFunc(s.Sessions, func(a backend.Attachment) bool { return a.Key() == p.sessionKey })
	return p.sessionKey == "" || renamed || s.Reloaded || p.State == backend.Drained ||
		slices.Contains(s.LoggedOut, p.sessionKey)
}

func (t *knownTarget) update(name string, s scrape) {
	t.Target = s.target(name, t.Target)
	t.paths.update(t.Paths, s)
	for key, p := range t.paths {
		// The report has all paths that a target of the file should have, unless it cannot name them.
		needed := !t.Configured || len(t.Paths) < t.Wanted
		if !p.listed && s.Readable && (!needed || p.wasEnded(s)) {
			delete(t.paths, key)
		}
	}

	listed := slices.DeleteFunc(slices.Clone(s.Report.Disks), func(d health.Disk) bool { return d.Target != name })
	keys := stats.DiskKeys(listed)
	for key, d := range t.disks {
		switch {
		case slices.Contains(keys, key):
		case s.Readable && (t.Running > 0 || t.Level == health.OK || s.Reloaded): // it has been retired
			delete(t.disks, key)
		default:
			d.Level, d.Running, d.Device, d.Paths = max(t.Level, health.Degraded), 0, "", nil
		}
	}
	for i, key := range keys {
		if t.disks[key] == nil {
			t.disks[key] = &knownDisk{paths: make(knownPaths)}
		}
		t.disks[key].Disk = listed[i]
	}
	for _, d := range t.disks {
		d.paths.update(d.Paths, s)
		for key, p := range d.paths {
			if !p.listed && t.paths[key] == nil {
				delete(d.paths, key)
			}
		}
	}
}

// target returns what the report has under a name. If it has nothing, all that last had is lost.
func (s scrape) target(name string, last health.Target) health.Target {
	var t health.Target
	var found bool
	for _, listed := range s.Report.Targets {
		if listed.Name == name { // more than one, if a config name spells another service's IDs
			found = true
			t.Configured = t.Configured || listed.Configured
			t.Level = max(t.Level, listed.Level)
			t.Wanted += listed.Wanted
			t.Running += listed.Running
			t.Paths = append(t.Paths, listed.Paths...)
		}
	}
	if !found {
		return health.Target{Configured: last.Configured, Level: health.Failed, Wanted: last.Wanted}
	}
	return t
}

// update takes the paths of a report, and marks the others as lost.
func (known knownPaths) update(paths []health.Path, s scrape) {
	keys := stats.PathKeys(paths)
	for key, p := range known {
		p.listed = slices.Contains(keys, key)
		if !p.listed && p.State != backend.Drained {
			p.update(health.Path{LocalPort: p.LocalPort, TargetPort: p.TargetPort, State: health.Lost}, s)
		}
	}
	for i, key := range keys {
		if known[key] == nil {
			known[key] = &knownPath{listed: true}
		}
		known[key].update(paths[i], s)
	}
}

func (p *knownPath) update(next health.Path, s scrape) {
	cameBack := p.Add(next).Reconnects > 0
	switch {
	case next.Works:
		next.DownSince = time.Time{}
	case !p.DownSince.IsZero() && !cameBack && (next.DownSince.IsZero() || p.DownSince.Before(next.DownSince)):
		next.DownSince = p.DownSince
	case next.DownSince.IsZero():
		next.DownSince = s.now
	}
	p.Path = next
	i := slices.IndexFunc(s.Sessions, func(a backend.Attachment) bool { return a.Name == next.Session })
	if i >= 0 {
		p.sessionKey = s.Sessions[i].Key()
	}
}

func (p *knownPath) timeDown(now time.Time) time.Duration {
	if p.Works {
		return 0
	}
	return max(now.Sub(p.DownSince), 0)
}
