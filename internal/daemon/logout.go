package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/session"
)

// flush fails unless a logout would lose nothing. The client's claims on the devices last only as long as ctx.
func (k *kept) flush(ctx context.Context) error {
	if err := k.idle(); err != nil {
		return err
	}
	flushed := make(chan error, 1)
	k.work.Go(func() { flushed <- k.sync() })
	select {
	case err := <-flushed:
		return cmp.Or(err, context.Cause(ctx), k.idle())
	case <-ctx.Done():
		return errcode.Wrap(errcode.TimedOut, fmt.Errorf("%w: %w", blockdev.ErrFlush, context.Cause(ctx)), attach.AfterSlowFlush)
	}
}

func (k *kept) idle() error {
	if state, _ := k.State(); state != session.Running {
		return blockdev.ErrBlocked
	}
	for _, d := range k.list() {
		if d.exposure.inUse() {
			return fmt.Errorf("export %s %w by a client", d.export.Names[0], blockdev.ErrHeld)
		}
	}
	return nil
}

func (k *kept) sync() error {
	for _, d := range k.list() {
		var skip bool
		if k.change(func() { skip = d.unlisted || d.export.ReadOnly }); skip {
			continue
		}
		if err := d.lun.Sync(); err != nil && !errors.Is(err, session.ErrChanged) {
			return fmt.Errorf("%w: %w", blockdev.ErrFlush, err)
		}
	}
	return nil
}

// remove logs out, and ends all that is left of the session.
func (k *kept) remove() (err error) {
	if failure := k.close(); failure != nil {
		k.log.Warn().Err(failure).Msg("the target did not confirm the logout")
	}
	for _, d := range k.list() {
		err = errors.Join(err, d.exposure.remove())
		d.exposure.wait()
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	last := cmp.Or(k.saved, &k.record)
	k.disks, k.saved, k.removed = nil, nil, true
	err = errors.Join(err, k.dir.Remove(last))
	return err
}
