package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Backend is the daemon's sessions. It also does the work on their block devices that the daemon must not do itself,
// because a daemon that is killed while it waits for its own device can never exit.
type Backend struct {
	client Client
	driver ibsrp.Driver // only for block devices
	log    zerolog.Logger
}

var _ backend.Backend = (*Backend)(nil)

// NewBackend returns the backend that c calls.
func NewBackend(c Client, driver ibsrp.Driver, log zerolog.Logger) *Backend {
	return &Backend{client: c, driver: driver, log: log}
}

// List implements [backend.Backend].
func (b *Backend) List(ctx context.Context) ([]backend.Attachment, error) {
	return b.client.List(ctx)
}

// Attach implements [backend.Backend].
func (b *Backend) Attach(
	ctx context.Context, targets []config.Target, o resolve.Options, w backend.AttachOptions,
) ([]backend.Attachment, []error) {
	attached, failures := b.client.Attach(ctx, targets, o, w)
	for _, a := range attached {
		small, err := b.awaitDevices(ctx, a)
		if small != nil {
			b.log.Warn().Err(small).Str("path", a.Name).Msg("log out and in again to use the whole disk")
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", a.Name, err))
		}
		if a.State != backend.Running {
			b.log.Warn().Str("path", a.Name).Str("state",
				a.State).Msg("the session is attached but has no path; it keeps trying all its addresses")
		}
		for _, d := range a.Disks {
			if d.Unfenced() {
				b.log.Warn().Str("path", a.Name).Uint64("lun", d.Number).Msg("the disk fails writes: " + d.Problem)
			}
			b.explainNoLink(a, d)
		}
	}
	return attached, failures
}

// explainNoLink logs why a device has no link in /dev/disk/by-id, if it has none.
func (b *Backend) explainNoLink(a backend.Attachment, d backend.Disk) {
	if d.Device == "" || d.Link != "" || d.WWID == "" {
		return
	}
	clash := slices.IndexFunc(a.Disks, func(other backend.Disk) bool { return backend.WWIDClash(d.Info, other.Info) })
	switch {
	case clash >= 0:
		b.log.Warn().Str("device", d.Device).Uint64("lun", d.Number).Uint64("other_lun", a.Disks[clash].Number).
			Msg("it has no link, because another LUN has the same WWID; give each its own serial number on the target")
	case !a.Reused:
		b.log.Warn().Str("device", d.Device).Msg("it has no link, because another session has a disk with its WWID; " +
			"if that is the same disk attached twice, name the addresses of one target in one login")
	}
}

// awaitDevices gives the devices their sizes and partitions.
// small is about those that work, but cannot grow with their disks.
func (b *Backend) awaitDevices(ctx context.Context, a backend.Attachment) (small, err error) {
	for _, d := range a.Disks {
		if d.Device == "" || d.Problem != "" || a.State != backend.Running {
			continue
		}
		if a.Frontend == backend.Ublk {
			err = ublk.Adjust(ctx, d.Device, d.Size)
		} else {
			err = device.Resize(d.Device, d.Size)
		}
		if errors.Is(err, ublk.ErrFixedSize) {
			small = errors.Join(small, fmt.Errorf("LUN %d has grown, but %s keeps its size: %w", d.Number, d.Device, err))
		} else if err != nil {
			return small, fmt.Errorf("resize %s: %w", d.Device, err)
		}
		ended := context.Cause(ctx)
		touchErr := b.driver.Block(d.Device).Touch()
		if err := cmp.Or(ended, touchErr); err != nil {
			return small, err
		}
	}
	return small, nil
}

// Logout implements [backend.Backend].
func (b *Backend) Logout(ctx context.Context, a backend.Attachment, force bool) (err error) {
	if !force {
		a, err = b.client.Settle(ctx, a.Name)
		if err != nil {
			return err
		} else if a.State != backend.Running {
			return blockdev.ErrBlocked
		}
	}
	var devices, flushed []string
	for _, d := range a.Disks {
		if d.Device != "" {
			devices = append(devices, d.Device)
			if a.State == backend.Running && d.Problem == "" {
				flushed = append(flushed, d.Device)
			}
		}
	}
	release, err := b.driver.Quiesce(ctx, devices, flushed, force)
	if err != nil {
		return err
	}
	defer release()
	return b.client.Logout(ctx, a.Name, force)
}

// Rescan implements [backend.Backend]. It removes a disk that has a problem only if it can claim its device.
func (b *Backend) Rescan(ctx context.Context, a backend.Attachment) (_ backend.Attachment, err error) {
	a, err = b.client.Rescan(ctx, a.Name, nil)
	if a.Name == "" || a.State != backend.Running {
		return a, err
	}
	var claims blockdev.Claims
	defer claims.Release()
	var unused []string
	var held error
	for _, d := range a.Disks {
		if d.Problem == "" {
			continue
		}
		if d.Unfenced() { // to remove it and add it again would not make it writable
			held = errors.Join(held, fmt.Errorf("LUN %d fails writes: %s", d.Number, d.Problem))
			continue
		}
		failure := fmt.Errorf("export %s %w", d.Export, blockdev.ErrHeld) // or the daemon would have removed it
		if d.Device != "" {
			failure = claims.Add(b.driver.Block(d.Device))
		}
		if failure == nil {
			unused = append(unused, d.Device)
		} else {
			held = errors.Join(held, errcode.Wrap(errcode.InUse, fmt.Errorf("LUN %d stays, although %s: %w", d.Number, d.Problem,
				failure), "Unmount or release it, and rescan again."))
		}
	}
	if len(unused) > 0 {
		a, err = b.client.Rescan(ctx, a.Name, unused)
	}
	claims.Release()
	small, failure := b.awaitDevices(ctx, a)
	if small != nil {
		small = errcode.Wrap(errcode.Failed, small,
			"Log out and in again. With --frontend nbd, a device grows while it is in use.")
	}
	return a, errors.Join(err, held, failure, small)
}

// LeadsTo implements [backend.Backend].
func (b *Backend) LeadsTo(a backend.Attachment, t config.Target, dest netip.AddrPort) bool {
	return slices.ContainsFunc(a.Paths, func(p backend.Path) bool {
		return (p.Address == dest.String() || t.Port == 0 && (p.Peer.As16() == t.DGID || p.Peer == dest.Addr())) &&
			(t.InitiatorExt == nil || *t.InitiatorExt == p.Ext) && (!t.Source.IsValid() || t.Source == p.Local)
	})
}
