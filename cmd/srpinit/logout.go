package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/up"
)

type logoutResult struct{ sessionsResult }

func (r logoutResult) writeText(w io.Writer) {
	for _, s := range r.Sessions {
		fmt.Fprintf(w, "Logged out of %s, path %s on %s.\n", s.target(), s.Path, s.Port)
	}
}

type logoutFlags struct {
	resolve.Options
	all, force bool
}

func (a *app) logoutCommand() *cobra.Command {
	var f logoutFlags
	cmd := &cobra.Command{
		Use:   "logout WHAT...|--all",
		Short: "Flush and remove sessions",
		Long: `End sessions, and remove all their disks.

WHAT is a TARGET as for login, a name from the config file, a device, or a path that "srpinit status" shows.

Logout flushes each disk first. It refuses while a disk is mounted or held open. It also refuses while a path
is down and writes may be waiting for it.`,
		Example: "  srpinit logout 0002c90300a1b2c0\n  srpinit logout /dev/sdb\n  srpinit logout --all",
		Args: func(_ *cobra.Command, args []string) error {
			if f.all == (len(args) > 0) {
				return errors.New("name what to log out of, or else give --all")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
				return a.logout(ctx, host, args, f)
			})
		},
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	addIDExtFlag(flags, &f.Options)
	flags.BoolVar(&f.all, "all", false, "log out of every session that srpinit made, and of no other")
	flags.BoolVar(&f.force, "force", false, "log out even if that loses data")
	return cmd
}

func (a *app) logout(ctx context.Context, host *attach.Host, args []string, f logoutFlags) error {
	host.Kernel.AwaitLogins(ctx)
	chosen, failures, err := a.choose(ctx, host, args, f.Options)
	if err != nil {
		return err
	}
	chosen = slices.DeleteFunc(chosen, func(a backend.Attachment) bool { return f.all && !a.Ours })
	a.suppress(chosen, true) // first, or a daemon might be quicker
	removed, refused := host.Logout(ctx, chosen, f.force)
	a.suppress(slices.DeleteFunc(chosen, func(s backend.Attachment) bool {
		return slices.ContainsFunc(removed, func(gone backend.Attachment) bool { return gone.Name == s.Name })
	}), false)
	if f.force && len(removed) > 0 {
		failures = relist(ctx, host, failures)
	}
	failures = slices.Concat(refused, failures) // a disk in use matters more, and so sets the exit code
	a.report(failures...)
	return a.conclude(logoutResult{describeSessions(removed, failures)}, len(failures) == 0, failures)
}

// suppress keeps a daemon from logging in to sessions again, or lets it.
func (a *app) suppress(sessions []backend.Attachment, suppressed bool) {
	for _, s := range sessions {
		if err := up.SuppressedIn(string(rundir.For(a.cfg, env.Root))).Set(s.Key(), suppressed); err != nil {
			a.log.Warn().Err(err).Msg("cannot record for the daemon whether to log in again")
		}
	}
}
