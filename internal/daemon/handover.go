package daemon

import (
	"context"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// drainTime is our choice: how long a service that is told to stop waits for its writes in flight.
const drainTime = 5 * time.Second

// leave hands sessions on to a successor. The disks stop answering first, so that no I/O sees a session end.
func leave(sessions []*kept) {
	var exposures []exposure
	for _, k := range sessions {
		k.change(func() {
			for _, d := range k.disks {
				if d.exposure != nil {
					exposures = append(exposures, d.exposure)
				}
			}
		})
	}
	for _, e := range exposures {
		e.leave()
	}
	fanout.Map(max(1, len(sessions)), sessions, (*kept).handOver) // the successor fences, whatever the target says
	for _, e := range exposures {
		e.wait()
	}
}

// handOver ends the session, and marks the disks that have no write in doubt.
func (k *kept) handOver() error {
	ctx, cancel := context.WithTimeout(context.Background(), drainTime)
	defer cancel()
	for _, lun := range k.HandOver(ctx) {
		if err := k.markClean(lun); err != nil {
			k.log.Warn().Err(err).Uint64("lun", lun).Msg("the next service will treat the disk's writes as in doubt")
		}
	}
	return k.close()
}

func (k *kept) markClean(lun uint64) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.saved == nil || !slices.ContainsFunc(k.saved.Disks, func(d api.DiskRecord) bool { return d.Number == lun }) {
		return nil
	}
	return k.dir.MarkClean(k.saved, lun)
}
