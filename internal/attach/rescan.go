package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Rescan has attachments pick up added, removed and grown LUNs, and returns them as they then are.
func (h *Host) Rescan(ctx context.Context, attachments []Attachment) (rescanned []Attachment, failures []error) {
	type result struct {
		Attachment
		err error
	}
	for i, r := range fanout.Map(resolve.ParallelHosts, attachments, func(a Attachment) (r result) {
		r.Attachment, r.err = h.holder(a).rescan(ctx, a)
		return r
	}) {
		if r.Path != "" {
			rescanned = append(rescanned, r.Attachment)
			h.logRemovals(attachments[i], r.Attachment)
		}
		if r.err != nil {
			failures = append(failures, fmt.Errorf("rescan %s: %w", attachments[i].Path, errcode.NeedsRoot(r.err)))
		}
	}
	return rescanned, append(failures, h.tune(ctx, rescanned)...)
}

func (h *Host) logRemovals(before, after Attachment) {
	for _, old := range before.Disks {
		if !slices.ContainsFunc(after.Disks, func(d Disk) bool { return d.Number == old.Number && d.WWID == old.WWID }) {
			h.log.Warn().Str("path", after.Path).Uint64("lun", old.Number).Str("wwid", old.WWID).Msg("removed a disk that is no longer behind its LUN")
		}
	}
}

// ErrNoPath refuses work that needs a session's target.
var ErrNoPath = errcode.Wrap(errcode.TimedOut, errors.New("its path is down"), "`srpinit status` shows why.")
