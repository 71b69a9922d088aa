package main

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/daemon"
)

type daemonFlags struct{ unsupervised, onDemand bool }

func (a *app) daemonCommand() *cobra.Command {
	var f daemonFlags
	cmd := &cobra.Command{
		Use:   "daemon",
		Short: "Run the resident service, which keeps sessions and their devices",
		Long: `Daemon keeps the sessions that need no RDMA adapter. Login starts it if need be, so this is for running it
from an init system or watching its log. It restarts itself if it dies, unless systemd is there to do that.
When it stops, its disks stay, and their I/O waits for the next one.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.daemon(cmd.Context(), f) },
	}
	flags := cmd.Flags()
	flags.BoolVar(&f.unsupervised, "unsupervised", false, "leave restarts to another program, as under a systemd unit of Type=notify")
	flags.BoolVar(&f.onDemand, "on-demand", false, "exit when there is no session, and cap the log; login starts it so")
	a.addTraceFlag(flags)
	return cmd
}

func (a *app) daemon(ctx context.Context, f daemonFlags) error {
	dir := daemon.DirFor(a.cfg, machine.Root)
	if dir == "" {
		return badInput(errors.New("XDG_RUNTIME_DIR is not set"), "Run it as root, or choose a directory with --set run_dir=DIR.")
	}
	if err := errors.Join(daemon.BecomeFlusher(), daemon.StayResident()); err != nil && os.Geteuid() == 0 {
		a.log.Warn().Err(err).Msg("the service may stall when memory is short")
	}
	if !f.unsupervised && os.Getenv("NOTIFY_SOCKET") == "" {
		code, err := daemon.Supervise(ctx, append(slices.Clone(os.Args), "--unsupervised"), os.Stderr, a.log)
		if code != 0 {
			return reported{attach.Fail(attach.Kind(code), errors.New("the service has said why"), "")}
		}
		return err
	}
	out := a.stderr
	if f.onDemand {
		out = daemon.Capped(os.Stderr)
	}
	log := daemon.Unblocked(out)
	defer log.Close()
	m := machine
	m.Trace, m.Log = a.trace, newLog(log, a.cfg.LogLevel)
	return daemon.Run(ctx, daemon.Config{Dir: dir, Machine: m, Settings: a.cfg.Settings, OnDemand: f.onDemand})
}
