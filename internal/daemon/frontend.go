package daemon

import (
	"context"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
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
