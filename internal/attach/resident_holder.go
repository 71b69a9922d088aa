package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/blockdev"
	"github.com/srpinit/srpinit/internal/nbd/device"
)

// residentHolder is the resident service, and the work on its block devices that it must not do itself.
type residentHolder struct{ *Host }

func (r residentHolder) attach(ctx context.Context, targets []config.Target, o Options, w Wish) ([]Attachment, []error) {
	if w.Frontend == Auto {
		w.Frontend = NBD
	}
	attached, failures := r.resident.Attach(ctx, targets, o, w)
	for _, a := range attached {
		if err := r.awaitDevices(ctx, a); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", a.Path, err))
		}
		if a.State != Running {
			r.log.Warn().Str("path", a.Path).Str("state", a.State).Msg("the session is attached but has no path; it keeps trying all its addresses")
		}
		for _, d := range a.Disks {
			if d.Device != "" && d.Link == "" && d.WWID != "" && !a.Reused {
				r.log.Warn().Str("device", d.Device).Msg("it has no link, probably because the disk is attached twice; name the addresses of one target in one login")
			}
		}
	}
	return attached, failures
}

// awaitDevices gives the devices their sizes and partitions.
func (r residentHolder) awaitDevices(ctx context.Context, a Attachment) error {
	for _, d := range a.Disks {
		if d.Device == "" || d.Problem != "" || a.State != Running {
			continue
		}
		if err := device.Resize(d.Device, d.Size); err != nil {
			return fmt.Errorf("resize %s: %w", d.Device, err)
		}
		if err := cmp.Or(context.Cause(ctx), r.driver.Block(d.Device).Touch()); err != nil {
			return err
		}
	}
	return nil
}

func (r residentHolder) logout(ctx context.Context, a Attachment, force bool) (err error) {
	if !force {
		if a, err = r.resident.Settle(ctx, a.Path); err != nil {
			return err
		} else if a.State != Running {
			return blockdev.ErrBlocked
		}
	}
	var devices, flushed []string
	for _, d := range a.Disks {
		if d.Device != "" {
			if devices = append(devices, d.Device); a.State == Running && d.Problem == "" {
				flushed = append(flushed, d.Device)
			}
		}
	}
	release, err := r.driver.Quiesce(ctx, devices, flushed, force)
	if err != nil {
		return err
	}
	defer release()
	return r.resident.Logout(ctx, a.Path, force)
}

func (r residentHolder) rescan(ctx context.Context, a Attachment) (_ Attachment, err error) {
	if a, err = r.resident.Rescan(ctx, a.Path, nil); a.Path == "" || a.State != Running {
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
		failure := fmt.Errorf("export %s %w", d.Export, blockdev.ErrHeld) // or the service would have removed it
		if d.Device != "" {
			failure = claims.Add(r.driver.Block(d.Device))
		}
		if failure == nil {
			unused = append(unused, d.Device)
		} else {
			held = errors.Join(held, Fail(InUse, fmt.Errorf("LUN %d stays, although %s: %w", d.Number, d.Problem, failure), "Unmount or release it, and rescan again."))
		}
	}
	if len(unused) > 0 {
		a, err = r.resident.Rescan(ctx, a.Path, unused)
	}
	claims.Release()
	return a, errors.Join(err, held, r.awaitDevices(ctx, a))
}
