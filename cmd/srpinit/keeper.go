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

// keeper follows the config file beside the service. It is a process of its own, because
// one that is killed while it mounts a disk that it serves could never exit.
type keeper struct {
	*app
	dir                        rundir.Dir
	stopFollowing, stopMetrics func()
	// reloads has SIGHUP, which an up with a newer file also causes.
	reloads chan os.Signal

	mu       sync.Mutex
	current  *up.Machine
	steps    []up.Step
	summary  string
	configOK bool
}

func (a *app) keep(ctx context.Context, dir rundir.Dir) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)
	lock, err := dir.LockReconciler()
	if err != nil {
		return err
	}
	defer lock.Close()
	k := &keeper{app: a, dir: dir, reloads: hangups, stopFollowing: func() {}, stopMetrics: func() {}, current: a.machineFor(config.Config{Service: a.cfg.Service}, false)}
	defer func() { k.stopMetrics() }()
	if err := k.prepare(ctx, a.cfg); err != nil && !dir.HasSessions() {
		return err
	} else if k.broken = errors.Join(k.broken, err); k.broken != nil {
		a.log.Error().Msg(wire.Line("following no file until SIGHUP: " + k.broken.Error()))
	}
	if k.configOK, k.sources.Previous = k.broken == nil, new(config.Config); k.configOK {
		k.sources.Previous = &a.cfg
	}

	// The service outlives the following, which may be in the middle of a mount.
	serving, stopService := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancel(ctx)
	var service sync.WaitGroup
	service.Go(func() {
		defer stop()
		err = a.supervise(serving, dir, k.hasWork())
	})
	if (client.Client{Dir: dir, Supervised: true}).Await(ctx) == nil {
		if notify(sd.SdNotifyReady); k.broken == nil {
			k.follow(ctx)
		}
	}
	for ctx.Err() == nil {
		select {
		case <-hangups:
			notify(sd.SdNotifyReloading + "\n" + sd.SdNotifyMonotonicUsec())
			k.reload(ctx)
			notify(sd.SdNotifyReady)
		case <-ctx.Done():
		}
	}
	notify(sd.SdNotifyStopping)
	k.stopFollowing()
	stopService()
	service.Wait()
	return err
}

func notify(state string) { _, _ = sd.SdNotify(false, state) } // systemd acts on its absence

// hasWork reports whether there is more to do than a service that login has started does.
func (k *keeper) hasWork() bool {
	return k.hasConfig() || len(k.cfg.Rules) > 0 || k.cfg.Metrics != "" || os.Getenv("NOTIFY_SOCKET") != ""
}

// prepare makes cfg the current one, unless it cannot be used.
func (k *keeper) prepare(ctx context.Context, cfg config.Config) error {
	if rundir.For(cfg, machine.Root) != k.dir {
		return errors.New("run_dir cannot change while the daemon runs")
	}
	m := k.machineFor(cfg, false)
	m.Outdated = func() {
		select {
		case k.reloads <- syscall.SIGHUP:
		default:
		}
	}
	host, err := m.NewHost(m.Console)
	if err != nil {
		return err
	}
	defer host.Close()
	if address := cfg.Metrics; address != k.current.Config.Metrics {
		stop := func() {}
		if address != "" {
			if stop, err = k.serveMetrics(ctx, address); err != nil {
				return err
			}
		}
		k.stopMetrics()
		k.stopMetrics = stop
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.current = m
	return nil
}

func (k *keeper) serveMetrics(ctx context.Context, address string) (stop func(), err error) {
	bound, stop, err := metrics.Serve(ctx, address, func() metrics.State {
		k.mu.Lock()
		m, state := k.current, metrics.State{Steps: k.steps, ConfigOK: k.configOK}
		k.mu.Unlock()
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
		k.log.Info().Stringer("address", bound).Msg("serving metrics")
	}
	return stop, err
}

func (k *keeper) follow(ctx context.Context) {
	k.stopFollowing()
	ctx, cancel := context.WithCancel(ctx)
	var following sync.WaitGroup
	m := k.current
	following.Go(func() { m.Tend(ctx) })
	if k.hasConfig() || len(m.Desired.Rules) > 0 {
		following.Go(func() { m.Follow(ctx, k.seen) })
	}
	k.stopFollowing = func() { cancel(); following.Wait() }
}

func (k *keeper) seen(steps []up.Step) {
	done := slices.DeleteFunc(slices.Clone(steps), func(s up.Step) bool { return !s.IsUp() })
	summary := fmt.Sprintf("STATUS=%d of %d targets and mounts are up", len(done), len(steps))
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.steps = steps; summary != k.summary {
		k.summary = summary
		notify(summary)
	}
}

func (k *keeper) reload(ctx context.Context) {
	cfg, err := k.load(true)
	if path, _ := k.configPath(); err == nil && !k.hasConfig() && len(cfg.Rules) == 0 {
		err = fmt.Errorf("there is no %s", path)
	} else if err == nil {
		err = k.prepare(ctx, cfg)
	}
	k.mu.Lock()
	k.configOK = err == nil
	k.mu.Unlock()
	if err != nil {
		k.log.Error().Msg(wire.Line("keeping the old configuration: " + err.Error()))
		return
	}
	for _, warning := range cfg.Warnings {
		k.log.Warn().Msg(wire.Line(warning))
	}
	k.log.Info().Msg("the configuration has been read again")
	k.follow(ctx)
}
