package daemon

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/daemon/api"
)

// drainTime is our choice: how long a daemon that is told to stop waits for its writes in flight.
const drainTime = 5 * time.Second

// handOff ends sessions, and leaves their devices and records to a successor.
// The exports stop answering first, so that no I/O sees a session end.
func handOff(sessions []*managedSession) {
	var exports []export
	for _, m := range sessions {
		exports = append(exports, m.exports()...)
	}
	for _, e := range exports {
		e.handOff()
	}
	var draining sync.WaitGroup
	for _, m := range sessions {
		draining.Go(m.drainAndClose)
	}
	draining.Wait()
	for _, e := range exports {
		e.wait()
	}
}

// drainAndClose waits for the writes in flight, marks the disks that have no write in doubt, and ends the session.
func (m *managedSession) drainAndClose() {
	ctx, cancel := context.WithTimeout(context.Background(), drainTime)
	defer cancel()
	for _, lun := range m.HandOver(ctx) {
		if err := m.markClean(lun); err != nil {
			m.log.Warn().Err(err).Uint64("lun", lun).
				Msg("the next daemon will treat the disk's writes as possibly unfinished")
		}
	}
	_ = m.close() // the successor fences, whatever the target says
}

// markClean marks a LUN as having no write in doubt, if the record has it.
func (m *managedSession) markClean(lun uint64) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.saved == nil || !slices.ContainsFunc(m.saved.Disks, func(d api.DiskRecord) bool { return d.Number == lun }) {
		return nil
	}
	return m.dir.MarkClean(m.saved, lun)
}
