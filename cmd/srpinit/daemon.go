package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/daemon"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/up"
)

type daemonFlags struct{ unsupervised, onDemand, forRoot, dry bool }

func (a *app) daemonCommand() *cobra.Command {
	var f daemonFlags
	cmd := &cobra.Command{
		Use:   "daemon",
		Short: "Keep sessions running, and apply the config file continuously",
		Long: `Keep sessions running, and keep the config file's targets attached and mounted.

The daemon runs the userspace sessions. A supervising process restarts it if it dies.

If there is a config file, the daemon attaches each target that the file names or allows, whenever that target
appears. It also mounts the file's mounts. It does not bring back what you have unmounted or logged out.
Send SIGHUP to make it read the file again.

When the daemon stops, disks and mounts stay. I/O on the daemon's own sessions waits for the next daemon.`,
		Example: "  srpinit daemon\n  srpinit daemon --metrics 127.0.0.1:9479",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return a.daemon(cmd.Context(), f) },
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	addIdentityFlags(flags)
	addRulesFlag(flags)
	flags.String("metrics", "off", "serve Prometheus metrics on this `ADDRESS`, such as 127.0.0.1:9479")
	flags.BoolVar(&f.dry, "dry-run", false, "print the plan, as up does, and exit")
	flags.BoolVar(&f.unsupervised, "unsupervised", false,
		"only run sessions: ignore the config file's targets and mounts, and leave restarts to another program")
	flags.BoolVar(&f.onDemand, "on-demand", false,
		"only run sessions, exit when there is none, and limit the log's size (login uses this)")
	flags.BoolVar(&f.forRoot, "for-root", false,
		"only run sessions, never stop, and limit the log's size (boot uses this)")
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
	if !f.forRoot {
		if err := daemon.YieldToVerbs(dir); err != nil {
			a.log.Warn().Err(err).Msg("the sessions on RDMA adapters stay down")
		}
	}
	signal.Ignore(syscall.SIGHUP)
	if f.forRoot { // an init signals all processes before it has finished with the root
		signal.Ignore(syscall.SIGINT, syscall.SIGTERM)
		ctx = context.WithoutCancel(ctx)
	}
	if err := errors.Join(daemon.BecomeFlusher(), daemon.PinMemory()); err != nil && os.Geteuid() == 0 {
		a.log.Warn().Err(err).Msg("the daemon may stall when memory is short")
	}
	out := a.stderr
	if f.onDemand || f.forRoot {
		out = daemon.Capped(os.Stderr)
	}
	log := daemon.Unblocked(out)
	defer log.Close()
	a.log = a.newLog(log, a.cfg.LogLevel)
	switch {
	case f.unsupervised:
		return a.runSessions(ctx, dir, f)
	case f.forRoot:
		return daemon.SuperviseRoot(dir, func() error { return a.supervise(ctx, dir, nil) })
	case f.onDemand:
		return a.supervise(ctx, dir, nil)
	}
	return a.runReconciler(ctx, dir)
}

// runSessions is the daemon proper, which a supervisor has started.
func (a *app) runSessions(ctx context.Context, dir rundir.Dir, f daemonFlags) error {
	m := env
	m.Trace, m.Log = a.trace, a.log
	if f.forRoot {
		stop := daemon.PostponeCollection()
		defer stop()
	}
	err := daemon.Run(ctx, daemon.Config{
		Dir: dir, Env: m.Ports(), CheckIDs: m.CheckIDs, Settings: a.cfg.Settings,
		OnDemand: f.onDemand, ForRoot: f.forRoot,
	})
	if errcode.Of(err) == errcode.InUse && dir.Resident() == strconv.Itoa(os.Getppid()) {
		return reported{err} // the parent takes over from the other daemon, or says why not
	}
	return err
}

// supervise runs the daemon until ctx ends. It reads no file, so that none can keep it from restarting.
func (a *app) supervise(ctx context.Context, dir rundir.Dir, resident *daemon.Resident) error {
	args := append(slices.Clone(os.Args), "--unsupervised", "--set", "rules=", "--set", "run_dir="+string(dir), "--set",
		"log_level="+a.cfg.LogLevel.String())
	stopTending := a.tendDevices(ctx, dir)
	defer stopTending()
	code, err := daemon.Supervise(ctx, args, resident, a.log)
	if code != 0 {
		return reported{childExit(code)}
	}
	return err
}

// tendDevices resizes, protects and removes the daemon's devices until stop. The daemon must not do that itself.
func (a *app) tendDevices(ctx context.Context, dir rundir.Dir) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	devices := client.NewBackend(client.Client{Dir: dir, Log: io.Discard, Supervised: true}, env.Driver, a.log)
	var running sync.WaitGroup
	running.Go(func() { devices.Tend(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}
