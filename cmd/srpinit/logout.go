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
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/up"
)

type logoutResult struct {
	sessionsResult
	// Drained is the ports that stay drained after --all.
	Drained []string `json:"drained,omitempty"`
	// Forgotten is the silent addresses that no session awaits any more.
	Forgotten []string `json:"forgotten,omitempty"`
}

func (r logoutResult) writeText(w io.Writer) {
	for _, s := range r.Sessions {
		fmt.Fprintf(w, "Logged out of %s, path %s on %s.\n", s.target(), s.Path, s.Port)
	}
	for _, address := range r.Forgotten {
		fmt.Fprintf(w, "Gave up %s, which had not answered.\n", address)
	}
	for _, port := range r.Drained {
		fmt.Fprintf(w, "%s stays drained until `srpinit login %[1]s` or a reboot.\n", port)
	}
}

type logoutFlags struct {
	resolve.Options
	all, force, userspace bool
	drain                 []string
}

// checkUsage refuses the forms of logout that are mixed, or name nothing.
func (f *logoutFlags) checkUsage(cmd *cobra.Command, args []string) error {
	narrowed := cmd.Flags().Changed("via") || f.IDExt != nil || len(f.LUNs) > 0
	switch {
	case f.userspace && !f.all:
		return errors.New("--userspace goes only with --all")
	case len(f.drain) > 1:
		return errors.New("drain one port at a time")
	case len(f.drain) == 1 && (f.all || narrowed || len(args) > 0):
		return errors.New("--drain takes every path of one port, so it goes without WHAT, --all, --via, --id-ext and --lun")
	case len(f.drain) == 1:
		return nil
	case len(f.LUNs) > 0 && (f.all || len(args) == 0):
		return errors.New("name the target whose LUN is to be retired")
	case f.all == (len(args) > 0):
		return errors.New("name what to log out of, or else give --all")
	}
	return nil
}

func (a *app) logoutCommand() *cobra.Command {
	var f logoutFlags
	cmd := &cobra.Command{
		Use:   "logout WHAT...|--all|--drain PORT",
		Short: "Flush and remove sessions, drain a port, or retire a LUN",
		Long: `End sessions, and remove all their disks.

WHAT is a TARGET as for login, a name from the config file, a device, or a path that "srpinit status" shows.
If it is an address that has been silent since its login, the session stays, and stops asking that address.

Logout flushes each disk first. It refuses while a disk is mounted or held open. It also refuses while a path
is down and writes may be waiting for it. It deactivates the logical volumes and closes the LUKS containers on
the disks, if all of those are idle.

With --lun, it removes only that LUN and its idle multipath map, and the sessions stay.

With --drain, it takes a target port or a local port out of use while the disks stay mounted. It refuses unless
every disk in use keeps another active path, in a multipath map or in a session of srpinit's own. The drain
lasts until "srpinit login PORT" or a reboot.`,
		Example: `  srpinit logout 0002c90300a1b2c0
  srpinit logout /dev/sdb
  srpinit logout --all
  srpinit logout 0002c90300a1b2c0 --lun 3
  srpinit logout --drain mlx5_0:1`,
		Args: f.checkUsage,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(f.drain) > 0 {
				return a.drain(cmd.Context(), f.drain[0], f.force)
			}
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
				if len(f.LUNs) > 0 {
					return a.retire(ctx, host, args, f)
				}
				return a.logout(ctx, host, args, f)
			})
		},
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	addIDExtFlag(flags, &f.Options)
	flags.BoolVar(&f.all, "all", false, "log out of every session that srpinit made, except those of a boot --login-only")
	flags.BoolVar(&f.userspace, "userspace", false, "with --all, leave the kernel's sessions")
	flags.BoolVar(&f.force, "force", false, "log out even if that loses data")
	addLUNFlag(flags, &f.Options, "retire only the LUN with this `NUMBER`, and keep the sessions")
	flags.StringArrayVar(&f.drain, "drain", nil, "take this target `PORT` or local port out of use until its next login")
	_ = cmd.RegisterFlagCompletionFunc("drain", a.completePorts) // the flag exists
	return cmd
}

func (a *app) logout(ctx context.Context, host *attach.Host, args []string, f logoutFlags) error {
	host.Kernel.AwaitLogins(ctx)
	chosen, failures, err := a.choose(ctx, host, args, f.Options)
	if err != nil {
		return err
	}
	var forgotten []string
	if slices.ContainsFunc(failures, func(err error) bool { return errcode.Of(err) == errcode.NotFound }) {
		forgotten, err = host.Forget(ctx, args)
		if err != nil {
			return err
		}
	}
	if len(forgotten) > 0 {
		chosen, failures = nil, nil
		rest := slices.DeleteFunc(args, func(what string) bool { return slices.Contains(forgotten, what) })
		if len(rest) > 0 {
			chosen, failures, _ = a.choose(ctx, host, rest, f.Options) // their usage has been checked
		}
	}
	if f.all {
		chosen = a.withoutRoots(slices.DeleteFunc(chosen, func(a backend.Attachment) bool {
			return !a.Ours || f.userspace && a.Frontend == backend.Kernel
		}))
	}
	a.suppress(chosen, true) // first, or a daemon might be quicker
	removed, refused := host.Logout(ctx, chosen, f.force)
	a.suppress(slices.DeleteFunc(chosen, func(s backend.Attachment) bool {
		return slices.ContainsFunc(removed, func(gone backend.Attachment) bool { return gone.Name == s.Name })
	}), false)
	if f.force && len(removed) > 0 {
		failures = relist(ctx, host, failures)
	}
	failures = slices.Concat(refused, failures) // a disk in use matters more, and so sets the exit code
	var drained []string
	if f.all {
		drained = drainedPorts(host)
		if err := host.ForgetDrained(ctx); err != nil {
			failures = append(failures, err)
		}
	}
	a.report(failures...)
	result := logoutResult{describeSessions(removed, failures), drained, forgotten}
	return a.conclude(result, len(failures) == 0, failures)
}

// suppress keeps a daemon from logging in to sessions again, or lets it.
func (a *app) suppress(sessions []backend.Attachment, suppressed bool) {
	for _, s := range sessions {
		for _, key := range s.Keys() {
			if err := up.SuppressedIn(string(rundir.For(a.cfg, env.Root))).Set(key, suppressed); err != nil {
				a.log.Warn().Err(err).Msg("cannot record for the daemon whether to log in again")
			}
		}
	}
}
