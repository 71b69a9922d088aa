package attach

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/mad"
)

// DrainNamed returns the drained port that text names, by itself or as the destination of a TARGET. It is empty if
// there is none. A port whose drain has ended counts for as long as some of its paths are not back.
func (h *Host) DrainNamed(ctx context.Context, text string) (port string, err error) {
	table, _ := h.Drains.Read() // the planner warns of that
	if len(table) == 0 {
		return "", nil
	}
	all, _ := h.AttachedAnywhere(ctx) // Undrain reports that
	if namesController(text, all, table) {
		return "", nil
	}
	var ports []string
	for _, d := range table {
		if !d.Ended || len(awaited(d.Paths, all)) > 0 {
			ports = append(ports, d.Port)
		}
	}
	switch found := h.matchPorts(ctx, destinationOf(text), ports); len(found) {
	case 0:
		return "", nil
	case 1:
		return found[0], nil
	default:
		return "", severalPortsError(text, found)
	}
}

// destinationOf returns the target port that an add_target line or a root path states, and any other text as it is.
func destinationOf(text string) string {
	t, err := config.ParseTarget(text)
	switch {
	case err != nil || t.Form == config.FormHost:
		return text
	case t.Port != 0:
		return net.JoinHostPort(t.Host, strconv.Itoa(int(t.Port)))
	case t.DGID != mad.GID{}:
		return t.DGID.String()
	}
	return text
}

// CheckNotLocal fails if text is the name of a local port, which would otherwise pass for HOST:PORT.
func (h *Host) CheckNotLocal(text string) error {
	text = strings.TrimSpace(text)
	if !slices.ContainsFunc(h.adapterNames(), func(name string) bool { return strings.EqualFold(name, text) }) {
		return nil
	}
	return errcode.Wrap(errcode.BadInput, fmt.Errorf("%s is a local port, and is not drained", text),
		"To log in from it, name a TARGET and add --via "+text+".")
}

// awaited returns the drained paths that the end of their drain is to bring back.
func awaited(paths []resolve.DrainedPath, all []backend.Attachment) []resolve.DrainedPath {
	return slices.DeleteFunc(slices.Clone(paths), func(p resolve.DrainedPath) bool {
		return hasKey(all, p.Key) || p.LoggedOut && !hasService(all, p)
	})
}

func hasService(all []backend.Attachment, p resolve.DrainedPath) bool {
	return slices.ContainsFunc(all, func(a backend.Attachment) bool {
		return a.Frontend == backend.Kernel && a.IOCGUID == p.IOCGUID && a.IDExt == p.IDExt
	})
}

// Undrained is the outcome of [Host.Undrain].
type Undrained struct {
	// Ports is those that are no longer drained, even if their paths are not back.
	Ports []string
	// Sessions is those that have a working path on one of them again.
	Sessions []backend.Attachment
}

// Undrain ends the drains of ports from [Host.DrainNamed], and brings their paths back as they were.
// Those that fail stay in the table, for another call. Those on another drained port are among the failures, as skips.
func (h *Host) Undrain(ctx context.Context, ports []string) (Undrained, []error) {
	var all []backend.Attachment
	var due []resolve.DrainedPath
	var skips []error
	names := strings.Join(ports, " ")
	err := h.editDrains(ctx, func(table resolve.DrainTable) (err error) {
		all, err = h.AttachedAnywhere(ctx)
		due, skips = h.endDrains(table, ports, all)
		return err
	})
	if err != nil {
		return Undrained{}, []error{fmt.Errorf("end the drain of %s: %w", names, err)}
	}
	restored, failures := h.Kernel.Restore(ctx, due, all)
	for i, err := range failures {
		code, next := errcode.Classify(err)
		next += fmt.Sprintf(" The drain has ended, and `srpinit login %s` tries this path again.", names)
		failures[i] = errcode.Wrap(code, err, strings.TrimSpace(next))
	}
	if err := h.forgetRestored(ctx, restored); err != nil {
		failures = append(failures, err)
	}
	ours, failed := h.reopen(ctx, ports, all)
	return Undrained{Ports: ports, Sessions: append(restored, ours...)}, slices.Concat(failures, failed, skips)
}

// editDrains lets change work on the table in place, and stores it unless that fails.
func (h *Host) editDrains(ctx context.Context, change func(resolve.DrainTable) error) error {
	unlock, err := h.Drains.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	table, err := h.Drains.Read()
	if err != nil {
		return err
	}
	if err := change(table); err != nil {
		return err
	}
	return h.Drains.Write(table)
}

// endDrains marks drains as ended, and returns the paths to log in on.
func (h *Host) endDrains(
	table resolve.DrainTable, ports []string, all []backend.Attachment,
) (due []resolve.DrainedPath, skips []error) {
	for i, d := range table {
		table[i].Ended = d.Ended || slices.Contains(ports, d.Port)
	}
	for i, d := range table {
		if !slices.Contains(ports, d.Port) {
			continue
		}
		var own []resolve.DrainedPath
		for _, p := range d.Paths {
			other := slices.IndexFunc(table, func(d resolve.Drain) bool { return d.Covers(p.LocalPort, p.TargetPort) })
			switch {
			case other >= 0: // it passes to the drain of its other port
				table[other].Paths = append(table[other].Paths, p)
				skips = append(skips, table[other].Skip(p.LocalPort, p.TargetPort))
			case len(p.Login) == 0:
				h.log.Warn().Str("port", p.LocalPort).Stringer("controller", p.IOCGUID).
					Msg("the kernel did not show where another program's session led, so only that program can bring it back")
			default:
				own = append(own, p)
			}
		}
		table[i].Paths = awaited(own, all)
		due = append(due, table[i].Paths...)
	}
	return due, skips
}

func (h *Host) forgetRestored(ctx context.Context, restored []backend.Attachment) error {
	if len(restored) == 0 {
		return nil
	}
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	return h.editDrains(ctx, func(table resolve.DrainTable) error {
		for i, d := range table {
			table[i].Paths = slices.DeleteFunc(d.Paths, func(p resolve.DrainedPath) bool {
				return d.Ended && hasKey(restored, p.Key)
			})
		}
		return nil
	})
}

// reopen tells the daemon's sessions on some ports that their drains have ended, and returns those whose paths work.
func (h *Host) reopen(
	ctx context.Context, ports []string, all []backend.Attachment,
) (reopened []backend.Attachment, failures []error) {
	for _, a := range all {
		a, err := h.recall(ctx, a, ports)
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", a.Name, err))
		}
		if a.Frontend == backend.Kernel || !slices.ContainsFunc(ports, func(port string) bool { return usesPort(a, port) }) {
			continue
		}
		after, err := h.Daemon.ApplyDrains(ctx, a.Name)
		if err == nil {
			err = h.checkReopened(after, ports)
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", a.Name, err))
			continue
		}
		after.Reused = true
		reopened = append(reopened, after)
	}
	return reopened, failures
}

// recall has a session ask those of some ports that it awaits, and returns it as it then is.
// Otherwise a login to such a port would give the session's disks a second device.
// On InfiniBand, the session asks all its TARGETs.
func (h *Host) recall(ctx context.Context, a backend.Attachment, ports []string) (backend.Attachment, error) {
	for _, port := range ports {
		if !slices.Contains(a.Awaited, port) && !slices.ContainsFunc(a.Paths, backend.Path.OnFabric) {
			continue
		}
		after, err := h.Daemon.Recall(ctx, a.Name, port)
		if err != nil {
			return a, err
		}
		a = after
	}
	return a, nil
}

// checkReopened fails unless one of a's paths on some ports works.
func (h *Host) checkReopened(a backend.Attachment, ports []string) (err error) {
	for i, e := range endsOf(a) {
		if !slices.ContainsFunc(ports, e.has) || i >= len(a.PathStates) {
			continue
		}
		state := a.PathStates[i]
		if state.State == backend.Running || state.State == backend.Spare {
			return nil
		}
		if other, drained := h.Drains.Covers(e.local, e.target); drained {
			err = other.Skip(e.local, e.target)
			continue
		}
		err = fmt.Errorf("the path to %s from %s does not work: %s", e.target, e.local, cmp.Or(state.Reason, state.State))
		err = errcode.Wrap(errcode.Failed, err, "The drain has ended, and the daemon keeps trying this path.")
	}
	return err
}

// ForgetDrained marks the drained paths of the services that have no session left, so that the end of their drain
// does not attach those again. With some sessions, it looks only at their services. No drain ends.
func (h *Host) ForgetDrained(ctx context.Context, removed ...backend.Attachment) error {
	concerns := func(p resolve.DrainedPath) bool { return !p.LoggedOut && (len(removed) == 0 || hasService(removed, p)) }
	table, _ := h.Drains.Read() // a table that cannot be read has nothing to mark
	if !slices.ContainsFunc(table.Paths(), concerns) {
		return nil
	}
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	return h.editDrains(ctx, func(table resolve.DrainTable) error {
		left, err := h.Kernel.List(ctx)
		for _, d := range table {
			for i, p := range d.Paths {
				d.Paths[i].LoggedOut = p.LoggedOut || concerns(p) && !hasService(left, p)
			}
		}
		return err
	})
}
