package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/volume"
)

// checkDisks looks at the disks of some sessions over all their paths.
func (d *doctor) checkDisks(ctx context.Context, c *Checkup, sessions []backend.Attachment) {
	all, disks := backend.Volumes(d.Driver.Root, d.attached...), backend.Volumes(d.Driver.Root, sessions...)
	for _, disk := range disks {
		if err := volume.Clash(disk, all); err != nil {
			c.fail(StepLUNs, errcode.Wrap(errcode.Failed, err, backend.AfterClash))
		}
	}
	seen := make(map[string]bool)
	for _, disk := range disks {
		if disk.Kernel && (disk.WWID == "" || !seen[disk.WWID]) {
			seen[disk.WWID] = true
			d.checkMultipath(ctx, c, volume.WithWWID(disk, all))
		}
	}
	for _, a := range sessions {
		if a.Frontend == backend.Kernel {
			d.checkTimers(c, a)
		}
	}
}

func (d *doctor) checkMultipath(ctx context.Context, c *Checkup, paths []volume.Disk) {
	name := fmt.Sprintf("LUN %d", paths[0].LUN)
	for _, path := range paths {
		if m, mapped := multipath.MapOn(path.Device); mapped {
			c.pass(StepMultipath, "%s is %s, with %d of its %d paths", name, m.Path, len(m.Paths()), len(paths))
			c.warn(StepMultipath, d.Kernel.CheckMap(ctx, m))
			return
		}
	}
	used := slices.ContainsFunc(paths, volume.Disk.Claimed)
	switch mode := d.Config.Multipath; {
	case mode == config.MultipathRequired && used:
		c.fail(StepMultipath, errcode.Wrap(errcode.Failed,
			fmt.Errorf("%s is in use without a map, although multipath is required", name),
			"Release it, and run `srpinit up`."))
	case mode == config.MultipathOff:
		c.skip(StepMultipath, "it is off")
	case len(paths) == 1 && mode == config.MultipathAuto:
		c.skip(StepMultipath, "%s has one path", name)
	case used:
		c.warn(StepMultipath, errcode.Wrap(errcode.Failed,
			fmt.Errorf("%s has %d paths, but is used through one", name, len(paths)),
			"With multipathd running, release it and run `srpinit up`."))
	case d.checkMultipathd(ctx, c):
		c.skip(StepMultipath, "%s has no map, and is not in use", name)
	}
}

// checkMultipathd reports whether it runs.
func (d *doctor) checkMultipathd(ctx context.Context, c *Checkup) bool {
	if d.Kernel.Multipathd().Running(ctx) {
		return true
	}
	const next = "Install multipath-tools, and start multipathd."
	if d.Config.Multipath == config.MultipathRequired {
		c.fail(StepMultipath, errcode.Wrap(errcode.Failed,
			fmt.Errorf("multipath is required, but %w", multipath.ErrNotRunning), next))
	} else {
		c.warn(StepMultipath, errcode.Wrap(errcode.Failed,
			fmt.Errorf("%w, so a mount uses only one path", multipath.ErrNotRunning), next))
	}
	return false
}

// checkTimers warns of a session that would hold a map's I/O back, or fail that of a disk without one.
func (d *doctor) checkTimers(c *Checkup, a backend.Attachment) {
	const shortWait = 60 // our choice: the seconds that tell the two kinds of timers apart
	timers, err := d.Driver.Timers(kernel.SessionOf(a))
	if err != nil {
		return
	}
	next := "Unless you have set the timers yourself, `srpinit rescan` adjusts them."
	if !a.Ours {
		next = "Another program made the session, so srpinit does not change its timers."
	}
	var mapped, bare bool
	for _, disk := range backend.Volumes(d.Driver.Root, a) {
		_, hasMap := multipath.MapOn(disk.Device)
		mapped = mapped || hasMap && len(volume.WithWWID(disk, backend.Volumes(d.Driver.Root, d.attached...))) > 1
		bare = bare || !hasMap && disk.Used()
	}
	switch wait := ibsrp.Wait(timers); {
	case bare && wait < shortWait:
		err = fmt.Errorf("%s has a disk in use without a map, and fails its I/O after %d s without the path", a.Name, wait)
	case mapped && wait >= shortWait:
		err = fmt.Errorf("%s holds I/O back for %d s before a map may use another path", a.Name, wait)
		if bare {
			next = "The delay protects another disk of the session, which is used without a map. " +
				"Give that disk a map too."
		}
	default:
		return
	}
	c.warn(StepMultipath, errcode.Wrap(errcode.Failed, err, next))
}

// checkMultipath is the last step of a TARGET.
func (v *visit) checkMultipath(ctx context.Context) {
	switch {
	case len(v.inspected) > 0:
		v.checkDisks(ctx, &v.Checkup, v.inspected)
	case !v.inKernel:
	case v.Config.Multipath == config.MultipathOff:
		v.skip(StepMultipath, "it is off")
	case len(v.requests)+len(v.Paths) <= 2 && v.Config.Multipath == config.MultipathAuto:
		v.skip(StepMultipath, "there is one path")
	case v.checkMultipathd(ctx, &v.Checkup):
		v.pass(StepMultipath, "multipathd runs")
	}
}
