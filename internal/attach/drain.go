package attach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Drained is the outcome of [Host.Drain].
type Drained struct {
	// Port is as status prints it. It is empty if nothing has been changed.
	Port string
	// Ended is the kernel's sessions that have been logged out, and Moved the daemon's that no longer use the port.
	Ended, Moved []backend.Attachment
}

// Drain takes a local port or a target port out of use until [Host.Undrain]. Unless forced, it does so only if no
// disk's user would notice, and otherwise changes nothing. h must not be limited to one local port.
func (h *Host) Drain(ctx context.Context, name string, force bool) (Drained, []error) {
	unlock, err := h.Drains.Lock(ctx) // held to the end, or two drains could each count on the other's paths
	if err != nil {
		return Drained{}, []error{err}
	}
	defer unlock()
	h.Kernel.AwaitLogins(ctx)
	table, tableErr := h.Drains.Read()
	all, err := h.AttachedAnywhere(ctx)
	if tableErr != nil || err != nil && !force {
		return Drained{}, []error{errors.Join(tableErr, err)}
	}
	port, err := h.findPort(ctx, name, all, table)
	if err != nil {
		return Drained{}, []error{err}
	}
	d := &drain{Host: h, port: port, force: force, table: table}
	failures := d.run(ctx)
	if len(failures) == 0 && d.hasKernelSessions(ctx) { // a login has ended just before the table was written
		failures = d.run(ctx)
	}
	for i, err := range failures {
		failures[i] = fmt.Errorf("drain %s: %w", port, err)
	}
	return d.result, failures
}

// drain is one call of [Host.Drain].
type drain struct {
	*Host
	port   string
	force  bool
	table  resolve.DrainTable
	result Drained
}

func (d *drain) hasKernelSessions(ctx context.Context) bool {
	sessions, _ := d.Kernel.List(ctx) // it has just been read
	return slices.ContainsFunc(sessions, func(a backend.Attachment) bool { return usesPort(a, d.port) })
}

// run first does all that may refuse the drain, and only then what cannot be undone.
func (d *drain) run(ctx context.Context) []error {
	all, err := d.AttachedAnywhere(ctx)
	if err != nil && !d.force {
		return []error{err}
	}
	all = d.Kernel.Check(ctx, all)
	var leaving, moving, staying []backend.Attachment
	for _, a := range all {
		_, drained := d.table.Covers(a.Port, a.Address)
		switch uses := usesPort(a, d.port); {
		case uses && a.Frontend == backend.Kernel:
			leaving = append(leaving, a)
		case uses:
			moving = append(moving, a)
		case a.Frontend == backend.Kernel && !drained: // another program may have logged in on a drained port
			staying = append(staying, a)
		}
	}
	unlock, err := d.lockLogouts(ctx, leaving, d.force)
	if err != nil {
		return []error{errcode.NeedsRoot(err)}
	}
	defer unlock()
	if err := d.check(ctx, leaving, moving, staying); err != nil {
		return []error{err}
	}
	release, err := d.Kernel.Quiesce(ctx, leaving, d.force)
	if err != nil {
		return []error{errcode.NeedsRoot(err)}
	}
	defer release()

	before := d.table
	if err := d.record(leaving, all); err != nil {
		return []error{err}
	}
	moved, err := d.move(ctx, moving)
	if err != nil && !d.force {
		return []error{errors.Join(err, d.undo(ctx, before, moved))}
	}
	ended, failures := d.Kernel.Drain(ctx, leaving)
	if len(ended) == 0 && len(failures) > 0 && errors.Is(failures[0], fs.ErrPermission) { // only force gets this far
		return []error{errors.Join(failures[0], d.undo(ctx, before, moved))}
	}
	d.warnOfOthers(ended)
	d.result = Drained{Port: d.port, Ended: append(d.result.Ended, ended...), Moved: moved}
	return append(errcode.Split(err), failures...)
}

func (d *drain) check(ctx context.Context, leaving, moving, staying []backend.Attachment) error {
	if d.force {
		return nil
	}
	if dest, err := netip.ParseAddrPort(d.port); err == nil {
		for _, a := range staying {
			if kernel.SessionOf(a).MayLeadTo(dest) {
				err := fmt.Errorf("the kernel does not show whether %s leads there", a.Name)
				return errcode.Wrap(errcode.InUse, err, "Drain its local port instead. --force drains only the other paths.")
			}
		}
	}
	if err := d.Kernel.CheckDrain(ctx, leaving, staying); err != nil {
		return err
	}
	for _, a := range moving {
		if err := d.Daemon.CanDrain(ctx, a.Name, d.port); err != nil {
			return fmt.Errorf("%s: %w", a.Name, err)
		}
	}
	return nil
}

// record writes the drain and its sessions to the table, so that nothing logs in again once they have gone.
func (d *drain) record(leaving, all []backend.Attachment) error {
	entry := resolve.Drain{Port: d.port, Since: time.Now()}
	var table resolve.DrainTable
	for _, old := range d.table {
		old.Paths = slices.DeleteFunc(slices.Clone(old.Paths), func(p resolve.DrainedPath) bool {
			return hasKey(leaving, p.Key)
		})
		switch {
		case old.Port != d.port:
			table = append(table, old)
		case old.Ended:
			entry.Paths = old.Paths
		default:
			entry = old
		}
	}
	for _, a := range leaving {
		entry.Paths = append(entry.Paths, kernel.Remember(a, all))
	}
	table = append(table, entry)
	d.table = table
	return d.Drains.Write(d.table)
}

func hasKey(sessions []backend.Attachment, key string) bool {
	return slices.ContainsFunc(sessions, func(a backend.Attachment) bool { return a.Key() == key })
}

// move has the daemon take its sessions off the port. Unless forced, it stops at the first that cannot leave.
func (d *drain) move(ctx context.Context, sessions []backend.Attachment) (moved []backend.Attachment, _ error) {
	apply := d.Daemon.ApplyDrains
	if d.force {
		apply = d.Daemon.ForceDrains
	}
	var failures []error
	for _, a := range sessions {
		after, err := apply(ctx, a.Name)
		if err == nil {
			moved = append(moved, after)
			continue
		}
		failures = append(failures, fmt.Errorf("%s: %w", a.Name, err))
		if !d.force {
			break
		}
	}
	return moved, errors.Join(failures...)
}

// undo puts the table back, and lets the sessions that have moved use the port again.
func (d *drain) undo(ctx context.Context, before resolve.DrainTable, moved []backend.Attachment) error {
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	d.table = before
	err := d.Drains.Write(before)
	for _, a := range moved {
		_, _ = d.Daemon.ApplyDrains(ctx, a.Name) // the daemon reads the table again by itself
	}
	return err
}

func (d *drain) warnOfOthers(ended []backend.Attachment) {
	if slices.ContainsFunc(ended, func(a backend.Attachment) bool { return !a.Ours }) {
		d.log.Warn().Str("port", d.port).
			Msg("another program made some of these sessions; if it still runs, as srp_daemon may, it can log in again")
	}
}

// LeaveMaps takes the disks of kernel sessions out of their multipath maps, so that those no longer hold them.
// It records no drain, and the caller has seen that nothing needs these paths.
func (h *Host) LeaveMaps(ctx context.Context, sessions []backend.Attachment) error {
	return errcode.NeedsRoot(h.Kernel.LeaveMaps(ctx, sessions))
}
