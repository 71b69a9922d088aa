package client

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/ib"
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
	attached, err := b.client.List(ctx)
	return convert.Each(attached, b.asDevicesAre), err
}

// Checked is List after the daemon has briefly asked the targets about their LUNs and paths.
func (b *Backend) Checked(ctx context.Context) ([]backend.Attachment, error) {
	attached, err := b.client.Checked(ctx)
	return convert.Each(attached, b.asDevicesAre), err
}

// Attach implements [backend.Backend].
func (b *Backend) Attach(
	ctx context.Context, targets []config.Target, o resolve.Options, w backend.AttachOptions,
) ([]backend.Attachment, []error) {
	sessions, failures := b.client.Attach(ctx, targets, o, w)
	var attached []backend.Attachment
	for _, a := range sessions {
		if err := checkSocket(a); err != nil && len(a.Disks) > 0 { // the socket goes with the last disk
			failures = append(failures, fmt.Errorf("%s: %w", a.Name, err))
			continue
		}
		behind, err := b.awaitDevices(ctx, a)
		if behind != nil {
			b.log.Warn().Err(behind).Str("path", a.Name).Msg("log out and in again to use the whole disk")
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
			} else if d.Problem != "" {
				b.log.Warn().Str("path", a.Name).Uint64("lun", d.Number).Msg("the disk does not work: " + d.Problem)
			}
			b.explainNoLink(a, d)
		}
		attached = append(attached, b.asDevicesAre(a))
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
			if b.needsFlush(a, d) {
				flushed = append(flushed, d.Device)
			}
		}
	}
	release, err := b.driver.Quiesce(ctx, devices, flushed, force)
	if err != nil {
		return err
	}
	defer b.unprotectRemoved(ctx, a)
	defer release()
	return b.client.Logout(ctx, a.Name, force)
}

// needsFlush reports whether a disk's device may hold writes that can still be made durable.
func (b *Backend) needsFlush(a backend.Attachment, d backend.Disk) bool {
	barred := d.Fault.Barred() && !b.driver.Block(d.Device).Unwritten()
	return a.State == backend.Running && (d.Problem == "" || d.Fault == backend.FaultWriteLost || barred)
}

// LeadsTo implements [backend.Backend].
func (b *Backend) LeadsTo(a backend.Attachment, t config.Target, dest netip.AddrPort) bool {
	return slices.ContainsFunc(a.Paths, func(p backend.Path) bool {
		sameService := t.Form == config.FormHost || p.IOCGUID == t.IOCGUID && p.IDExt == t.IDExt
		onFabric := !p.OnFabric() || (t.SGID == [16]byte{} || t.SGID == p.Local.As16()) &&
			(t.PKey == 0 || t.PKey.Partition() == cmp.Or(p.PKey, ib.DefaultPKey).Partition())
		return sameService && onFabric &&
			(p.Address == dest.String() || t.Port == 0 && (p.Peer.As16() == t.DGID || p.Peer == dest.Addr())) &&
			(t.InitiatorExt == nil || *t.InitiatorExt == p.Ext) && (!t.Source.IsValid() || t.Source == p.Local)
	})
}
