// Package driver chooses between the kernel's two drivers for the daemon's block devices, ublk and NBD,
// and finds their devices. The daemon and its client both need that.
package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
)

// Load loads the driver that a frontend needs, if any. It returns that frontend, or the one that Auto stands for.
func Load(ctx context.Context, f backend.Frontend, log zerolog.Logger) (backend.Frontend, error) {
	switch f {
	case backend.NBD:
		return f, device.Load(ctx)
	case backend.Ublk:
		if err := ublk.Load(ctx); err != nil {
			return f, errcode.Wrap(errcode.Failed, err, "Use --frontend nbd.")
		}
		return f, nil
	case backend.Auto:
		ublkErr := ublk.Load(ctx)
		if ublkErr == nil {
			return backend.Ublk, nil
		}
		log.Debug().Err(ublkErr).Msg("using NBD in place of ublk")
		if err := device.Load(ctx); err != nil {
			return f, fmt.Errorf("neither driver for block devices works: %w", errors.Join(ublkErr, err))
		}
		return backend.NBD, nil
	default:
		return f, nil
	}
}

// Label returns the text that the kernel keeps with a LUN's device, and by which a later daemon finds that.
func Label(r *api.Record, lun uint64) string {
	return fmt.Sprintf("srpinit/%s/%s/%d", r.Name, r.Token, lun)
}

// Find returns the block device of a recorded LUN, or "".
func Find(r *api.Record, lun uint64) string {
	switch backend.Frontend(r.Frontend) {
	case backend.Ublk:
		return ublk.Find(Label(r, lun))
	case backend.NBD:
		paths := device.Find(Label(r, lun))
		return cmp.Or(paths...)
	default:
		return ""
	}
}
