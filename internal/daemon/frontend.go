package daemon

import (
	"context"
	"errors"
	"fmt"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
)

// frontend offers disks to the machine.
type frontend interface {
	// expose makes a new offer, or with takeOver renews a predecessor's. If that is gone, the error is errGone.
	expose(ctx context.Context, k *kept, d *disk, takeOver bool) (exposure, error)
}

var errGone = device.ErrGone

// exposure is one disk's offer.
type exposure interface {
	// describe fills in how to reach it.
	describe(*attach.Disk)
	// inUse reports whether it has users that only the service can see.
	inUse() bool
	// leave stops answering, and leaves the rest for a successor. remove ends the offer.
	// Neither waits for I/O in flight, which the session may be holding back. wait does.
	leave()
	remove() error
	wait()
}

// choose loads the driver that a frontend needs, and returns the frontend that Auto stands for.
func choose(ctx context.Context, f attach.Frontend, log zerolog.Logger) (attach.Frontend, error) {
	switch f {
	case attach.NBD:
		return f, device.Load(ctx)
	case attach.Ublk:
		if err := ublk.Load(ctx); err != nil {
			return f, attach.Fail(attach.Failed, err, "Use --frontend nbd.")
		}
		return f, nil
	case attach.Auto:
		unusable := ublk.Load(ctx)
		if unusable == nil {
			return attach.Ublk, nil
		}
		log.Debug().Err(unusable).Msg("using NBD in place of ublk")
		if err := device.Load(ctx); err != nil {
			return f, fmt.Errorf("neither driver for block devices works: %w", errors.Join(unusable, err))
		}
		return attach.NBD, nil
	default:
		return f, nil
	}
}
