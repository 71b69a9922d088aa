package main

import (
	"context"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/inprocess"
)

// withSessions logs in, reports what failed, runs use and logs out. use gets at least one session or failure.
func (a *app) withSessions(
	ctx context.Context, targets []config.Target, o inprocess.Options, use func([]*user.Session, []error) error,
) error {
	o.Driver, o.Trace, o.Log, o.LoadModules = env.Driver, a.trace, a.log, true
	group, err := inprocess.Open(ctx, targets, a.cfg, o)
	if err != nil {
		return err
	}
	defer group.Close() // it logs a logout that fails
	a.report(group.Failures...)
	return use(group.Sessions, group.Failures)
}
