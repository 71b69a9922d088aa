package health

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/wire"
)

// Diagnose judges a host. It reads sysfs and the table of mounts, and waits for no disk and no other process.
func Diagnose(in Input) Report { return diagnose(in, multipath.Map.FailedPaths) }

// diagnosis is a report in the making.
type diagnosis struct {
	Input
	failedPaths func(multipath.Map) ([]string, error)

	targets  []*target
	groups   []*group
	findings []Finding
}

func diagnose(in Input, failedPaths func(multipath.Map) ([]string, error)) Report {
	d := &diagnosis{Input: in, failedPaths: failedPaths}
	if in.Unreadable != nil {
		d.add(false, Finding{
			Level: Failed, Cause: CauseUnreadable, Next: errcode.Hint(in.Unreadable),
			Text: fmt.Sprint("not all sessions can be read: ", in.Unreadable),
		})
	}
	d.findTargets()
	for _, t := range d.targets {
		t.dropRemovedPaths()
	}
	d.findDisks()
	for _, t := range d.targets {
		d.judgeTarget(t)
		d.judgeProtection(t)
	}
	for _, g := range d.groups {
		d.judgeDisk(g)
	}
	mounts := d.judgeMounts()
	return d.report(mounts)
}

// WithBrokenConfig returns r with the finding that it was made without the config file, which has that failure.
func (r Report) WithBrokenConfig(err error) Report {
	r.Level = max(r.Level, Degraded)
	r.Findings = append(slices.Clip(r.Findings), Finding{
		Level: Degraded, Cause: CauseConfigBroken, Next: "Mend the file. `srpinit up --dry-run` checks it.",
		Text: wire.Line("what the config file asks for is not known: " + err.Error()),
	})
	return r
}

// add notes a finding. What is optional is at most degraded.
func (d *diagnosis) add(optional bool, f Finding) {
	f.Level = limit(f.Level, optional)
	f.Text = wire.Line(f.Text)
	f.Next = wire.Line(f.Next)
	d.findings = append(d.findings, f)
}

func limit(l Level, optional bool) Level {
	if optional {
		return min(l, Degraded)
	}
	return l
}

func (d *diagnosis) report(mounts []Mount) Report {
	slices.SortStableFunc(d.findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(b.Level, a.Level), slices.Index(Causes, a.Cause)-slices.Index(Causes, b.Cause))
	})
	r := Report{Findings: d.findings, Mounts: mounts, Drains: d.Drains, Unreadable: d.Unreadable}
	ofTarget := make(map[string]Level)
	ofDisk := make(map[*group]Level)
	for _, f := range d.findings {
		r.Level = max(r.Level, f.Level)
		ofTarget[f.Target] = max(ofTarget[f.Target], f.Level)
		ofDisk[f.disk] = max(ofDisk[f.disk], f.Level)
	}
	for _, g := range d.groups {
		g.Level = max(g.Level, ofDisk[g])
		r.Disks = append(r.Disks, g.Disk)
	}
	for _, t := range d.targets {
		t.Level = ofTarget[t.Name]
		r.Targets = append(r.Targets, t.Target)
	}
	return r
}

func countWorking(paths []Path) (n int) {
	for _, p := range paths {
		if p.Works {
			n++
		}
	}
	return n
}

// because appends a reason, if there is one.
func because(text, reason string) string {
	if reason == "" {
		return text
	}
	return text + ": " + reason
}

func addOnce[T comparable](list []T, item T) []T {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}
