package health

import (
	"cmp"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// member is a LUN as one session shows it.
type member struct {
	backend.Disk
	session *backend.Attachment
	service string
	targets []*target
	// mapped is the multipath map that it is in. Its Path is empty if there is none.
	mapped multipath.Map
	// active says that it carries I/O now.
	active bool
}

// group is a [Disk] with what it is made from.
type group struct {
	Disk
	members []*member
	targets []*target
	mapped  multipath.Map
	// layers has the paths of the logical volumes and containers that are mounted from it.
	layers []string
}

// sameDisk reports whether two sessions show one disk. An equal WWID is not enough, as a clone may keep that of its
// origin. Nor is an equal LUN, as a target may show each initiator port other disks.
func sameDisk(a, b *member) bool {
	switch {
	case a.session == b.session:
		return false
	case a.mapped.Path != "" && a.mapped == b.mapped:
		return true
	case a.service == b.service && (a.session.Frontend != backend.Kernel || b.session.Frontend != backend.Kernel):
		return false // a session of ours has all its paths, so another one is another initiator's view
	case a.service == b.service && a.Number == b.Number:
		return a.WWID == b.WWID || a.uncertain() || b.uncertain()
	case a.service == b.service || a.WWID == "" || a.WWID != b.WWID:
		return false
	}
	vouched := slices.ContainsFunc(a.targets, func(t *target) bool { return slices.Contains(b.targets, t) })
	unsized := a.Problem != "" || b.Problem != "" || a.Size == 0 || b.Size == 0
	return vouched && (!backend.WWIDClash(a.Info, b.Info) || unsized && a.Number == b.Number)
}

// uncertain reports whether the WWID that m shows need not be that of its disk.
func (m *member) uncertain() bool {
	return m.WWID == "" && (m.Problem != "" || m.Size == 0) || m.Fault == backend.FaultChanged
}

// takes reports whether m is another path to g. A member whose WWID is uncertain must not join two disks.
func (g *group) takes(m *member) bool {
	if slices.ContainsFunc(g.members, func(other *member) bool { return other.session == m.session }) {
		return false
	}
	return slices.ContainsFunc(g.members, func(other *member) bool {
		return sameDisk(other, m) && (!other.uncertain() || other == g.members[0])
	})
}

func (d *diagnosis) block(path string) blockdev.Device {
	return blockdev.Device{Root: d.Root, Path: path}
}

// members returns every session's LUNs. Those that are sure of their WWIDs come first.
func (d *diagnosis) members() []*member {
	var sure, unsure []*member
	for i := range d.Sessions {
		a := &d.Sessions[i]
		service := serviceOf(a.Key())
		for _, disk := range a.Disks {
			m := &member{Disk: disk, session: a, service: service, targets: d.owners(a, disk.Number)}
			if a.Frontend == backend.Kernel && disk.Device != "" {
				m.mapped, _ = multipath.MapOn(d.block(disk.Device))
			}
			if m.uncertain() {
				unsure = append(unsure, m)
			} else {
				sure = append(sure, m)
			}
		}
	}
	return append(sure, unsure...)
}

// owners returns the targets that ask for a session's LUN, or else all that have the session.
func (d *diagnosis) owners(a *backend.Attachment, lun uint64) []*target {
	var all, asking []*target
	for _, t := range d.targets {
		if !slices.Contains(t.sessions, a) {
			continue
		}
		all = append(all, t)
		if len(t.asked.LUNs) == 0 || slices.Contains(t.asked.LUNs, lun) {
			asking = append(asking, t)
		}
	}
	if len(asking) > 0 {
		return asking
	}
	return all
}

// findDisks groups the sessions' LUNs into disks.
func (d *diagnosis) findDisks() {
	for _, m := range d.members() {
		i := slices.IndexFunc(d.groups, func(g *group) bool { return g.takes(m) })
		if i < 0 {
			i = len(d.groups)
			d.groups = append(d.groups, new(group))
		}
		d.groups[i].members = append(d.groups[i].members, m)
	}
	for _, g := range d.groups {
		for _, t := range d.targets {
			if slices.ContainsFunc(g.members, func(m *member) bool { return slices.Contains(m.targets, t) }) {
				g.targets = append(g.targets, t)
			}
		}
		g.describe()
	}
	slices.SortStableFunc(d.groups, func(a, b *group) int {
		return cmp.Or(slices.Index(d.targets, a.targets[0])-slices.Index(d.targets, b.targets[0]),
			cmp.Compare(a.LUN, b.LUN), cmp.Compare(a.WWID, b.WWID), compareNames(a.Device, b.Device))
	})
}

// describe fills in what does not depend on the states of the paths.
func (g *group) describe() {
	g.group = g
	g.Target = g.targets[0].Name
	g.WWID = g.members[0].WWID
	slices.SortStableFunc(g.members, func(a, b *member) int {
		return cmp.Or(comparePorts(a.session.Port, b.session.Port), comparePorts(a.session.Address, b.session.Address),
			cmp.Compare(a.service, b.service), compareNames(a.session.Name, b.session.Name))
	})
	shown := g.members[0]
	for _, m := range g.members {
		g.mapped = cmp.Or(g.mapped, m.mapped)
		if m.usable() && !shown.usable() || shown.Size == 0 && m.Size > 0 {
			shown = m
		}
	}
	g.LUN, g.Size, g.Device, g.ReadOnly = shown.Number, shown.Size, shown.device(), shown.ReadOnly
	if g.mapped.Path == "" {
		return
	}
	const sector = 512
	dir := g.mapped.Sysfs()
	g.Size = cmp.Or(sector*int64(dir.Number("size")), g.Size)
	g.ReadOnly = g.ReadOnly || dir.Number("ro") != 0
	g.Device = g.mapped.Path
	name := g.mapped.Name()
	if name != "" {
		g.Device = "/dev/mapper/" + name
	}
}

// usable reports whether m could do I/O, as far as its session knows.
func (m *member) usable() bool {
	return m.session.State == backend.Running && m.Problem == "" && !m.passive()
}

// passive reports whether ALUA keeps I/O off m.
func (m *member) passive() bool {
	return m.Standby || !m.Access.Active()
}

// device returns m's block device, or else the URI of its export.
func (m *member) device() string {
	if m.Device == "" && m.Export != "" {
		return nbd.URI(m.Export, m.session.Socket)
	}
	return m.Device
}

// optional reports whether no target requires g.
func (g *group) optional() bool {
	return !slices.ContainsFunc(g.targets, func(t *target) bool { return !t.asked.Optional })
}
