package daemon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/session"
)

// settleTime is our choice. It covers a takeover with the default packet lifetime.
const settleTime = 5 * time.Second

func (k *kept) settle(ctx context.Context) session.State {
	ctx, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	for {
		if state, _ := k.State(); state != session.Paused || ctx.Err() != nil {
			return state
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// extend adds the LUNs of another login that have no disk yet, and touches no other.
// It does not make the session want them: the caller does that with widen, if the login succeeds.
func (k *kept) extend(ctx context.Context, other *attach.Service) []error {
	if state, _ := k.State(); state != session.Running {
		// A new address may be the only way to the target, so the session needs it before the scan.
		paths := k.Service()
		paths.Paths = other.Paths
		if err := k.widen(paths); err != nil {
			return []error{err}
		}
	}
	if k.settle(ctx) != session.Running {
		return []error{attach.ErrNoPath}
	}
	luns, err := k.LUNs(ctx, other.LUNs...)
	if err != nil {
		err = fmt.Errorf("scan for disks: %w", err)
	}
	for _, d := range k.list() {
		luns = slices.DeleteFunc(luns, d.sameLUN)
	}
	if len(luns) == 0 {
		return []error{err}
	}
	return append(k.addRequested(ctx, luns, other), err)
}

// addRequested is add for disks that the session does not want yet. The record has other while they are added,
// so that it never has a disk that it does not want. If none can be added, the record is as before.
func (k *kept) addRequested(ctx context.Context, luns []*session.LUN, other *attach.Service) []error {
	k.change(func() { k.requested = other })
	failures := k.add(ctx, luns, false)
	k.change(func() { k.requested = nil })
	if len(failures) == len(luns) {
		failures = append(failures, k.save())
	}
	return failures
}

func (d *disk) sameLUN(l *session.LUN) bool { return l.Info().Number == d.lun.Info().Number }

// rescan adds, grows and removes disks. One with a problem goes if nobody uses it, and then its LUN is free for another.
func (k *kept) rescan(ctx context.Context, unused []string) (failures []error) {
	if k.settle(ctx) != session.Running {
		return []error{attach.ErrNoPath}
	}
	luns, err := k.Scan(ctx)
	whole := err == nil || errcode.Of(err) == errcode.NotFound
	if !whole {
		failures = append(failures, err)
	}
	for _, d := range k.list() {
		listed := slices.ContainsFunc(luns, d.sameLUN)
		if listed {
			if err := d.lun.Refresh(ctx); err != nil && !errors.Is(err, session.ErrChanged) {
				failures = append(failures, err)
			}
		}
		var now attach.Disk
		k.change(func() { d.unlisted = !listed && whole; now = d.describeLocked() })
		readable := now.Problem == "" || now.Unfenced()
		if readable || d.exposure.inUse() || now.Device != "" && !slices.Contains(unused, now.Device) {
			luns = slices.DeleteFunc(luns, d.sameLUN)
			continue
		}
		k.log.Warn().Uint64("lun", now.Number).Str("because", now.Problem).Msg("removing a disk")
		failures = append(failures, d.exposure.remove())
		d.exposure.wait()
		k.forget(d)
	}
	failures = append(failures, k.add(ctx, luns, false)...)
	for _, d := range k.list() { // now that the record has the new sizes
		d.export.Grow(d.lun.Info().Size)
	}
	return failures
}
