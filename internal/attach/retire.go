package attach

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
)

// RetireKnown is [Host.Retire] for numbers that a person has typed. It retires a LUN only where it has or has had a
// disk, so that a mistake keeps no future disk out. A LUN that none of chosen knows is a failure.
// all has the other paths of chosen.
func (h *Host) RetireKnown(
	ctx context.Context, chosen, all []backend.Attachment, luns []uint64, force bool,
) (after []backend.Attachment, failures []error) {
	luns = slices.Compact(slices.Sorted(slices.Values(luns)))
	type batch struct {
		luns     []uint64
		sessions []backend.Attachment
	}
	var batches []batch
	for _, a := range chosen {
		had := h.lunsKnownTo(a, all)
		known := slices.DeleteFunc(slices.Clone(luns), func(n uint64) bool { return !slices.Contains(had, n) })
		i := slices.IndexFunc(batches, func(b batch) bool { return slices.Equal(b.luns, known) })
		if i < 0 {
			i = len(batches)
			batches = append(batches, batch{luns: known})
		}
		batches[i].sessions = append(batches[i].sessions, a)
	}
	for _, b := range batches {
		if len(b.luns) == 0 {
			continue
		}
		changed, refused := h.Retire(ctx, b.sessions, b.luns, force)
		after = slices.DeleteFunc(after, func(old backend.Attachment) bool {
			return slices.ContainsFunc(changed, func(a backend.Attachment) bool { return sameName(a, old) })
		})
		after, failures = append(after, changed...), append(failures, refused...)
	}
	for _, lun := range luns {
		if !slices.ContainsFunc(batches, func(b batch) bool { return slices.Contains(b.luns, lun) }) {
			err := fmt.Errorf("there is no disk at LUN %d, so it is not retired", lun)
			failures = append(failures, errcode.Wrap(errcode.NotFound, err, "`srpinit status` shows the LUNs."))
		}
	}
	return after, failures
}

// lunsKnownTo returns the LUNs at which a has or has had a disk. The kernel's paths to one service count as one.
func (h *Host) lunsKnownTo(a backend.Attachment, all []backend.Attachment) []uint64 {
	luns := slices.Concat(a.Retired, a.Removed)
	disks := a.Disks
	if a.Frontend == backend.Kernel {
		luns = append(luns, h.Driver.Removed(kernel.SessionOf(a))...)
		for _, other := range all {
			if other.Frontend == backend.Kernel && other.IOCGUID == a.IOCGUID && other.IDExt == a.IDExt {
				disks = slices.Concat(disks, other.Disks)
			}
		}
	}
	for _, d := range disks {
		luns = append(luns, d.Number)
	}
	return luns
}
