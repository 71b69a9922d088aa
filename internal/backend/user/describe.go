package user

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
)

// Attachment describes the session, without its frontend and disks.
func (s *Session) Attachment() backend.Attachment {
	state, why := s.State()
	inUse := s.pathsInUse()
	s.mu.Lock()
	if len(inUse) > 0 {
		s.plan.Active = inUse[0].index
	}
	n, paths, downSince := s.plan.Clone(), s.paths, s.outage.since
	s.mu.Unlock()

	a, active := n.Attachment(), paths[n.Active]
	a.State, a.Timers = state.String(), s.timers()
	if active.Adapter == "" {
		a.Counters = s.lease.Counters(active.Local)
	}
	drains := s.drains.List()
	for _, p := range paths {
		described := p.describe(slices.Contains(inUse, p))
		if drain, drained := drainOf(drains, p.Path); drained && !p.runs() {
			described = backend.PathState{State: backend.Drained, DownSince: drain.Since, Reconnects: described.Reconnects}
		}
		a.PathStates = append(a.PathStates, described)
		a.Reconnects += described.Reconnects
		if running := p.nexus.Load(); running != nil {
			a.Retries += running.Stats().Retried
			if p == active {
				a.QueueDepth, a.Channels = running.Depth(), running.Channels()
			}
		}
	}
	known := active.condition()
	a.Trouble = active.trouble(known)
	if why == nil {
		return a
	}
	a.DownSince = cmp.Or(downSince, time.Now()) // the path has yet to report the loss
	a.Reason = sequence(why, mostTelling(active, paths))
	if own := &a.PathStates[n.Active]; own.State != backend.Drained {
		own.State, own.Reason, own.DownSince = a.State, sequence(why, known.failure), a.DownSince
	}
	return a
}

// pathsInUse returns the running paths that are no spares. Those that lose large packets come last.
func (s *Session) pathsInUse() []*path {
	running := s.runningPaths()
	if s.cfg.Service.PathPolicy == config.PathFailover && len(running) > 1 {
		disks := s.listDisks()
		used := slices.DeleteFunc(slices.Clone(running), func(p *path) bool {
			return !slices.ContainsFunc(disks, func(d *Disk) bool { return d.status(p).InUse })
		})
		if len(used) == 0 {
			used = running[:1]
		}
		running = used
	}
	var sound, lossy []*path
	for _, p := range running {
		if p.condition().lossy == nil {
			sound = append(sound, p)
		} else {
			lossy = append(lossy, p)
		}
	}
	return append(sound, lossy...)
}

// describe returns the state of a path that is not drained.
func (p *path) describe(inUse bool) backend.PathState {
	c := p.condition()
	described := backend.PathState{State: backend.Unreachable, DownSince: c.downSince, Reconnects: c.reconnects}
	state, why := p.state()
	switch {
	case state == nexus.Running:
		described = backend.PathState{State: backend.Spare, Reconnects: c.reconnects, Channels: p.nexus.Load().Channels()}
		if inUse {
			described.State = backend.Running
		}
	case LacksMultichannel(c.failure): // it answers, and nothing more can be known
		described.State, described.DownSince = backend.Spare, time.Time{}
	case c.refused():
		described.State, described.Reason = backend.Refused, c.failure.Error()
	case c.failure != nil:
		described.Reason = c.failure.Error()
	case c.lossy != nil:
		described.Reason = p.trouble(c)
	case errors.Is(why, errDrained):
		described.Reason = "it has not answered since its drain"
	default:
		described.Reason = why.Error()
	}
	return described
}

// mostTelling returns the failure that best explains an outage. A refusal says more than silence.
func mostTelling(active *path, paths []*path) error {
	for _, p := range slices.Concat([]*path{active}, paths) {
		if known := p.condition(); known.refused() {
			return known.failure
		}
	}
	return active.condition().failure
}

// sequence spells the loss of a channel, and what has failed since.
func sequence(loss, then error) string {
	if then == nil || errors.Is(loss, then) {
		return loss.Error()
	}
	return loss.Error() + "; then " + then.Error()
}

// timers returns those that rule the session.
func (s *Session) timers() []backend.Timer {
	command := backend.Timer{Name: "command_timeout", Length: s.cfg.Session.CommandTimeout}
	if !s.options.Recover {
		return []backend.Timer{command}
	}
	const off = -1
	service := s.cfg.Service
	return []backend.Timer{
		{Name: "silence", Length: service.Silence}, {Name: "limit", Length: cmp.Or(service.Recovery.Limit, off)}, command,
	}
}
