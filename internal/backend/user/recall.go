package user

import (
	"context"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/mad"
)

// Our choices.
const (
	// recallPause is the time between attempts to reach an awaited TARGET, and recallTime the limit of one.
	recallPause = 2 * time.Second
	recallTime  = 30 * time.Second
)

// awaitedOf returns what it takes to plan a TARGET again later, from the same local port and as the same initiator.
func (b *Backend) awaitedOf(found resolve.Result, o resolve.Options, guid mad.GUID) backend.Awaited {
	t := found.Target
	if found.Link.Pinned {
		t.Source = found.Link.Local
	}
	onAdapter := found.OnFabric || found.Link.Adapter != nil
	if b.resolver.Identity(t).GUID == 0 && !found.Link.Peer.IsLoopback() && !onAdapter {
		t.InitiatorGUID = guid
	}
	a := backend.Awaited{Target: t, IDExt: o.IDExt, Class: o.Class, PKey: o.PKey, Rules: o.Rules, Join: b.Join}
	_, a.Address = b.ports.Ends(t)
	switch { // as its path would have it
	case found.OnFabric:
		a.Address, a.Ports = resolve.FabricName(t), b.chosenPorts()
	case found.Link.Peer.IsValid():
		a.Address = found.Link.Peer.String()
	}
	if t.Port != 0 {
		a.Address = net.JoinHostPort(a.Address, strconv.Itoa(int(t.Port)))
	}
	return a
}

// chosenPorts names the adapters' ports that --via allows, or none if it is not set.
func (b *Backend) chosenPorts() (names []string) {
	if !b.ports.Via().IsSet() {
		return nil
	}
	for _, a := range b.ports.Allowed() {
		names = append(names, a.String())
	}
	return names
}

// isAwaitable reports whether a TARGET is one address. A name on InfiniBand costs a scan, and so is only followed.
func isAwaitable(a backend.Awaited) bool { return a.Target.Form != config.FormIOCGUID }

// mayAnswerLater reports whether a failure to reach a TARGET can pass although nobody acts on this host.
func mayAnswerLater(err error) bool {
	skip := errcode.SkipOf(err)
	return skip == errcode.Drained || skip == errcode.NotSkipped && errcode.Retryable(err)
}

// SilentError is the failure of a TARGET that a login's sessions await. It has the text of its cause.
type SilentError struct {
	error
	address string
}

func markSilent(err error, a backend.Awaited) error {
	if err == nil {
		return nil
	}
	return &SilentError{err, a.Address}
}

func (e *SilentError) Unwrap() error { return e.error }

// Reached reports whether the TARGET has become a path of n.
func (e *SilentError) Reached(n *backend.Nexus) bool {
	return slices.ContainsFunc(n.Paths, func(p backend.Path) bool { return p.Address == e.address }) &&
		!slices.ContainsFunc(n.Awaited, func(a backend.Awaited) bool { return a.Address == e.address })
}

// Recall asks a session's awaited TARGETs again. It changes nothing. It returns the addresses of those that have
// answered, for [Session.NoteAnswers], and those of their paths that lead to the session's disks, for
// [Session.AddPaths]. A service with other disks is left out: it is for a login to attach.
// With some addresses, it asks only those. It also asks the followed TARGETs if they are due, or with some addresses.
func (b *Backend) Recall(ctx context.Context, s *Session, only ...string) (answered []string, paths *backend.Nexus) {
	type result struct {
		paths    *backend.Nexus
		answered bool
	}
	paths = s.Nexus()
	awaited := slices.DeleteFunc(paths.Awaited, func(a backend.Awaited) bool {
		return len(only) > 0 && !slices.Contains(only, a.Address) || b.avoids(ctx, a)
	})
	questions := questionsFor(awaited, paths.Followed, s.beginFollowing() || len(only) > 0)
	paths.Awaited = nil
	results := fanout.Map(resolve.ParallelHosts, questions, func(q question) result {
		a := q.options
		o := resolve.Options{IDExt: a.IDExt, Class: a.Class, PKey: a.PKey, Rules: a.Rules, LUNs: paths.LUNs, Ports: a.Ports}
		planned, _, failures := b.plan(ctx, q.targets, o, purpose{login: true, session: paths, join: a.Join})
		planned = slices.DeleteFunc(planned, func(n *backend.Nexus) bool {
			return b.isDrained(o)(n) || n.UsesVerbs() && paths.HasPaths(n)
		})
		ran := len(s.runningPaths()) > 0
		joined, unseen := b.join(ctx, b.candidates(slices.Insert(planned, 0, paths.Clone()), s), a.Join)
		for _, c := range unseen {
			if !isReachedOtherwise(c.Nexus, joined) {
				failures = append(failures, c.failure)
			}
		}
		if q.followed {
			s.noteMissingPaths(failures)
		}
		// Without a path, the session cannot tell whether a larger disk is its own, which has grown.
		undecided := len(joined) > 1 && (!ran || len(s.runningPaths()) == 0)
		return result{joined[0], ctx.Err() == nil && !undecided && !slices.ContainsFunc(failures, mayAnswerLater)}
	})
	wanted := paths.LUNs
	for i, r := range results {
		paths.Merge(r.paths)
		if r.answered {
			answered = append(answered, questions[i].awaited...)
		}
	}
	paths.LUNs = wanted
	return answered, paths
}

// avoids reports whether the way to an awaited TARGET is drained.
func (b *Backend) avoids(ctx context.Context, a backend.Awaited) bool {
	drains := resolve.DrainTable(b.Drains.List())
	if len(drains) == 0 {
		return false
	}
	if _, drained := drains.Covers("", a.Address); drained {
		return true
	}
	local, host := b.ports.Ends(a.Target)
	link, _ := b.ports.Route(ctx, local, host) // the plan reports that
	_, drained := drains.Covers(link.Local.String(), "")
	return drained
}

// StopAwaiting forgets the awaited TARGET that has an address.
func (s *Session) StopAwaiting(address string) {
	s.update(func() { s.plan.StopAwaiting(address) })
}

// NoteAnswers forgets the awaited TARGETs that have answered at these addresses.
func (s *Session) NoteAnswers(addresses []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, address := range addresses {
		s.plan.StopAwaiting(address)
		isPath := slices.ContainsFunc(s.plan.Paths, func(p backend.Path) bool { return p.Address == address })
		s.log.Info().Str("address", address).Bool("is_path", isPath).Msg("an address that was silent has answered")
	}
}

// startRecall calls [RecoveryOptions.Recall] whenever the session awaits a TARGET, or is due to ask those that it
// follows.
func (s *Session) startRecall() {
	if s.options.Recall == nil {
		return
	}
	s.noteFabric()
	s.beginFollowing()
	s.spawn(func() {
		hasTargets := func() bool {
			n := s.Nexus()
			return len(n.Awaited)+len(n.Followed) > 0
		}
		for s.await(s.open, hasTargets) {
			ctxtime.Sleep(s.open, recallPause)
			if s.open.Err() != nil {
				return
			}
			if !s.noteFabric() && len(s.Nexus().Awaited) == 0 {
				continue
			}
			ctx, cancel := errcode.WithTimeout(s.open, recallTime)
			s.options.Recall(ctx, s)
			cancel()
		}
	})
}
