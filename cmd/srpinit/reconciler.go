package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	sd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/daemon"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/wire"
)

// reconciler follows the config file beside the daemon. It is a process of its own, because
// one that is killed while it mounts a disk that it serves could never exit.
type reconciler struct {
	*app
	dir                          rundir.Dir
	stopReconciling, stopMetrics func()
	// reloads has SIGHUP, which an up with a newer file also causes.
	reloads chan os.Signal

	mu       sync.Mutex
	current  *up.Reconciler
	steps    []up.Step
	summary  string
	configOK bool
}

func (a *app) runReconciler(ctx context.Context, dir rundir.Dir) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)
	lock, err := dir.LockReconciler()
	if err != nil {
		return err
	}
	defer lock.Close()
	r := &reconciler{
		app: a, dir: dir, reloads: hangups, stopReconciling: func() {}, stopMetrics: func() {},
		current: a.reconcilerFor(config.Config{Service: a.cfg.Service}, false),
	}
	defer func() { r.stopMetrics() }()
	err = r.prepare(ctx, a.cfg)
	if err != nil && !dir.HasSessions() {
		return err
	}
	r.broken = errors.Join(r.broken, err)
	if r.broken != nil {
		a.log.Error().Msg(wire.Line("ignoring the config file until SIGHUP: " + r.broken.Error()))
	}
	r.configOK, r.sources.Previous = r.broken == nil, new(config.Config)
	if r.configOK {
		r.sources.Previous = &a.cfg
	}

	// The daemon outlives the reconciliation, which may be in the middle of a mount.
	serving, stopDaemon := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancel(ctx)
	var supervisor sync.WaitGroup
	var superviseErr error
	resident := &daemon.Resident{Dir: dir, StandBy: r.hasWork()}
	supervisor.Go(func() {
		defer stop()
		superviseErr = a.supervise(serving, dir, resident)
	})
	if (client.Client{Dir: dir, Supervised: true}).Await(ctx) == nil {
		notify(sd.SdNotifyReady)
		if r.broken == nil {
			r.restart(ctx)
		}
	}
	for ctx.Err() == nil {
		select {
		case <-hangups:
			notify(sd.SdNotifyReloading + "\n" + sd.SdNotifyMonotonicUsec())
			r.reload(ctx)
			notify(sd.SdNotifyReady)
		case <-ctx.Done():
		}
	}
	notify(sd.SdNotifyStopping)
	r.stopReconciling()
	stopDaemon()
	supervisor.Wait()
	return superviseErr
}

func notify(state string) { _, _ = sd.SdNotify(false, state) } // systemd acts on its absence

// hasWork reports whether there is more to do than a daemon that login has started does.
func (r *reconciler) hasWork() bool {
	return r.hasConfig() || len(r.cfg.Rules) > 0 || r.cfg.Metrics != "" || os.Getenv("NOTIFY_SOCKET") != ""
}

// prepare makes cfg the current one, unless it cannot be used.
func (r *reconciler) prepare(ctx context.Context, cfg config.Config) error {
	if rundir.For(cfg, env.Root) != r.dir {
		return errors.New("run_dir cannot change while the daemon runs")
	}
	m := r.reconcilerFor(cfg, false)
	m.Outdated = func() {
		select {
		case r.reloads <- syscall.SIGHUP:
		default:
		}
	}
	host, err := m.NewHost(m.Console)
	if err != nil {
		return err
	}
	defer host.Close()
	if address := cfg.Metrics; address != r.current.Config.Metrics {
		stop := func() {}
		if address != "" {
			stop, err = r.serveMetrics(ctx, address)
			if err != nil {
				return err
			}
		}
		r.stopMetrics()
		r.stopMetrics = stop
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.current = m
	return nil
}

func (r *reconciler) restart(ctx context.Context) {
	r.stopReconciling()
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	m := r.current
	running.Go(func() { m.Tend(ctx) })
	if r.hasConfig() || len(m.Desired.Rules) > 0 {
		running.Go(func() { m.Reconcile(ctx, r.seen) })
	}
	r.stopReconciling = func() {
		cancel()
		running.Wait()
	}
}

func (r *reconciler) seen(steps []up.Step) {
	done := slices.DeleteFunc(slices.Clone(steps), func(s up.Step) bool { return !s.IsUp() })
	summary := fmt.Sprintf("STATUS=%d of %d targets and mounts are up", len(done), len(steps))
	r.mu.Lock()
	defer r.mu.Unlock()
	r.steps = steps
	if summary != r.summary {
		r.summary = summary
		notify(summary)
	}
}

func (r *reconciler) reload(ctx context.Context) {
	cfg, err := r.load(true)
	if err == nil && !r.hasConfig() && len(cfg.Rules) == 0 {
		path, _ := r.configPath()
		err = fmt.Errorf("there is no %s", path)
	} else if err == nil {
		err = r.prepare(ctx, cfg)
	}
	r.mu.Lock()
	r.configOK = err == nil
	r.mu.Unlock()
	if err != nil {
		r.log.Error().Msg(wire.Line("keeping the old configuration: " + err.Error()))
		return
	}
	for _, warning := range cfg.Warnings {
		r.log.Warn().Msg(wire.Line(warning))
	}
	r.log.Info().Msg("the configuration has been read again")
	r.restart(ctx)
}
