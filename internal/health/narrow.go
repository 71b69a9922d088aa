package health

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/hexid"
)

// Selection is a part of a report. Its zero value is nothing.
type Selection struct {
	targets []string
	disks   []*group
	paths   []pathID
	mounts  []string
	drains  []string
}

// Add selects what a name means, if it is one that the report has: a target, a disk's WWID, device or map, a mount,
// a session or a port. It reports whether there is such a thing.
func (s *Selection) Add(r Report, name string) bool {
	i := slices.IndexFunc(r.Targets, func(t Target) bool { return t.Configured && strings.EqualFold(t.Name, name) })
	if i >= 0 {
		s.targets = append(s.targets, r.Targets[i].Name)
		return true
	}
	before := s.size()
	for _, t := range r.Targets {
		if strings.EqualFold(t.Name, name) && !t.Configured {
			s.targets = append(s.targets, t.Name)
		}
	}
	for _, m := range r.Mounts {
		if filepath.Clean(m.Path) == filepath.Clean(name) {
			s.mounts = append(s.mounts, m.Path)
		}
	}
	for _, drain := range r.Drains {
		if namesPort(name, drain.Port) {
			s.drains = append(s.drains, drain.Port)
		}
	}
	for _, d := range r.Disks {
		if d.isNamed(name) {
			s.disks = append(s.disks, d.group)
		}
	}
	// A target may have one GUID for its controller and its first port.
	if !s.AddPaths(r, func(p Path) bool { return p.leadsToController(name) }) {
		s.AddPaths(r, func(p Path) bool { return p.isNamed(name) })
	}
	return s.size() > before
}

func (s *Selection) size() int {
	return len(s.targets) + len(s.disks) + len(s.paths) + len(s.mounts) + len(s.drains)
}

// AddLUN selects the disk that a session shows at a LUN, with all its paths.
func (s *Selection) AddLUN(r Report, session string, lun uint64) {
	wanted := func(m *member) bool { return m.session.Name == session && m.Number == lun }
	for _, d := range r.Disks {
		if slices.ContainsFunc(d.group.members, wanted) {
			s.disks = append(s.disks, d.group)
		}
	}
}

// AddPaths selects paths, and reports whether there are any. It offers them as their targets have them.
func (s *Selection) AddPaths(r Report, wanted func(Path) bool) bool {
	before := len(s.paths)
	for _, t := range r.Targets {
		for _, p := range t.Paths {
			if wanted(p) {
				s.paths = append(s.paths, p.id)
			}
		}
	}
	return len(s.paths) > before
}

func (d Disk) isNamed(name string) bool {
	isDevice := func(device string) bool {
		return device != "" && (device == name || strings.HasPrefix(device, "/") && filepath.Base(device) == name)
	}
	hasWWID := strings.EqualFold(d.WWID, name) ||
		slices.ContainsFunc(d.group.members, func(m *member) bool { return strings.EqualFold(m.OtherWWID, name) })
	return name != "" && hasWWID || strings.EqualFold(name, fmt.Sprint(d.Target, "/", d.LUN)) ||
		isDevice(d.Device) || isDevice(d.group.mapped.Path) || slices.Contains(d.group.layers, name) ||
		slices.ContainsFunc(d.Paths, func(p Path) bool { return isDevice(p.Device) }) ||
		slices.ContainsFunc(d.Mounts, func(path string) bool { return filepath.Clean(path) == filepath.Clean(name) })
}

func (p Path) leadsToController(name string) bool {
	digits := hexid.Digits(name)
	return digits != "" && strings.HasPrefix(p.id.key, digits+"-")
}

func (p Path) isNamed(name string) bool {
	ofSession := p.Session == name || p.awaitedBy == name
	return name != "" && (ofSession || namesPort(name, p.LocalPort) || namesPort(name, p.TargetPort))
}

// namesPort reports whether name is a port as it is printed, its address or GID in any spelling, or its GUID.
func namesPort(name, port string) bool {
	const guidDigits = 16
	digits := hexid.Digits(name)
	if len(digits) == guidDigits { // with colons, it would pass for IPv6
		return len(hexid.Digits(port)) == 2*guidDigits && strings.HasSuffix(hexid.Digits(port), digits)
	}
	gid, err := hexid.GID(name)
	return port == name || err == nil && addressOf(port).IsValid() && addressOf(port).As16() == gid
}

// Narrow returns the part of r that s selects, with the level of that part. Paths bring their disks, without the other
// paths. Each disk and target keeps its own level and counts.
func (r Report) Narrow(s Selection) Report {
	part := Report{Unreadable: r.Unreadable}
	shown := make(map[pathID]bool)
	whole := func(g *group) bool {
		return slices.Contains(s.disks, g) ||
			slices.ContainsFunc(g.targets, func(t *target) bool { return slices.Contains(s.targets, t.Name) })
	}
	for _, d := range r.Disks {
		if !whole(d.group) {
			d.Paths = keep(d.Paths, func(p Path) bool { return slices.Contains(s.paths, p.id) })
		}
		for _, p := range d.Paths {
			shown[p.id] = true
		}
		if len(d.Paths) > 0 {
			part.Disks = append(part.Disks, d)
		}
	}
	for _, t := range r.Targets {
		named := slices.Contains(s.targets, t.Name)
		t.Paths = keep(t.Paths, func(p Path) bool { return named || shown[p.id] || slices.Contains(s.paths, p.id) })
		if named || len(t.Paths) > 0 {
			part.Targets = append(part.Targets, t)
		}
	}
	part.Mounts = keep(r.Mounts, func(m Mount) bool {
		return slices.Contains(s.mounts, m.Path) ||
			slices.ContainsFunc(part.Disks, func(d Disk) bool { return whole(d.group) && slices.Contains(d.Mounts, m.Path) })
	})
	part.Drains = keep(r.Drains, func(drain resolve.Drain) bool {
		return slices.Contains(s.drains, drain.Port) || part.hasPath("", func(p Path) bool {
			return drain.Covers(p.LocalPort, p.TargetPort)
		})
	})
	part.Findings = keep(r.Findings, func(f Finding) bool { return part.concerns(f, s, whole) })
	for _, f := range part.Findings {
		part.Level = max(part.Level, f.Level)
	}
	return part
}

// concerns reports whether a finding is about r, which s has selected. whole tells a disk that has all its paths in r.
func (r Report) concerns(f Finding, s Selection, whole func(*group) bool) bool {
	hasDisk := slices.ContainsFunc(r.Disks, func(d Disk) bool { return d.group == f.disk })
	hasPath := r.hasPath(f.Target, func(p Path) bool { return p.id == f.path })
	switch {
	case f.Mount != "":
		return slices.ContainsFunc(r.Mounts, func(m Mount) bool { return m.Path == f.Mount })
	case f.Target == "":
		return true
	case f.disk != nil && f.path != (pathID{}):
		return hasDisk && (whole(f.disk) || slices.Contains(s.paths, f.path))
	case f.disk != nil:
		return hasDisk && (whole(f.disk) || f.Cause != CauseTooFewPaths)
	case f.path != (pathID{}):
		return hasPath
	case slices.Contains(s.targets, f.Target):
		return true
	case f.Cause == CauseTooFewPaths:
		return slices.ContainsFunc(r.Disks, func(d Disk) bool { return d.Target == f.Target && whole(d.group) })
	case f.Cause == CauseNoDisk: // a disk that is selected is not the one that is missing
		return r.hasPath(f.Target, func(p Path) bool { return slices.Contains(s.paths, p.id) })
	}
	return r.hasPath(f.Target, func(Path) bool { return true })
}

// hasPath reports whether a target has such a path. An empty name means any target.
func (r Report) hasPath(target string, wanted func(Path) bool) bool {
	return slices.ContainsFunc(r.Targets, func(t Target) bool {
		return (target == "" || t.Name == target) && slices.ContainsFunc(t.Paths, wanted)
	})
}

// keep returns a copy of list with only what is wanted.
func keep[T any](list []T, wanted func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), func(item T) bool { return !wanted(item) })
}
