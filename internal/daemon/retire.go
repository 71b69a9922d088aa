package daemon

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/session"
)

// retire removes the disks of some LUNs, and keeps them out until a login names them.
func (m *managedSession) retire(ctx context.Context, r *api.Request) (failures []error) {
	for _, number := range r.LUNs {
		if err := m.retireLUN(ctx, number, r); err != nil {
			failures = append(failures, fmt.Errorf("LUN %d: %w", number, err))
		}
	}
	return failures
}

// retireLUN records the LUN before it removes the disk, so that no successor adds that again.
func (m *managedSession) retireLUN(ctx context.Context, number uint64, r *api.Request) error {
	d := m.diskAt(number)
	if d != nil {
		if err := m.prepareRemoval(ctx, d, r); err != nil {
			return err
		}
	}
	var before []uint64
	m.withLock(func() {
		before = m.retired
		m.retired = slices.Compact(slices.Sorted(slices.Values(slices.Concat(before, []uint64{number}))))
	})
	if err := m.save(); err != nil {
		m.withLock(func() { m.retired = before })
		return err
	}
	if d == nil {
		return nil
	}
	return m.removeDisk(d, "it has been retired")
}

// reviveLocked ends the retirement of some LUNs, in memory only.
func (m *managedSession) reviveLocked(luns ...uint64) {
	m.retired = without(m.retired, luns)
}

func (m *managedSession) listRetired() []uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.retired
}

// without returns a copy of luns that lacks the others.
func without(luns, others []uint64) []uint64 {
	return slices.DeleteFunc(slices.Clone(luns), func(n uint64) bool { return slices.Contains(others, n) })
}

// limit makes the session want only the request's LUNs, or all if it has none, and removes the other disks.
// A disk that must stay also stays wanted, as a record never has a disk that it does not want.
func (m *managedSession) limit(ctx context.Context, r *api.Request) (failures []error) {
	wanted := slices.Clone(r.LUNs)
	for _, d := range m.listDisks() {
		if len(r.LUNs) == 0 || slices.Contains(r.LUNs, d.number()) {
			continue
		}
		err := m.prepareRemoval(ctx, d, r)
		if err == nil {
			err = m.removeDisk(d, "it is no longer wanted")
		} else {
			wanted = append(wanted, d.number())
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("LUN %d: %w", d.number(), err))
		}
	}
	m.SetLUNs(slices.Compact(slices.Sorted(slices.Values(wanted))))
	return append(failures, m.save())
}

// prepareRemoval flushes a disk. Unless the request is forced, it fails if to remove the disk could lose data.
// Even force needs a path: I/O that waits for one would outlive its device, and could land after a newer write.
func (m *managedSession) prepareRemoval(ctx context.Context, d *disk, r *api.Request) error {
	if m.state() != session.Running {
		return backend.ErrNoPath
	}
	if r.Force {
		return nil
	}
	return m.flush(ctx, []*disk{d}, func() error { return m.checkUnused(d, r.Unused) })
}
