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
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/metrics"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/wire"
)

// reconciler follows the config file beside the service. It is a process of its own, because
// one that is killed while it mounts a disk that it serves could never exit.
type reconciler struct {
	*app
	dir                        rundir.Dir
	stopFollowing, stopMetrics func()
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
	r := &reconciler{app: a, dir: dir, reloads: hangups, stopFollowing: func() {}, stopMetrics: func() {}, current: a.reconcilerFor(config.Config{Service: a.cfg.Service}, false)}
	defer func() { r.stopMetrics() }()
	if err := r.prepare(ctx, a.cfg); err != nil && !dir.HasSessions() {
		return err
	} else if r.broken = errors.Join(r.broken, err); r.broken != nil {
		a.log.Error().Msg(wire.Line("following no file until SIGHUP: " + r.broken.Error()))
	}
	if r.configOK, r.sources.Previous = r.broken == nil, new(config.Config); r.configOK {
		r.sources.Previous = &a.cfg
	}

	// The service outlives the following, which may be in the middle of a mount.
	serving, stopService := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancel(ctx)
	var service sync.WaitGroup
	service.Go(func() {
		defer stop()
		err = a.supervise(serving, dir, r.hasWork())
	})
	if (client.Client{Dir: dir, Supervised: true}).Await(ctx) == nil {
		if notify(sd.SdNotifyReady); r.broken == nil {
			r.follow(ctx)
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
	r.stopFollowing()
	stopService()
	service.Wait()
	return err
}

func notify(state string) { _, _ = sd.SdNotify(false, state) } // systemd acts on its absence

// hasWork reports whether there is more to do than a service that login has started does.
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
			if stop, err = r.serveMetrics(ctx, address); err != nil {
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

func (r *reconciler) serveMetrics(ctx context.Context, address string) (stop func(), err error) {
	bound, stop, err := metrics.Serve(ctx, address, func() metrics.State {
		r.mu.Lock()
		m, state := r.current, metrics.State{Steps: r.steps, ConfigOK: r.configOK}
		r.mu.Unlock()
		if host, err := m.NewHost(m.Console); err == nil {
			defer host.Close()
			ctx, cancel := errcode.WithTimeout(ctx, m.Config.Timeout)
			defer cancel()
			state.Sessions, err = host.Attached(ctx)
			state.Readable = err == nil
		}
		return state
	})
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errcode.Wrap(errcode.InUse, err, "Choose another address for metrics.")
	} else if err == nil {
		r.log.Info().Stringer("address", bound).Msg("serving metrics")
	}
	return stop, err
}

func (r *reconciler) follow(ctx context.Context) {
	r.stopFollowing()
	ctx, cancel := context.WithCancel(ctx)
	var following sync.WaitGroup
	m := r.current
	following.Go(func() { m.Tend(ctx) })
	if r.hasConfig() || len(m.Desired.Rules) > 0 {
		following.Go(func() { m.Reconcile(ctx, r.seen) })
	}
	r.stopFollowing = func() { cancel(); following.Wait() }
}

func (r *reconciler) seen(steps []up.Step) {
	done := slices.DeleteFunc(slices.Clone(steps), func(s up.Step) bool { return !s.IsUp() })
	summary := fmt.Sprintf("STATUS=%d of %d targets and mounts are up", len(done), len(steps))
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.steps = steps; summary != r.summary {
		r.summary = summary
		notify(summary)
	}
}

func (r *reconciler) reload(ctx context.Context) {
	cfg, err := r.load(true)
	if path, _ := r.configPath(); err == nil && !r.hasConfig() && len(cfg.Rules) == 0 {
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
	r.follow(ctx)
}
