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
func (m *managedSession) servedDisks() (disks []session.Info) {
	for _, d := range m.attachment().Disks {
		readable := d.Problem == "" || d.Unfenced() || d.Fault == backend.FaultExport || d.Fault == backend.FaultWriteLost
		if readable && !d.Standby {
			disks = append(disks, d.Info)
		}
	}
	return disks
}
