package daemon

import (
	"context"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/session"
)

// drain runs [api.OpDrain], and describes the session as it then is.
func (s *server) drain(ctx context.Context, r *api.Request) api.Response {
	m, unlock, err := s.lockSession(ctx, r.Name)
	if err != nil {
		return respondError(err)
	}
	defer unlock()
	if !r.Force {
		m.settle(ctx)
	}
	if r.Port == "" {
		err = m.ApplyDrains(ctx, m.servedDisks(), r.Force)
	} else {
		err = m.CanDrain(ctx, func(p backend.Path) bool { return p.HasPort(r.Port) }, m.servedDisks())
	}
	return respond([]backend.Attachment{m.attachment()}, []error{err})
}

// servedDisks returns the disks that the path in use can read, and that another path must therefore serve too.
func (m *managedSession) servedDisks() []session.Info {
	return m.soundDisks(func(d backend.Disk) bool { return !onStandby(d) })
}

// wantedDisks is servedDisks with those on standby.
func (m *managedSession) wantedDisks() []session.Info {
	return m.soundDisks(func(backend.Disk) bool { return true })
}

// soundDisks returns the selected disks, without those that have a fault at the target.
func (m *managedSession) soundDisks(selects func(backend.Disk) bool) (disks []session.Info) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.disks {
		if d.export == nil {
			continue
		}
		now := d.describeLocked()
		sound := now.Problem == "" || now.Unfenced() || now.Fault == backend.FaultExport ||
			now.Fault == backend.FaultWriteLost
		if sound && selects(now) {
			disks = append(disks, now.Info)
		}
	}
	return disks
}

// leaveStandby moves a session whose last check has found a disk on standby, if another path serves all its disks.
func (r *registry) leaveStandby(ctx context.Context, m *managedSession) {
	nexus := m.Nexus()
	if len(nexus.Paths) == 1 || len(m.soundDisks(onStandby)) == 0 {
		return
	}
	_, locked := r.tryLockKey(nexus.Key())
	if !locked { // the next check tries again
		return
	}
	defer r.unlockKey(nexus.Key())
	if r.byName(m.record.Name) != m { // it has been logged out meanwhile
		return
	}
	moved := m.LeaveStandby(ctx, m.wantedDisks())
	if moved {
		m.checkBriefly(ctx)
	}
}

// onStandby reports whether ALUA sends a disk's I/O to another port.
func onStandby(d backend.Disk) bool {
	return d.Access == backend.AccessStandby || d.Access == backend.AccessUnavailable || d.Access == backend.AccessOffline
}
