package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Logout flushes and removes attachments. Unless forced, it leaves those whose disks are in use.
func (h *Host) Logout(ctx context.Context, attachments []Attachment, force bool) (removed []Attachment, failures []error) {
	unlock, busy := h.lockLogouts(ctx, attachments, force)
	if busy == nil {
		defer unlock()
	}
	removed, err := fanout.Collect(resolve.ParallelHosts, attachments, func(a Attachment) (Attachment, error) {
		err := busy
		if err == nil {
			err = h.holder(a).logout(ctx, a, force)
		}
		if err != nil && !h.gone(ctx, a, err) {
			if kind := errcode.Of(err); kind == errcode.TimedOut && errors.Is(err, blockdev.ErrFlush) {
				err = errcode.Wrap(kind, err, AfterSlowFlush)
			}
			return a, fmt.Errorf("log out of %s: %w", a.Path, errcode.NeedsRoot(err))
		}
		return a, nil
	})
	return removed, append(errcode.Split(err), h.tune(ctx, removed)...)
}

// lockLogouts leaves out what claims no device: a socket, and a logout that is forced.
func (h *Host) lockLogouts(ctx context.Context, attachments []Attachment, force bool) (unlock func(), err error) {
	var names []string
	for _, a := range attachments {
		if a.Frontend != Socket && !force {
			names = append(names, a.Path)
		}
	}
	return h.driver.LockLogouts(ctx, names)
}

// gone reports whether another process has logged a out, which is all that was asked for.
func (h *Host) gone(ctx context.Context, a Attachment, failure error) bool {
	if kind := errcode.Of(failure); a.Frontend == Kernel || kind != errcode.NotFound {
		return false
	}
	left, err := h.resident.Attached(ctx)
	return err == nil && !slices.ContainsFunc(left, func(b Attachment) bool { return b.Path == a.Path })
}

// loginWait is our choice: how long a logout waits for the kernel's logins that are under way.
const loginWait = 20 * time.Second

// AwaitLogins lets those end, so that a logout sees their sessions. They may be of a process that has been killed.
func (h *Host) AwaitLogins(ctx context.Context) {
	limit := loginWait
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errors.New("the kernel is still at it"))
	defer cancel()
	if err := h.driver.AwaitLogins(ctx); err != nil {
		h.log.Warn().Err(err).Msg("a session may still appear")
	}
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
