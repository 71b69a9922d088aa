package daemon

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/session"
)

// prune removes those of the request's LUNs that the target still does not have, unless they are in use.
func (m *managedSession) prune(ctx context.Context, r *api.Request) (failures []error) {
	if _, err := m.check(ctx); err != nil {
		return []error{err}
	}
	for _, d := range m.listDisks() {
		now := m.describe(d)
		if now.Fault == backend.FaultGone && slices.Contains(r.LUNs, now.Number) && m.checkUnused(d, r.Unused) == nil {
			m.notePruned(now.Info)
			failures = append(failures, m.removeDisk(d, now.Problem))
		}
	}
	return failures
}

// notePruned remembers which disk a LUN had, in memory only. The disk's removal records that.
func (m *managedSession) notePruned(info session.Info) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pruned == nil {
		m.pruned = make(map[uint64]string)
	}
	m.pruned[info.Number] = info.WWID
}

func (m *managedSession) hasPruned() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.pruned) > 0
}

// splitReplacements returns the LUNs that the daemon may add by itself, and a failure for each that would take
// the place of a pruned disk. Whoever knows that disk's export or device would write to the wrong disk.
func (m *managedSession) splitReplacements(luns []session.Info) (allowed []session.Info, failures []error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, info := range luns {
		was, pruned := m.pruned[info.Number]
		if !pruned || was != "" && was == info.WWID {
			allowed = append(allowed, info)
			continue
		}
		err := fmt.Errorf("LUN %d stays out until a rescan or a login: it may be another disk (WWID %q, was %q)",
			info.Number, info.WWID, was)
		failures = append(failures, errcode.Wrap(errcode.Failed, err, "If the new disk is meant, run `srpinit rescan`."))
	}
	return allowed, failures
}
