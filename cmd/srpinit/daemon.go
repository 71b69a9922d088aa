package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/daemon"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/up"
)

type daemonFlags struct{ unsupervised, onDemand, forRoot, dry bool }

func (a *app) daemonCommand() *cobra.Command {
	var f daemonFlags
	cmd := &cobra.Command{
		Use:   "daemon",
		Short: "Keep sessions alive, and the machine matching the config file",
		Long: `Daemon runs the service that keeps the sessions that need no RDMA adapter, and restarts it if it dies.
If there is a config file, it also attaches and mounts what that names or allows, whenever it appears.
SIGHUP reads the file again. What a person has unmounted or logged out stays so.
When it stops, the disks and mounts stay, and the I/O of its own sessions waits for the next one.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.daemon(cmd.Context(), f) },
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	addIdentityFlags(flags)
	addRulesFlag(flags)
	flags.String("metrics", "off", "serve Prometheus metrics on this `ADDRESS`, such as 127.0.0.1:9479")
	flags.BoolVar(&f.dry, "dry-run", false, "print the plan, as up does, and exit")
	flags.BoolVar(&f.unsupervised, "unsupervised", false,
		"be only the service: follow no file, and leave restarts to another program")
	flags.BoolVar(&f.onDemand, "on-demand", false,
		"follow no file, exit when there is no session, and cap the log; login starts it so")
	flags.BoolVar(&f.forRoot, "for-root", false, "follow no file, never stop, and cap the log; boot starts it so")
	a.addTraceFlag(flags)
	return cmd
}

func (a *app) daemon(ctx context.Context, f daemonFlags) error {
	dir := rundir.For(a.cfg, env.Root)
	switch {
	case a.broken != nil && (f.dry || !dir.HasSessions()): // their I/O must not wait for a file to be mended
		return badInput(a.broken, "")
	case f.dry:
		return a.withReconciler(ctx, true, func(ctx context.Context, m *up.Reconciler) ([]up.Step, error) {
			return m.Plan(ctx)
		})
	case dir == "":
		return errNoRunDir
	}
	signal.Ignore(syscall.SIGHUP)
	if f.forRoot { // an init signals all processes before it has finished with the root
		signal.Ignore(syscall.SIGINT, syscall.SIGTERM)
		ctx = context.WithoutCancel(ctx)
	}
	if err := errors.Join(daemon.BecomeFlusher(), daemon.PinMemory()); err != nil && os.Geteuid() == 0 {
		a.log.Warn().Err(err).Msg("the service may stall when memory is short")
	}
	out := a.stderr
	if f.onDemand || f.forRoot {
		out = daemon.Capped(os.Stderr)
	}
	log := daemon.Unblocked(out)
	defer log.Close()
	a.log = newLog(log, a.cfg.LogLevel)
	switch {
	case f.unsupervised:
		m := env
		m.Trace, m.Log = a.trace, a.log
		return daemon.Run(ctx, daemon.Config{
			Dir: dir, Env: m.Ports(), CheckIDs: m.CheckIDs, Settings: a.cfg.Settings,
			OnDemand: f.onDemand, ForRoot: f.forRoot,
		})
	case f.forRoot:
		return daemon.SuperviseRoot(dir, func() error { return a.supervise(ctx, dir, false) })
	case f.onDemand:
		return a.supervise(ctx, dir, false)
	}
	return a.runReconciler(ctx, dir)
}

// supervise runs the daemon until ctx ends. It reads no file, so that none can keep it from restarting.
func (a *app) supervise(ctx context.Context, dir rundir.Dir, standBy bool) error {
	args := append(slices.Clone(os.Args), "--unsupervised", "--set", "rules=", "--set", "run_dir="+string(dir), "--set",
		"log_level="+a.cfg.LogLevel.String())
	code, err := daemon.Supervise(ctx, dir, args, standBy, a.log)
	if code != 0 {
		return reported{childExit(code)}
	}
	return err
}
