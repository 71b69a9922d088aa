package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/blockdev"
	"github.com/srpinit/srpinit/internal/fanout"
)

// Logout flushes and removes attachments. Unless forced, it leaves those whose disks are in use.
func (h *Host) Logout(ctx context.Context, attachments []Attachment, force bool) (removed []Attachment, failures []error) {
	removed, err := fanout.Collect(parallelHosts, attachments, func(a Attachment) (Attachment, error) {
		if err := h.holder(a).logout(ctx, a, force); err != nil {
			if kind, _ := Diagnose(err); kind == TimedOut && errors.Is(err, blockdev.ErrFlush) {
				err = Fail(kind, err, AfterSlowFlush)
			}
			return a, fmt.Errorf("log out of %s: %w", a.Path, needsRoot(err))
		}
		return a, nil
	})
	return removed, append(Split(err), h.tune(ctx, removed)...)
}

// Undo logs out of what a login has just made, even if its deadline has passed.
func (h *Host) Undo(ctx context.Context, attachments []Attachment, force bool) (failures []error) {
	ctx, cancel := tidying(ctx)
	defer cancel()
	_, failures = h.Logout(ctx, slices.DeleteFunc(slices.Clone(attachments), func(a Attachment) bool { return a.Reused }), force)
	return failures
}

// AfterSlowFlush is the next step when a logout runs out of time.
const AfterSlowFlush = "The path may be down. --force logs out anyway, and loses what is not yet written."

// Settle returns a as it is after a moment's wait for its path. It starts the resident service if need be.
func (h *Host) Settle(ctx context.Context, a Attachment) Attachment {
	if a.State != Running && a.Frontend != Kernel {
		if settled, err := h.resident.Settle(ctx, a.Path); err == nil {
			return settled
		}
	}
	return a
}
