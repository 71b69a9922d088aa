package user

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend/user/trial"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/session"
)

// Our choices.
const (
	// probePause is the mean time between probes of a spare path. Linux's target logs a line for each.
	probePause = 30 * time.Second
	// settlePause lets a new channel confirm its disks before all paths are probed.
	settlePause = 2 * time.Second
	// checkPatience covers a silent login, or a login and a lost transfer.
	checkPatience = 8 * time.Second
	// recheckPatience is the wait for a path that is known to be down. If it is back, it answers long before.
	recheckPatience = 2 * time.Second
)

// prober tests the paths of a running session, beside its channel.
type prober struct {
	dialer *dialer
	// disks is [RecoveryOptions.Disks].
	disks func() []session.Info
	work  sync.WaitGroup
	// reconnected asks for a probe of every path. It has capacity 1.
	reconnected chan struct{}
	stop        context.CancelFunc // ends run

	mu      sync.Mutex
	probes  map[int]*runningProbe // by path
	paused  bool
	stopped bool
}

type runningProbe struct {
	cancel context.CancelFunc
	done   chan struct{}
}

func newProber(d *dialer, disks func() []session.Info) *prober {
	return &prober{
		dialer: d, disks: disks, reconnected: make(chan struct{}, 1), probes: make(map[int]*runningProbe), stop: func() {},
	}
}

// startSchedule probes from now on without being asked.
func (p *prober) startSchedule() {
	ctx, stop := context.WithCancel(context.Background())
	p.stop = stop
	p.dialer.distrustDrained() // an earlier daemon may have applied the drain
	p.work.Go(func() { p.run(ctx) })
}

// run probes the spare paths at intervals. It probes the one in use only after a reconnect, and while that loses
// large packets. The session's keepalive and its report of a stall cover the rest.
func (p *prober) run(ctx context.Context) {
	timer := time.NewTimer(settlePause)
	defer timer.Stop()
	all := false
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.reconnected:
			all = true
			timer.Reset(settlePause)
			continue
		case <-timer.C:
		}
		n := p.dialer.snapshot()
		for i := range n.Paths {
			if all || i != n.Active || p.dialer.conditions.of(i).lossy != nil {
				p.start(i)
			}
		}
		all = false
		timer.Reset(probePause*9/10 + rand.N(probePause/5))
	}
}

// check probes every path, and waits for the results.
func (p *prober) check(ctx context.Context) {
	var waits sync.WaitGroup
	for i := range p.dialer.snapshot().Paths {
		patience := checkPatience
		if known := p.dialer.conditions.of(i); !known.works() {
			patience = recheckPatience
		}
		done := p.start(i)
		if done == nil {
			continue
		}
		waits.Go(func() {
			select {
			case <-done:
			case <-time.After(patience):
			case <-ctx.Done():
			}
		})
	}
	waits.Wait()
}

// start begins a probe of path i, unless one is running. It returns a channel that is closed when that has its result,
// or nil if the path may not be probed now.
func (p *prober) start(i int) <-chan struct{} {
	if p.dialer.isDrained(i) {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.paused || p.stopped {
		return nil
	}
	if running := p.probes[i]; running != nil {
		return running.done
	}
	ctx, cancel := errcode.WithTimeout(context.Background(), checkPatience)
	probe := &runningProbe{cancel: cancel, done: make(chan struct{})}
	p.probes[i] = probe
	p.work.Go(func() {
		defer cancel()
		var disks []session.Info
		if p.disks != nil && i != p.dialer.redial.Active() {
			disks = p.disks()
		}
		conn, err := p.dialer.try(ctx, i, disks, trial.Offered)
		p.finish(i, probe, err)
		if err == nil {
			_ = conn.Close() // no command is left on it
		}
	})
	return probe.done
}

// finish records a probe's result, unless the probe has been cancelled.
func (p *prober) finish(i int, probe *runningProbe, err error) {
	defer close(probe.done)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.probes[i] != probe {
		return
	}
	delete(p.probes, i)
	n := p.dialer.snapshot()
	// The session's own channel shows all else about the path in use.
	telling := err == nil || trial.LostLargePackets(err) || i != n.Active
	switch {
	case errors.Is(err, errDrained):
	case LacksMultichannel(err): // it answers, and nothing more can be known
		p.dialer.conditions.record(i, n.Paths[i], nil)
	case telling:
		p.dialer.conditions.record(i, n.Paths[i], err)
	}
}

// pause cancels the probes, and starts none until resume. The session's logins would disconnect them,
// and try every path anyway.
func (p *prober) pause() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused = true
	for _, probe := range p.probes {
		probe.cancel()
	}
	clear(p.probes)
}

func (p *prober) resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused = false
	select {
	case p.reconnected <- struct{}{}:
	default:
	}
}

// close ends all probes, and waits for them.
func (p *prober) close() {
	p.mu.Lock()
	p.stopped = true
	p.mu.Unlock()
	p.pause()
	p.stop()
	p.work.Wait()
}
