package attach

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Tend looks after the kernel's sessions until ctx ends. The daemon does that for its own.
func (h *Host) Tend(ctx context.Context) { h.Kernel.Tend(ctx) }

// Tended reports whether a's LUNs are srpinit's to look after: it has made the session, or a config file uses it.
func Tended(a backend.Attachment) bool { return a.Ours || kernel.SessionOf(a).Tended() }

// Rescan has attachments pick up added, removed and grown LUNs and changes of write protection, and returns them as
// they then are. An idle disk that has shrunk or been swapped gives way to a new one.
func (h *Host) Rescan(
	ctx context.Context, attachments []backend.Attachment,
) (rescanned []backend.Attachment, failures []error) {
	notes := h.lvmNotesOn(attachments)
	rescanned, failures = h.rescan(ctx, attachments, true)
	notes.forget(lostDevices(attachments, rescanned))
	return rescanned, failures
}

// Refresh is [Host.Rescan] for a caller that nobody has asked to replace a kernel disk.
func (h *Host) Refresh(
	ctx context.Context, attachments []backend.Attachment,
) (rescanned []backend.Attachment, failures []error) {
	return h.rescan(ctx, attachments, false)
}

func (h *Host) rescan(
	ctx context.Context, attachments []backend.Attachment, replace bool,
) (rescanned []backend.Attachment, failures []error) {
	byKernel, byDaemon := byBackend(attachments)
	rescanned, failures = h.Kernel.RescanAll(ctx, byKernel, replace)
	more, moreFailures := each("rescan", byDaemon, func(a backend.Attachment) (backend.Attachment, error) {
		after, err := h.byDaemon.Rescan(ctx, a)
		if after.Name != "" {
			h.logRemovals(a, after)
		}
		return after, err
	})
	return append(rescanned, more...), slices.Concat(failures, moreFailures, h.Kernel.TuneAfter(ctx, rescanned))
}

// Retire removes luns from sessions, on all their paths and with their idle maps, until a login names them.
// Unless forced, a LUN stays if it is in use, or is still mapped and cannot be flushed.
func (h *Host) Retire(
	ctx context.Context, sessions []backend.Attachment, luns []uint64, force bool,
) (after []backend.Attachment, failures []error) {
	paths := pathsTo(h.withOtherPaths(ctx, sessions), func(_ backend.Attachment, lun uint64) bool {
		return slices.Contains(luns, lun)
	})
	h.releaseLUNs(ctx, paths, force)
	held := h.layersByPath(paths)
	notes := h.lvmNotesOn(paths)
	byKernel, byDaemon := byBackend(sessions)
	if len(byKernel) > 0 {
		after, failures = h.Kernel.Retire(ctx, byKernel, luns, force)
	}
	more, moreFailures := each("retire LUNs of", byDaemon, func(a backend.Attachment) (backend.Attachment, error) {
		return h.byDaemon.Retire(ctx, a, luns, force)
	})
	lost := lostDevices(paths, slices.Concat(after, more))
	h.abandon(held, lost)
	notes.forget(lost)
	return append(after, more...), slices.Concat(failures, moreFailures, h.Kernel.TuneAfter(ctx, after))
}

// Limit removes all but luns from those of sessions that are ours. None means all. A LUN that is in use stays.
func (h *Host) Limit(
	ctx context.Context, sessions []backend.Attachment, luns []uint64,
) (after []backend.Attachment, failures []error) {
	unwanted := pathsTo(sessions, func(a backend.Attachment, lun uint64) bool {
		return a.Ours && len(luns) > 0 && !slices.Contains(luns, lun)
	})
	h.releaseLUNs(ctx, unwanted, false)
	notes := h.lvmNotesOn(unwanted)
	byKernel, byDaemon := byBackend(sessions)
	after, failures = h.Kernel.Limit(ctx, byKernel, luns)
	more, moreFailures := each("limit the LUNs of", byDaemon, func(a backend.Attachment) (backend.Attachment, error) {
		return h.byDaemon.Limit(ctx, a, luns)
	})
	notes.forget(lostDevices(unwanted, slices.Concat(after, more)))
	return append(after, more...), append(failures, moreFailures...)
}

func byBackend(attachments []backend.Attachment) (byKernel, byDaemon []backend.Attachment) {
	for _, a := range attachments {
		if a.Frontend == backend.Kernel {
			byKernel = append(byKernel, a)
		} else {
			byDaemon = append(byDaemon, a)
		}
	}
	return byKernel, byDaemon
}

// each changes all sessions at once. A change may return both a session and an error.
func each(
	doing string, sessions []backend.Attachment, change func(backend.Attachment) (backend.Attachment, error),
) (after []backend.Attachment, failures []error) {
	type result struct {
		backend.Attachment
		err error
	}
	results := fanout.Map(resolve.ParallelHosts, sessions, func(a backend.Attachment) (r result) {
		r.Attachment, r.err = change(a)
		return r
	})
	for i, r := range results {
		if r.Name != "" {
			after = append(after, r.Attachment)
		}
		if r.err != nil {
			failures = append(failures, fmt.Errorf("%s %s: %w", doing, sessions[i].Name, explainPermission(sessions[i], r.err)))
		}
	}
	return after, failures
}

func (h *Host) logRemovals(before, after backend.Attachment) {
	for _, old := range before.Disks {
		if !slices.ContainsFunc(after.Disks, func(d backend.Disk) bool {
			return d.Number == old.Number && d.WWID == old.WWID
		}) {
			h.log.Warn().Str("path", after.Name).Uint64("lun", old.Number).Str("wwid",
				old.WWID).Msg("removed a disk that is no longer behind its LUN")
		}
	}
}
