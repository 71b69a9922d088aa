package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// asDevicesAre returns a session with the sizes and modes that its devices have. The daemon reports those of the LUNs.
func (b *Backend) asDevicesAre(a backend.Attachment) backend.Attachment {
	a.Disks = slices.Clone(a.Disks)
	for i, d := range a.Disks {
		if d.Device == "" {
			continue
		}
		size, readOnly := b.readDevice(d.Device)
		if size > 0 {
			a.Disks[i].Size = min(d.Size, size)
		}
		a.Disks[i].ReadOnly = d.ReadOnly || readOnly
	}
	return a
}

// readDevice returns a device's size and mode, without opening it. The size is zero if it cannot be read.
func (b *Backend) readDevice(path string) (size int64, readOnly bool) {
	const sector = 512
	dir := b.driver.Block(path).Sysfs()
	return int64(dir.Number("size")) * sector, dir.Text("ro") == "1"
}

// awaitDevices gives the devices their sizes, modes and partitions.
// behind is about those that work, but cannot follow their LUNs. One that fails holds up no other.
func (b *Backend) awaitDevices(ctx context.Context, a backend.Attachment) (behind, err error) {
	type result struct{ behind, err error }
	disks := slices.DeleteFunc(slices.Clone(a.Disks), func(d backend.Disk) bool { return !isAdjustable(a, d) })
	var skipped atomic.Bool
	results := fanout.Map(parallelDevices, disks, func(d backend.Disk) (r result) {
		if ctx.Err() != nil {
			skipped.Store(true)
			return r
		}
		r.behind, r.err = b.adjust(ctx, a.Frontend, d)
		return r
	})
	for _, r := range results {
		behind, err = errors.Join(behind, r.behind), errors.Join(err, r.err)
	}
	if skipped.Load() {
		err = errors.Join(err, context.Cause(ctx))
	}
	return behind, err
}

// parallelDevices is our choice. The kernel waits several times for each setting of a device.
const parallelDevices = 32

// isAdjustable reports whether a disk has a device that answers. Work on any other could wait for ever.
func isAdjustable(a backend.Attachment, d backend.Disk) bool {
	answers := d.Problem == "" || d.Fault == backend.FaultReserved || d.Fault == backend.FaultWriteLost
	return d.Device != "" && answers && a.State == backend.Running
}

// adjust is awaitDevices for one disk.
func (b *Backend) adjust(ctx context.Context, frontend backend.Frontend, d backend.Disk) (behind, err error) {
	if frontend == backend.Ublk {
		err = ublk.Adjust(ctx, d.Device, d.Size)
	} else {
		err = device.Resize(d.Device, d.Size)
	}
	if errors.Is(err, ublk.ErrFixedSize) {
		behind = fmt.Errorf("LUN %d has grown, but %s keeps its size: %w", d.Number, d.Device, err)
	} else if err != nil {
		return nil, fmt.Errorf("resize %s: %w", d.Device, err)
	}
	ended := context.Cause(ctx)
	touchErr := b.driver.Block(d.Device).Touch()
	if touchErr == nil && frontend == backend.NBD {
		touchErr = device.FindPartitions(d.Device)
	}
	if err := cmp.Or(ended, touchErr); err != nil {
		return behind, err
	}
	if d.ReadOnly {
		return behind, b.protect(d.Device)
	}
	return behind, b.unprotect(d.Device)
}
