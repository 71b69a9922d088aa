package up

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
)

// identity spells what the tunables say of the initiator ID.
func (rc *Reconciler) identity() string {
	id := rc.Config.Identity
	return fmt.Sprintf("%v/%t/%d/%v", id.GUID, rc.Config.UseNodeGUID, id.ExtSource, id.Ext)
}

// withOldIdentity returns the sessions that the file has brought up as another initiator.
func (s *survey) withOldIdentity() []backend.Attachment {
	identity := s.identity()
	return slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
		made := s.record.Sessions[a.Key()].Identity
		return made == "" || made == identity
	})
}

// checkIdentity fails if t has one of those. A login would then attach its disks twice.
func (s *survey) checkIdentity(ctx context.Context, t *target, old []backend.Attachment) error {
	var own []backend.Attachment
	if len(old) > 0 && t.Name != fabricName {
		own = s.sessionsOf(ctx, t.entry)
	}
	for _, a := range old {
		if hasSession(own, a.Name) || t.Name == fabricName && kernel.AllowedBy(a, s.Desired.Rules) {
			return errcode.Wrap(errcode.InUse,
				fmt.Errorf("%s is logged in as initiator %s, and initiator_guid or initiator_ext has changed since", a.Name,
					a.Initiator),
				"Run `srpinit down` first.")
		}
	}
	return nil
}
