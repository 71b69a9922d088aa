package daemon

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/session"
)

// checkTime is our choice: how long a client waits for a check. After that, it gets what the last one has found.
const checkTime = 2 * time.Second

// checkAll checks every session for a client: its disks and, with probes, a login on each of its paths.
func (r *registry) checkAll(ctx context.Context, probes bool) {
	var checks sync.WaitGroup
	defer checks.Wait()
	for _, m := range r.list() {
		checks.Go(func() {
			if probes { // first, so that a path that has come back is asked too
				m.CheckPaths(ctx)
			}
			m.checkBriefly(ctx)
		})
	}
}

// checkBriefly is check within checkTime. It leaves most of ctx's time to the caller.
func (m *managedSession) checkBriefly(ctx context.Context) {
	limit := checkTime
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/4)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_, _ = m.check(ctx) // a target that does not answer shows in the session's state
}

// check asks the target about the disks, notes their condition, and returns the numbers of all its LUNs.
// It adds, removes and resizes nothing.
func (m *managedSession) check(ctx context.Context) (listed []uint64, err error) {
	if m.state() != session.Running {
		return nil, backend.ErrNoPath
	}
	if err := m.checking.Acquire(ctx, 1); err != nil { // so that an older answer cannot replace a newer one
		return nil, fmt.Errorf("wait for the target to describe its LUNs: %w", context.Cause(ctx))
	}
	defer m.checking.Release(1)
	disks := m.listDisks()
	found, err := m.Examine(ctx, convert.Each(disks, func(d *disk) *user.Disk { return d.lun }))
	if err != nil {
		return nil, m.SuspectMTU(fmt.Errorf("scan for disks: %w", err))
	}
	m.withLock(func() {
		for i, d := range disks {
			d.condition = found.Disks[i].After(d.condition)
		}
	})
	m.logFaults()
	return found.Listed, nil
}

// logFaults logs each disk whose fault is not the one that was last logged.
func (m *managedSession) logFaults() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.disks {
		if d.export == nil {
			continue
		}
		now := d.describeLocked()
		was := d.logged
		d.logged = now.Fault
		switch {
		case now.Fault == was:
		case now.Fault == backend.FaultUnfenced, now.Fault == "" && was == backend.FaultUnfenced: // the fence logs those
		case now.Fault == "":
			m.log.Info().Uint64("lun", now.Number).Str("wwid", now.WWID).Msg("the disk works again")
		default:
			m.log.Error().Uint64("lun", now.Number).Str("wwid", now.WWID).Str("because", now.Problem).
				Msg("the disk does not work")
		}
	}
}
