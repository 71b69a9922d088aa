package ibsrp

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// Logout flushes a session's disks, removes it and waits until it has gone. With force, it does so whatever that loses.
// The sessions that are logged out together share flushes.
func (d Driver) Logout(ctx context.Context, s Session, force bool, flushes *Flushes) error {
	if now, ok := d.readSession(s.Name); ok && now.inode == s.inode {
		if err := d.remove(ctx, now, force, flushes); err != nil {
			return err
		}
	}
	_ = os.Remove(d.recordPath(s)) // if there is one; left behind, it would match no host
	return poll(ctx, "the kernel to remove "+s.Name, func() (bool, error) { return !d.exists(s), nil })
}

func (d Driver) remove(ctx context.Context, s Session, force bool, flushes *Flushes) error {
	if s.State != Running && !force {
		return blockdev.ErrBlocked
	}
	var devices []string
	disks, _ := d.Disks(s)
	disks = flushes.withoutGone(s, disks)
	for _, disk := range disks {
		devices = append(devices, disk.Device)
	}
	flushed := devices
	if s.State != Running {
		flushed = nil
	}
	flush := d.diskFlusher(flushes, func(device string) diskPath {
		return diskPath{s, disks[slices.Index(devices, device)]}
	})
	release, err := d.quiesce(ctx, devices, flushed, force, flush)
	if err != nil {
		return err
	}
	defer release()
	if !d.exists(s) { // another program has been quicker, and the name may be a new session's
		return nil
	}
	return d.Store(context.WithoutCancel(ctx), filepath.Join(d.remote(s).Path, "delete"), "1")
}

// forcedFlush is the longest that a forced logout spends on flushing. It is our choice.
const forcedFlush = 5 * time.Second

// Quiesce readies block devices of any driver for removal: it claims them until release, and flushes some of
// them. With force it claims nothing, tries the flush briefly, and never fails.
func (d Driver) Quiesce(ctx context.Context, devices, flushed []string, force bool) (release func(), err error) {
	return d.quiesce(ctx, devices, flushed, force, d.flushDevices)
}

func (d Driver) quiesce(
	ctx context.Context, devices, flushed []string, force bool, flush flusher,
) (release func(), err error) {
	claims := new(blockdev.Claims)
	if force {
		limit := forcedFlush
		if deadline, ok := ctx.Deadline(); ok {
			limit = min(limit, time.Until(deadline)/4)
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
		devices = nil
	}
	for _, device := range devices {
		err = claims.Add(d.Block(device))
		if err != nil {
			break
		}
	}
	if err == nil && len(flushed) > 0 {
		results := flush(ctx, flushed)
		if i := slices.IndexFunc(results, func(err error) bool { return err != nil }); i >= 0 && !force {
			err = fmt.Errorf("%w %s: %w", blockdev.ErrFlush, flushed[i], results[i])
		}
	}
	if err != nil {
		claims.Release()
	}
	return claims.Release, err
}

// LockLogouts waits until no other process logs out of any of the named sessions, of whichever driver.
// Without it, each would take the other's claim on a disk for a mount.
func (d Driver) LockLogouts(ctx context.Context, names []string) (unlock func(), err error) {
	var locks []*os.File
	unlock = func() {
		for _, lock := range locks {
			_ = lock.Close() // nothing was written
		}
	}
	// All processes lock in one order, or two could wait for each other.
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		lock, err := d.lock(ctx, name)
		if err != nil {
			unlock()
			return nil, err
		}
		locks = append(locks, lock)
	}
	return unlock, nil
}
