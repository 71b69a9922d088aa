package daemon

import (
	"context"
	"io"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
)

// recall asks the TARGETs again that were silent at a session's logins, and adds those that lead to its disks.
// With some addresses, it asks only those. The caller has not locked the session's key.
func (r *registry) recall(ctx context.Context, m *managedSession, only ...string) {
	if r.byName(m.record.Name) != m { // its login or its takeover has yet to end
		return
	}
	host, _, err := r.newInitiator(m.record.Settings, io.Discard)
	if err != nil {
		return // they were valid when the session began
	}
	defer host.Close()
	answered, paths := host.Recall(ctx, m.Session, only...)
	now := m.Nexus()
	if len(answered) == 0 && len(paths.Paths) <= len(now.Paths) {
		return
	}
	unlock, err := r.lockKey(ctx, now.Key())
	if err != nil {
		return
	}
	defer unlock()
	paths.LUNs = m.Nexus().LUNs // a request may have changed them meanwhile
	r.avoidExportNames(m.record.Socket, paths)
	err = m.merge(paths)
	if err == nil {
		m.NoteAnswers(answered)
		err = m.save()
	}
	if err != nil {
		m.log.Warn().Err(err).Msg("cannot record that an address has answered")
	}
}

// recallNow runs [api.OpRecall], and describes the session as it then is.
func (s *server) recallNow(ctx context.Context, r *api.Request) api.Response {
	m := s.byName(r.Name)
	if m == nil {
		return respondError(errNotAttached(r.Name))
	}
	s.recall(ctx, m, r.Port)
	return respond([]backend.Attachment{m.attachment()}, nil)
}
