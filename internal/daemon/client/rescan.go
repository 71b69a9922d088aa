package client

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// afterFixedSize is the next step for a device that cannot grow.
const afterFixedSize = "Log out and in again. With --frontend nbd, a device grows while it is in use."

// Rescan implements [backend.Backend]. It removes a disk that no longer works only if it can claim its device.
func (b *Backend) Rescan(ctx context.Context, a backend.Attachment) (backend.Attachment, error) {
	a, err := b.client.Rescan(ctx, a.Name, nil)
	if a.Name == "" || a.State != backend.Running {
		return b.asDevicesAre(a), err
	}
	var held error
	if slices.ContainsFunc(a.Disks, isReplaceable) {
		unlock, lockErr := b.lockDevices(ctx, a)
		if lockErr != nil {
			return b.asDevicesAre(a), errors.Join(err, lockErr)
		}
		before := a
		var claims blockdev.Claims
		var unused []string
		unused, held = b.claimReplaceable(a, &claims)
		if len(unused) > 0 {
			a, err = b.client.Rescan(ctx, a.Name, unused)
		}
		claims.Release()
		unlock()
		b.unprotectRemoved(ctx, before)
	}
	for _, d := range a.Disks {
		if d.Unfenced() { // to remove it and add it again would not make it writable
			held = errors.Join(held, fmt.Errorf("LUN %d fails writes: %s", d.Number, d.Problem))
		}
	}
	behind, failure := b.awaitDevices(ctx, a)
	if behind != nil {
		behind = errcode.Wrap(errcode.Failed, behind, afterFixedSize)
	}
	return b.asDevicesAre(a), errors.Join(err, held, failure, behind)
}

// isReplaceable reports whether a disk has a problem that its removal ends.
func isReplaceable(d backend.Disk) bool {
	socketIsMissing := d.Fault == backend.FaultExport && d.Export != ""
	outlastsRemoval := d.Unfenced() || d.Fault.Barred() || d.Fault == backend.FaultWriteLost
	return d.Problem != "" && !outlastsRemoval && !socketIsMissing
}

// claimReplaceable claims the devices of the disks that are to go, and returns them. held is about those in use.
func (b *Backend) claimReplaceable(a backend.Attachment, claims *blockdev.Claims) (unused []string, held error) {
	for _, d := range a.Disks {
		if !isReplaceable(d) {
			continue
		}
		failure := fmt.Errorf("export %s %w", d.Export, blockdev.ErrHeld) // or the daemon would have removed it
		if d.Device != "" {
			failure = b.claimUnused(claims, d.Device)
		}
		if failure == nil {
			unused = append(unused, d.Device)
			continue
		}
		failure = fmt.Errorf("LUN %d stays, although %s: %w", d.Number, d.Problem, failure)
		held = errors.Join(held, errcode.Wrap(errcode.InUse, failure, "Unmount or release it, and rescan again."))
	}
	return unused, held
}

// claimUnused adds a device to claims, and fails if it is in use.
func (b *Backend) claimUnused(claims *blockdev.Claims, device string) error {
	if err := b.checkClosed(device); err != nil {
		return err
	}
	return claims.Add(b.driver.Block(device))
}

// checkClosed fails if a process has a device open, or a loop device is on it. A claim would not notice that.
func (b *Backend) checkClosed(device string) error {
	disk := b.driver.Block(device)
	uses := blockdev.Openers([]blockdev.Device{disk}, ibsrp.HelperName)[disk]
	if len(uses) > 0 {
		return fmt.Errorf("%s %w: %s", device, blockdev.ErrHeld, uses.Describe(disk))
	}
	return nil
}

// lockDevices keeps other processes from claiming a session's devices.
// Without it, each would take the other's claim for a mount.
func (b *Backend) lockDevices(ctx context.Context, a backend.Attachment) (unlock func(), err error) {
	if a.Frontend == backend.Socket {
		return func() {}, nil
	}
	return b.driver.LockLogouts(ctx, []string{a.Name})
}
