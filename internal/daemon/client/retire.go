package client

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// Retire flushes and removes the disks of some LUNs, and keeps them out until a login names them. A LUN needs no disk.
// Unless forced, it leaves those that are in use. It returns the session as it then is.
func (b *Backend) Retire(
	ctx context.Context, a backend.Attachment, luns []uint64, force bool,
) (backend.Attachment, error) {
	r := api.Request{Operation: api.OpRetire, Name: a.Name, LUNs: luns, Force: force}
	return b.removeDisks(ctx, a, r, func(d backend.Disk) bool { return slices.Contains(luns, d.Number) })
}

// Limit makes a session want only these LUNs, or all if there are none. It flushes and removes the other disks,
// but leaves those that are in use. It adds none, and returns the session as it then is.
func (b *Backend) Limit(ctx context.Context, a backend.Attachment, luns []uint64) (backend.Attachment, error) {
	r := api.Request{Operation: api.OpLimit, Name: a.Name, LUNs: luns}
	a, err := b.removeDisks(ctx, a, r, func(d backend.Disk) bool {
		return len(luns) > 0 && !slices.Contains(luns, d.Number)
	})
	switch {
	case errors.Is(err, blockdev.ErrHeld):
		err = errcode.Wrap(errcode.InUse, err, "Unmount or release it, and run the command again.")
	case errors.Is(err, blockdev.ErrFlush):
		err = errcode.Wrap(errcode.Of(err), err, "`srpinit status` shows the state of the disk and its path.")
	}
	return a, err
}

// removeDisks claims and flushes the devices of the disks that are to go, and then sends the request that removes them.
func (b *Backend) removeDisks(
	ctx context.Context, a backend.Attachment, r api.Request, goes func(backend.Disk) bool,
) (backend.Attachment, error) {
	before, err := b.client.Settle(ctx, a.Name)
	if err != nil {
		return a, err
	}
	if before.State != backend.Running && slices.ContainsFunc(before.Disks, goes) {
		return b.asDevicesAre(before), backend.ErrNoPath
	}
	unlock, err := b.lockDevices(ctx, before)
	if err != nil {
		return b.asDevicesAre(before), err
	}
	defer unlock()
	defer b.unprotectRemoved(ctx, before)

	var failures []error
	for _, d := range before.Disks {
		if d.Device == "" || !goes(d) {
			continue
		}
		release, err := b.quiesce(ctx, before, d, r.Force)
		if err != nil {
			failures = append(failures, fmt.Errorf("LUN %d: %w", d.Number, err))
			r.LUNs = keeping(r, d.Number)
			continue
		}
		defer release()
		r.Unused = append(r.Unused, d.Device)
	}
	after, err := b.client.callSession(ctx, r)
	if after.Name == "" {
		after = before
	}
	return b.asDevicesAre(after), errors.Join(append(failures, err)...)
}

// quiesce claims a disk's device until release, and flushes it. Unless forced, it fails if that is in use.
func (b *Backend) quiesce(
	ctx context.Context, a backend.Attachment, d backend.Disk, force bool,
) (release func(), err error) {
	if !force {
		if err := b.driver.AwaitClosed(ctx, []string{d.Device}); err != nil {
			return nil, err
		}
	}
	var flushed []string
	if b.needsFlush(a, d) {
		flushed = []string{d.Device}
	}
	return b.driver.Quiesce(ctx, []string{d.Device}, flushed, force)
}

// keeping returns the LUNs with which a request leaves one more disk alone.
func keeping(r api.Request, lun uint64) []uint64 {
	if r.Operation == api.OpLimit {
		return slices.Concat(r.LUNs, []uint64{lun})
	}
	return slices.DeleteFunc(slices.Clone(r.LUNs), func(n uint64) bool { return n == lun })
}
