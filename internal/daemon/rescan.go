package daemon

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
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

// extend adds the wanted LUNs that have no disk yet, and touches no other.
func (k *kept) extend(ctx context.Context) []error {
	if k.settle(ctx) != session.Running {
		return []error{attach.ErrNoPath}
	}
	luns, err := k.Scan(ctx)
	if kind, _ := attach.Diagnose(err); kind == attach.NotFound { // the caller knows which of them it has named
		err = nil
	}
	for _, d := range k.list() {
		luns = slices.DeleteFunc(luns, d.sameLUN)
	}
	return append(k.add(ctx, luns, false), err)
}

func (d *disk) sameLUN(l *session.LUN) bool { return l.Info().Number == d.lun.Info().Number }

// rescan adds, grows and removes disks. One with a problem goes if nobody uses it, and then its LUN is free for another.
func (k *kept) rescan(ctx context.Context, unused []string) (failures []error) {
	if k.settle(ctx) != session.Running {
		return []error{attach.ErrNoPath}
	}
	luns, err := k.Scan(ctx)
	kind, _ := attach.Diagnose(err)
	whole := err == nil || kind == attach.NotFound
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
