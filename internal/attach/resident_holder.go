package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
)

// residentHolder is the resident service, and the work on its block devices that it must not do itself.
type residentHolder struct{ *Host }

func (r residentHolder) Attach(
	ctx context.Context, targets []config.Target, o resolve.Options, w backend.AttachOptions,
) ([]backend.Attachment, []error) {
	attached, failures := r.Daemon.Attach(ctx, targets, o, w)
	for _, a := range attached {
		small, err := r.awaitDevices(ctx, a)
		if small != nil {
			r.log.Warn().Err(small).Str("path", a.Path).Msg("log out and in again to use the whole disk")
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", a.Path, err))
		}
		if a.State != backend.Running {
			r.log.Warn().Str("path", a.Path).Str("state",
				a.State).Msg("the session is attached but has no path; it keeps trying all its addresses")
		}
		for _, d := range a.Disks {
			if d.Unfenced() {
				r.log.Warn().Str("path", a.Path).Uint64("lun", d.Number).Msg("the disk fails writes: " + d.Problem)
			}
			r.explainNoLink(a, d)
		}
	}
	return attached, failures
}

func (r residentHolder) explainNoLink(a backend.Attachment, d backend.Disk) {
	if d.Device == "" || d.Link != "" || d.WWID == "" {
		return
	}
	clash := slices.IndexFunc(a.Disks, func(other backend.Disk) bool { return WWIDClash(d.Info, other.Info) })
	switch {
	case clash >= 0:
		r.log.Warn().Str("device", d.Device).Uint64("lun", d.Number).Uint64("other_lun", a.Disks[clash].Number).
			Msg("it has no link, because another LUN has the same WWID; give each its own serial number on the target")
	case !a.Reused:
		r.log.Warn().Str("device", d.Device).Msg("it has no link, because another session has a disk with its WWID; " +
			"if that is the same disk attached twice, name the addresses of one target in one login")
	}
}

// awaitDevices gives the devices their sizes and partitions.
// small is about those that work, but cannot grow with their disks.
func (r residentHolder) awaitDevices(ctx context.Context, a backend.Attachment) (small, err error) {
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
		if err := cmp.Or(context.Cause(ctx), r.Driver.Block(d.Device).Touch()); err != nil {
			return small, err
		}
	}
	return small, nil
}

func (r residentHolder) Logout(ctx context.Context, a backend.Attachment, force bool) (err error) {
	if !force {
		a, err = r.Daemon.Settle(ctx, a.Path)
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
	release, err := r.Driver.Quiesce(ctx, devices, flushed, force)
	if err != nil {
		return err
	}
	defer release()
	return r.Daemon.Logout(ctx, a.Path, force)
}

func (r residentHolder) Rescan(ctx context.Context, a backend.Attachment) (_ backend.Attachment, err error) {
	a, err = r.Daemon.Rescan(ctx, a.Path, nil)
	if a.Path == "" || a.State != backend.Running {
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
		failure := fmt.Errorf("export %s %w", d.Export, blockdev.ErrHeld) // or the service would have removed it
		if d.Device != "" {
			failure = claims.Add(r.Driver.Block(d.Device))
		}
		if failure == nil {
			unused = append(unused, d.Device)
		} else {
			held = errors.Join(held, errcode.Wrap(errcode.InUse, fmt.Errorf("LUN %d stays, although %s: %w", d.Number, d.Problem,
				failure), "Unmount or release it, and rescan again."))
		}
	}
	if len(unused) > 0 {
		a, err = r.Daemon.Rescan(ctx, a.Path, unused)
	}
	claims.Release()
	small, failure := r.awaitDevices(ctx, a)
	if small != nil {
		small = errcode.Wrap(errcode.Failed, small,
			"Log out and in again. With --frontend nbd, a device grows while it is in use.")
	}
	return a, errors.Join(err, held, failure, small)
}

// Resident is the service that keeps srpinit's own sessions.
// All but Attached, Discover, Plan and Probe start it if need be.
type Resident interface {
	Attach(ctx context.Context, targets []config.Target, o resolve.Options, w backend.AttachOptions) ([]backend.Attachment,
		[]error)
	Attached(ctx context.Context) ([]backend.Attachment, error)
	// Discover returns nil if the service is not running.
	Discover(ctx context.Context, hosts []string) []resolve.Unit
	// Plan and Probe are those of [Host]. ok is false if the service is not running, or cannot stand in.
	Plan(ctx context.Context, targets []config.Target, o resolve.Options) (services []*backend.Nexus, failures []error,
		ok bool)
	Probe(ctx context.Context, p backend.Path) (found probe.Result, ok bool)
	// Settle waits a little for a session that has no path, as it has none just after a takeover.
	Settle(ctx context.Context, path string) (backend.Attachment, error)
	Logout(ctx context.Context, path string, force bool) error
	// Rescan removes a disk that has a Problem only if its device is among unused.
	Rescan(ctx context.Context, path string, unused []string) (backend.Attachment, error)
}

func (residentHolder) LeadsTo(a backend.Attachment, t config.Target, dest netip.AddrPort) bool {
	return slices.ContainsFunc(a.Paths, func(p backend.Path) bool {
		return (p.Address == dest.String() || t.Port == 0 && (p.Peer.As16() == t.DGID || p.Peer == dest.Addr())) &&
			(t.InitiatorExt == nil || *t.InitiatorExt == p.Ext) && (!t.Source.IsValid() || t.Source == p.Local)
	})
}

func (r residentHolder) List(ctx context.Context) ([]backend.Attachment, error) {
	if r.Daemon == nil {
		return nil, nil
	}
	return r.Daemon.Attached(ctx)
}
