package daemon

import (
	"context"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/api"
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
		err = m.ApplyDrains(ctx, m.soundDisks(), r.Force)
	} else {
		err = m.CanDrain(ctx, func(p backend.Path) bool { return p.HasPort(r.Port) }, m.soundDisks())
	}
	return respond([]backend.Attachment{m.attachment()}, []error{err})
}

// soundDisks returns the disks that have no fault at the target. A drain must leave each of them a path.
func (m *managedSession) soundDisks() (disks []*user.Disk) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.disks {
		if d.export == nil {
			continue
		}
		now := d.describeLocked()
		if now.Problem == "" || now.Unfenced() || now.Fault == backend.FaultExport || now.Fault == backend.FaultWriteLost {
			disks = append(disks, d.lun)
		}
	}
	return disks
}
