package main

import (
	"context"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/resolve"
)

func parseTargets(args []string) (targets []config.Target, err error) {
	for _, arg := range args {
		t, err := config.ParseTarget(arg)
		if err != nil {
			return nil, badInput(err, "A TARGET is a GUID, a GID, HOST:PORT, an add_target line or a root path.")
		}
		targets = append(targets, t)
	}
	return targets, nil
}

// withSessions logs in, reports what failed, runs use and logs out. use gets at least one session or failure.
func (a *app) withSessions(
	ctx context.Context, targets []config.Target, o resolve.Options, k user.RecoveryOptions,
	use func([]*user.Session, []error) error,
) error {
	k.Log = a.log
	if k.Recover {
		a.cfg = user.Recovering(a.cfg)
		a.cfg.Service.Recovery.Limit = a.cfg.Service.ForegroundLimit
	}
	return a.withHost(ctx, func(ctx context.Context, host *attach.Host) error {
		sessions, failures := host.User.Login(ctx, targets, o, k)
		a.report(failures...)
		defer func() {
			for _, s := range sessions {
				was := s.Attachment()
				if err := s.Close(); err != nil && was.State == backend.Running {
					a.log.Warn().Err(err).Str("address", was.Address).Msg("the target did not confirm the logout")
				}
			}
		}()
		return use(sessions, failures)
	})
}
