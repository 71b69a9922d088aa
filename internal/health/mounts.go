package health

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/volume"
)

// mount is a file system that is wanted, or that lies on an SRP disk.
type mount struct {
	volume.Mounted
	// asked is nil unless the config file has it.
	asked *WantedMount
	disks []*group
}

const afterDeadMount = "Stop what uses it, unmount it, check the file system, and mount it again."

// judgeMounts judges the mounts of the config file, and all others on SRP disks.
func (d *diagnosis) judgeMounts() (mounts []Mount) {
	if len(d.Mounts) == 0 && len(d.groups) == 0 {
		return nil
	}
	table, err := volume.ReadMounts(d.Root)
	if err != nil && len(d.Mounts) > 0 {
		d.add(false, Finding{Level: Failed, Cause: CauseUnreadable, Text: err.Error()})
		return nil
	}
	log := func() []string { return nil }
	if d.KernelLog != nil {
		log = sync.OnceValue(d.KernelLog)
	}
	for _, m := range d.findMounts(table) {
		f := d.judgeMount(m, log)
		f.Level = limit(f.Level, m.optional())
		for _, g := range m.disks {
			g.addMount(m)
			if l, isLayer := devmapper.At(d.block(m.Device)); isLayer {
				g.layers = append(g.layers, l.Paths()...)
			}
			g.Level = max(g.Level, f.Level)
		}
		mounts = append(mounts, Mount{Path: m.Path, Level: f.Level})
		if f.Cause == "" {
			continue
		}
		f.Mount = m.Path
		if len(m.disks) > 0 {
			f.Target, f.Disk, f.disk = m.disks[0].Target, m.disks[0].Name(), m.disks[0]
		}
		d.add(m.optional(), f)
	}
	return mounts
}

// findMounts returns the mounts to judge, in order. Those that are wanted have the config file's spelling.
func (d *diagnosis) findMounts(table []volume.Mounted) (mounts []mount) {
	wanted := make(map[string]bool)
	for i, asked := range d.Mounts {
		m := mount{asked: &d.Mounts[i]}
		at := slices.IndexFunc(table, func(entry volume.Mounted) bool { return entry.Path == asked.Path })
		if at < 0 {
			path := volume.Canonical(asked.Path)
			at = slices.IndexFunc(table, func(entry volume.Mounted) bool { return entry.Path == path })
		}
		if at >= 0 {
			m.Mounted, m.disks = table[at], d.disksUnder(table[at])
			wanted[m.Path] = true
		}
		m.Path = asked.Path
		mounts = append(mounts, m)
	}
	for _, entry := range table {
		disks := d.disksUnder(entry)
		if len(disks) > 0 && !wanted[entry.Path] {
			mounts = append(mounts, mount{Mounted: entry, disks: disks})
		}
	}
	slices.SortStableFunc(mounts, func(a, b mount) int { return compareNames(a.Path, b.Path) })
	return mounts
}

func (d *diagnosis) disksUnder(entry volume.Mounted) (disks []*group) {
	for _, g := range d.groups {
		if slices.ContainsFunc(g.members, func(m *member) bool { return slices.Contains(entry.Stack, m.Device) }) {
			disks = append(disks, g)
		}
	}
	return disks
}

// addMount notes a mount on g. Without a map, the path that is mounted is the device to use.
func (g *group) addMount(m mount) {
	g.Mounts = append(g.Mounts, m.Path)
	for _, path := range g.members {
		if g.mapped.Path == "" && slices.Contains(m.Stack, path.Device) {
			g.Device = path.Device
		}
	}
}

func (m mount) optional() bool {
	if m.asked != nil {
		return m.asked.Optional
	}
	return !slices.ContainsFunc(m.disks, func(g *group) bool { return !g.optional() })
}

// reaches reports whether the mount's I/O gets to g. Only the paths beneath it count.
func (m mount) reaches(g *group) bool {
	return slices.ContainsFunc(g.members, func(path *member) bool {
		return path.active && slices.Contains(m.Stack, path.Device)
	})
}

// worksWithout reports whether the mount is on a RAID, and may work without the disks that it does not reach.
func (d *diagnosis) worksWithout(m mount) bool {
	if slices.ContainsFunc(m.Stack, func(device string) bool { return strings.HasPrefix(device, "/dev/md") }) {
		return true
	}
	l, isLayer := devmapper.At(d.block(m.Device))
	return isLayer && !l.Lacks(func(base blockdev.Device) bool {
		return slices.ContainsFunc(m.disks, func(g *group) bool {
			return !m.reaches(g) && slices.ContainsFunc(base.Foundation(), g.has)
		})
	})
}

func (g *group) has(device blockdev.Device) bool {
	return slices.ContainsFunc(g.members, func(m *member) bool { return m.Device == device.Path })
}

// attached reports whether a device is a disk of a session, or may be.
func (d *diagnosis) attached(device string) bool {
	return d.Unreadable != nil || slices.ContainsFunc(d.groups, func(g *group) bool { return g.has(d.block(device)) })
}

// isOurs reports whether up has made the mount.
func (m mount) isOurs() bool { return m.asked != nil && m.Device != "" && m.Device == m.asked.Device }

func (m mount) lostDisk() Finding {
	return Finding{
		Level: Failed, Cause: CauseMountDead, Text: "the mount on " + m.Path + " is dead: its disk has gone",
		Next: "Stop what uses it. `srpinit up` then mounts it again.",
	}
}

// judgeMount returns what is wrong with a mount. The finding is zero if nothing is.
func (d *diagnosis) judgeMount(m mount, log func() []string) Finding {
	if m.Device != "" && len(volume.Severed(d.block(m.Device), d.attached)) > 0 && (len(m.disks) > 0 || m.isOurs()) {
		return m.lostDisk()
	}
	if len(m.disks) == 0 {
		return d.judgeWithoutDisk(m)
	}
	cut := slices.IndexFunc(m.disks, func(g *group) bool { return !m.reaches(g) })
	death := m.Death(log)
	if death == "" && cut < 0 {
		death = m.Probe()
	}
	protected := slices.ContainsFunc(m.disks, func(g *group) bool { return g.ReadOnly })
	switch {
	case death != "":
		return Finding{
			Level: Failed, Cause: CauseMountDead, Text: "the mount on " + m.Path + " is dead: " + death,
			Next: afterDeadMount,
		}
	case cut >= 0 && !d.worksWithout(m):
		return m.cutOff(m.disks[cut])
	case protected && !m.ReadOnly:
		return Finding{
			Level: Failed, Cause: CauseMountReadOnly,
			Text: "the mount on " + m.Path + " is writable, but its disk is write-protected",
			Next: "Lift the protection on the target and run `srpinit rescan`, or mount it read-only.",
		}
	case m.ReadOnly && !protected && m.asked != nil && !m.asked.ReadOnly:
		return Finding{
			Level: Degraded, Cause: CauseMountReadOnly,
			Text: "the mount on " + m.Path + " is read-only, which the config file does not ask for",
			Next: "Remount it for writing, or add ro to its options.",
		}
	}
	return Finding{}
}

// cutOff is the finding for a mount that does not reach g.
func (m mount) cutOff(g *group) Finding {
	f := Finding{
		Level: Failed, Cause: CauseMountNoPath,
		Text: fmt.Sprintf("the mount on %s cannot do I/O to %s", m.Path, g.label()),
	}
	if slices.ContainsFunc(g.members, func(path *member) bool { return path.active }) {
		f.Text += ", as it uses none of the paths that work"
		f.Next = "Bring its path back, or unmount it and mount it through a multipath map."
	}
	return f
}

// judgeWithoutDisk judges a mount of the config file that lies on no disk of a session.
func (d *diagnosis) judgeWithoutDisk(m mount) Finding {
	f := Finding{
		Level: Failed, Cause: CauseNotMounted, Text: "nothing is mounted on " + m.Path,
		Next: "`srpinit up` mounts it, or says why it cannot.",
	}
	ours := m.isOurs()
	switch {
	case m.Type == "":
	case d.Unreadable != nil && ours:
		f.Cause, f.Next = CauseUnreadable, ""
		f.Text = "the disk of the mount on " + m.Path + " is not among those that can be read"
	case m.Gone || ours && strings.HasPrefix(m.Device, "/dev/nbd"): // only an NBD device stays when its disk goes
		return m.lostDisk()
	case ours || d.onEmptyMap(m):
		f.Cause = CauseMountNoPath
		f.Text = "the mount on " + m.Path + " is on a device that has no path"
		f.Next = "`srpinit up` logs in again, and multipathd adds the paths as they return."
	default:
		f.Text = fmt.Sprintf("the mount on %s (%s) is not on an SRP disk", m.Path, m.Source)
		f.Next = "Unmount it, and run `srpinit up`."
	}
	return f
}

func (d *diagnosis) onEmptyMap(m mount) bool {
	return slices.ContainsFunc(m.Stack, func(device string) bool {
		under, mapped := multipath.MapUnder(d.block(device))
		return mapped && len(under.Paths()) == 0
	})
}
