package user

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices.
const (
	// probePause is the time between probes of a path that runs, but loses large packets.
	probePause = 30 * time.Second
	// settlePause lets a new login confirm its disks before it is probed.
	settlePause = 2 * time.Second
	// probePatience covers a silent login, or a login and a lost transfer.
	probePatience = 8 * time.Second
)

// CheckPaths probes each path that runs, and has each other one log in at once, so that [Session.Attachment] is up to
// date. It leaves drained paths alone, and disturbs no I/O. While no path runs, it does not wait for the results.
func (s *Session) CheckPaths(ctx context.Context) {
	down := len(s.runningPaths()) == 0
	var checks sync.WaitGroup
	defer checks.Wait()
	for _, p := range s.listPaths() {
		switch n := p.nexus.Load(); {
		case n == nil || p.drained():
		case down:
			n.Wake()
		default:
			checks.Go(func() { p.check(ctx) })
		}
	}
}

func (p *path) check(ctx context.Context) {
	if p.runs() {
		select {
		case <-p.startProbe():
		case <-ctx.Done():
		}
		return
	}
	before := p.condition().attempts
	p.nexus.Load().Wake()
	ctx, cancel := context.WithTimeout(ctx, loginPatience)
	defer cancel()
	p.s.await(ctx, func() bool { return p.runs() || p.condition().attempts != before })
}

// startProbe begins a probe of a path that runs, unless it has one. The result is closed when that has ended.
// A nexus notices by itself if its target falls silent, but not if only large packets are lost.
func (p *path) startProbe() <-chan struct{} {
	s := p.s
	s.mu.Lock()
	running, done := p.probe, make(chan struct{})
	if running == nil {
		p.probe = done
	}
	s.mu.Unlock()
	if running != nil {
		return running
	}
	finish := func() {
		s.update(func() { p.probe = nil })
		close(done)
	}
	started := s.spawn(func() {
		defer finish()
		if !p.runs() {
			return
		}
		ctx, stop := p.whileUp(s.open) // the next login tries the path anyway
		defer stop()
		_ = p.probeOnce(ctx) // the nexus shows all else about the path
		s.leaveLossyPaths()
	})
	if !started {
		finish()
	}
	return done
}

// probeOnce tries a further channel, which disturbs no other even if two addresses are one target port.
func (p *path) probeOnce(ctx context.Context) error {
	ctx, cancel := errcode.WithTimeout(ctx, probePatience)
	defer cancel()
	conn, err := p.try(ctx, true)
	if err == nil {
		_ = conn.Close() // no command is left on it
	}
	return err
}

// leaveLossyPaths disconnects the paths that lose large packets, if another runs.
func (s *Session) leaveLossyPaths() {
	running := s.runningPaths()
	if !slices.ContainsFunc(running, func(p *path) bool { return p.condition().lossy == nil }) {
		return
	}
	for _, p := range running {
		if lossy := p.condition().lossy; lossy != nil {
			p.nexus.Load().Disconnect(lossy)
		}
	}
}

// followLogin checks the disks on a path that has come up. After a reconnect
// it probes the path, and it does so at intervals while that loses large packets.
func (p *path) followLogin(reconnect bool) {
	s := p.s
	started := s.await(s.open, func() bool { return p.nexus.Load() != nil })
	if !started {
		return
	}
	ctx, stop := p.whileUp(s.open)
	defer stop()
	if p.drained() { // since its channel was opened
		_ = s.leave(ctx, []*path{p}, true) // force cannot fail
		return
	}
	s.leaveLossyPaths()
	s.confirmDisks(ctx)
	if !reconnect || len(s.runningPaths()) > 1 { // then it has just had a trial
		return
	}
	ctxtime.Sleep(ctx, settlePause)
	for ctx.Err() == nil {
		<-p.startProbe()
		if p.condition().lossy == nil {
			return
		}
		ctxtime.Sleep(ctx, probePause)
	}
}
