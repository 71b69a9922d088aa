package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Logout flushes and removes attachments. Unless forced, it leaves those whose disks are in use.
func (h *Host) Logout(
	ctx context.Context, attachments []backend.Attachment, force bool,
) (removed []backend.Attachment, failures []error) {
	removed, failures = h.logOutReleasing(ctx, attachments, force)
	if len(removed) == 0 {
		return removed, failures
	}
	if err := h.ForgetDrained(ctx, removed...); err != nil { // not under the sessions' locks, which a drain takes last
		failures = append(failures, err)
	}
	return removed, failures
}

func (h *Host) logOutLocked(
	ctx context.Context, attachments []backend.Attachment, force bool,
) (removed []backend.Attachment, failures []error) {
	unlock, busy := h.lockLogouts(ctx, attachments, force)
	if busy == nil {
		defer unlock()
	}
	logOut := func(a backend.Attachment) (backend.Attachment, error) {
		err := busy
		if err == nil {
			err = h.backendOf(a).Logout(ctx, a, force)
		}
		if err != nil && !h.gone(ctx, a, err) {
			if errcode.Of(err) == errcode.TimedOut && errors.Is(err, blockdev.ErrFlush) {
				err = errcode.Wrap(errcode.TimedOut, err, backend.AfterSlowFlush)
			}
			return a, fmt.Errorf("log out of %s: %w", a.Name, explainPermission(a, err))
		}
		return a, nil
	}
	removed, err := fanout.Collect(resolve.ParallelHosts, attachments, logOut)
	return removed, append(errcode.Split(err), h.Kernel.TuneAfter(ctx, removed)...)
}

// explainPermission advises root after a lack of permission, unless a is a socket, which any user may have.
func explainPermission(a backend.Attachment, err error) error {
	if a.Frontend == backend.Socket {
		return err
	}
	return errcode.NeedsRoot(err)
}

// lockLogouts keeps two logouts of one session from claiming its devices at once.
// It leaves out what claims no device: a socket, and a logout that is forced.
func (h *Host) lockLogouts(
	ctx context.Context, attachments []backend.Attachment, force bool,
) (unlock func(), err error) {
	var names []string
	for _, a := range attachments {
		if a.Frontend != backend.Socket && !force {
			names = append(names, a.Name)
		}
	}
	return h.Driver.LockLogouts(ctx, names)
}

// gone reports whether another process has logged a out, which is all that was asked for.
func (h *Host) gone(ctx context.Context, a backend.Attachment, failure error) bool {
	if a.Frontend == backend.Kernel || errcode.Of(failure) != errcode.NotFound {
		return false
	}
	left, err := h.Daemon.List(ctx)
	return err == nil && !slices.ContainsFunc(left, func(b backend.Attachment) bool { return b.Name == a.Name })
}

// Rollback logs out of what a login has just made, even if its deadline has passed.
func (h *Host) Rollback(ctx context.Context, attachments []backend.Attachment, force bool) (failures []error) {
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	made := slices.DeleteFunc(slices.Clone(attachments), func(a backend.Attachment) bool { return a.Reused })
	_, failures = h.Logout(ctx, made, force)
	return failures
}

// Settle returns a as it is after a moment's wait for its path. It starts the daemon if need be.
func (h *Host) Settle(ctx context.Context, a backend.Attachment) backend.Attachment {
	if a.State != backend.Running && a.Frontend != backend.Kernel {
		if settled, err := h.Daemon.Settle(ctx, a.Name); err == nil {
			return settled
		}
	}
	return a
}
