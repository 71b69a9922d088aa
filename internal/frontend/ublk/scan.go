package ublk

import (
	"context"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices.
const (
	scanPoll = 2 * time.Millisecond
	// scanPatience is how long a new device may stay idle. A kernel that knows no partition table reads nothing.
	scanPatience = time.Second
)

// awaitScan returns when the kernel has begun to read a new device's partition table and has had an answer, or when
// ctx ends. From then on, an open of the device waits for the partitions. This process must not wait that way.
//
// An older kernel has read the table before it reports the device as started. A newer one does so in the background.
func (d *Device) awaitScan(ctx context.Context) {
	for began := time.Now(); ctx.Err() == nil && d.Err() == nil; ctxtime.Sleep(ctx, scanPoll) {
		answered, busy := d.server.progress()
		scanning := d.id.directory().Text("partscan") != "0"
		if scanning && answered || !busy && time.Since(began) > scanPatience {
			return
		}
	}
}
