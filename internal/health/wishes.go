package health

import (
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
)

// dropRemovedPaths stops wanting the paths to the ports that the config file no longer has, unless they carry I/O.
func (t *target) dropRemovedPaths() {
	t.Paths = slices.DeleteFunc(t.Paths, func(p Path) bool {
		carries := p.State == backend.Running || p.State == Stalled
		return !carries && slices.Contains(t.asked.Removed[p.id.key], p.TargetPort)
	})
	t.Wanted, t.Running = max(len(t.Paths), t.asked.MinPaths), countWorking(t.Paths)
}

// judgeProtection notes the sessions that take writes although the config file forbids that.
func (d *diagnosis) judgeProtection(t *target) {
	var names []string
	for _, a := range t.sessions {
		if slices.ContainsFunc(a.Disks, func(disk backend.Disk) bool { return !disk.ReadOnly && disk.Problem == "" }) {
			names = append(names, a.Name)
		}
	}
	if !t.asked.ReadOnly || len(names) == 0 {
		return
	}
	slices.SortFunc(names, compareNames)
	d.addToTarget(t, Finding{
		Level: Degraded, Cause: CauseWritable,
		Text: fmt.Sprintf("%s is attached for writing (%s), but the config file says read_only",
			t.label(), strings.Join(names, ", ")),
		Next: "Unmount its disks, run `srpinit logout " + t.Name + "`, and then `srpinit up`.",
	})
}
