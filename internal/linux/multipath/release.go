package multipath

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices: how long udev may keep a map open to probe it, and how often that is looked at.
const (
	udevTime = 15 * time.Second
	udevPoll = 50 * time.Millisecond
)

// inUse reports whether the map or a partition is mounted or held, or stays open in a process other than udev's.
func (m Map) inUse(ctx context.Context) bool {
	parts := m.Mappers("part")
	tops := parts
	if len(parts) == 0 {
		tops = []blockdev.Device{m.Device}
	}
	return slices.ContainsFunc(tops, blockdev.Device.Claimed) || blockdev.StaysOpen(ctx, func() bool {
		var claims blockdev.Claims // which also finds a mount in another namespace
		defer claims.Release()
		return slices.ContainsFunc(tops, func(d blockdev.Device) bool { return claims.Add(d) != nil }) ||
			len(blockdev.Openers(append(parts, m.Device))) > 0
	})
}

// AwaitIdle fails if a map is in use. It waits while only udev has it open. If no path will ever work again,
// dead must be set: udev's reads would wait in the map's queue for ever, so they are made to fail.
func (d Daemon) AwaitIdle(ctx context.Context, m Map, dead bool) error {
	busy := func() bool { return !m.Idle() && m.Sysfs().Has("dm") } // multipathd may remove it meanwhile
	if !busy() {
		return nil
	}
	if m.inUse(ctx) {
		return m.Held()
	}
	if dead {
		_ = d.StopQueueing(ctx, m) // without multipathd, the wait decides
	}
	if !whileUdevProbes(ctx, busy) {
		return m.Held()
	}
	return nil
}

// RemoveIdle is [Map.Remove] for a map that has just been idle, and that udev may have opened again.
func (m Map) RemoveIdle(ctx context.Context) (err error) {
	uuid := m.Sysfs().Text("dm/uuid")
	whileUdevProbes(ctx, func() bool {
		if m.Sysfs().Text("dm/uuid") != uuid { // it has gone, and its number may be another map's
			err = nil
			return false
		}
		err = m.Remove()
		return errors.Is(err, unix.EBUSY)
	})
	return err
}

// whileUdevProbes reports whether busy has ended within udevTime.
func whileUdevProbes(ctx context.Context, busy func() bool) bool {
	for began := time.Now(); busy(); ctxtime.Sleep(ctx, udevPoll) {
		if ctx.Err() != nil || time.Since(began) > udevTime {
			return false
		}
	}
	return true
}
