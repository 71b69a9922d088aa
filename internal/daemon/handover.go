package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/srpinit/srpinit/internal/support/fanout"
)

// drainTime is our choice: how long a service that is told to stop waits for its writes in flight.
const drainTime = 5 * time.Second

// cleanMark names an empty file, which says that a stopped service has left no write in doubt on a disk.
// It is no part of the record, because a full directory must not keep a successor from withdrawing it.
func (d Dir) cleanMark(r *record, lun uint64) string {
	return filepath.Join(d.sessions(), fmt.Sprintf("%s.%s.%d.clean", r.Path, r.Token, lun))
}

// takeClean returns the LUNs on which the predecessor has left no write in doubt. It removes
// their marks, so that if this process is killed, its own successor does not believe them.
func (d Dir) takeClean(r *record) (luns []uint64, err error) {
	for _, disk := range r.Disks {
		err := os.Remove(d.cleanMark(r, disk.Number))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if err == nil || r.ReadOnly {
			luns = append(luns, disk.Number)
		}
	}
	return luns, nil
}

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
	if k.saved == nil || !k.saved.has(lun) {
		return nil
	}
	return os.WriteFile(k.dir.cleanMark(k.saved, lun), nil, 0o600)
}
