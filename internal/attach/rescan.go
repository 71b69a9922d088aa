package attach

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Rescan has attachments pick up added, removed and grown LUNs, and returns them as they then are.
func (h *Host) Rescan(
	ctx context.Context, attachments []backend.Attachment,
) (rescanned []backend.Attachment, failures []error) {
	type result struct {
		backend.Attachment
		err error
	}
	results := fanout.Map(resolve.ParallelHosts, attachments, func(a backend.Attachment) (r result) {
		r.Attachment, r.err = h.backendOf(a).Rescan(ctx, a)
		return r
	})
	for i, r := range results {
		if r.Name != "" {
			rescanned = append(rescanned, r.Attachment)
			h.logRemovals(attachments[i], r.Attachment)
		}
		if r.err != nil {
			err := explainPermission(attachments[i], r.err)
			failures = append(failures, fmt.Errorf("rescan %s: %w", attachments[i].Name, err))
		}
	}
	return rescanned, append(failures, h.Kernel.TuneAfter(ctx, rescanned)...)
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
