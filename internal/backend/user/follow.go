package user

import (
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
)

// following says when a session asks its TARGETs on InfiniBand for further paths.
// That may cost a scan of the fabric, so it waits for a local port to come into use, or else for discovery.rescan.
type following struct {
	// ports is the local ports that were active at the last look, and drains counts all drains.
	ports  []string
	drains int
	asked  time.Time
	due    bool
	// missing is what the log has last had about paths that cannot be added.
	missing string
}

// noteFabric looks at the local ports, and reports whether the followed TARGETs are due.
func (s *Session) noteFabric() bool {
	if len(s.Nexus().Followed) == 0 {
		return false
	}
	ports, drains := s.ports.ActiveInfiniBand(), len(s.drains.List())
	s.mu.Lock()
	defer s.mu.Unlock()
	f := &s.following
	gained := slices.ContainsFunc(ports, func(port string) bool { return !slices.Contains(f.ports, port) })
	f.due = f.due || gained || drains < f.drains || time.Since(f.asked) >= s.cfg.Discovery.Rescan
	f.ports, f.drains = ports, drains
	return f.due
}

// beginFollowing reports whether the followed TARGETs were due, and starts the next period if so.
func (s *Session) beginFollowing() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	due := s.following.due
	if due {
		s.following.due, s.following.asked = false, time.Now()
	}
	return due
}

// noteMissingPaths logs, once, those failures of the followed TARGETs that only a person can cure.
func (s *Session) noteMissingPaths(failures []error) {
	err := errors.Join(slices.DeleteFunc(slices.Clone(failures), func(err error) bool {
		return errcode.Retryable(err) || errcode.SkipOf(err) != errcode.NotSkipped
	})...)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil && err.Error() != s.following.missing {
		s.following.missing = err.Error()
		s.log.Warn().Err(err).Str("next", errcode.Hint(err)).Msg("the session cannot gain a path")
	}
}

// question is TARGETs that a session plans again together.
type question struct {
	targets []config.Target
	// options is those of their login. It has no address and no TARGET.
	options backend.Awaited
	// awaited is the addresses that an answer settles.
	awaited  []string
	followed bool
}

// questionsFor asks each awaited TARGET, and the followed ones if they are due.
// Those of one login on InfiniBand are always asked together, because each port's initiator ID depends on the others.
func questionsFor(awaited, followed []backend.Awaited, due bool) (questions []question) {
	optionsOf := func(a backend.Awaited) backend.Awaited {
		a.Address, a.Target = "", config.Target{}
		return a
	}
	for _, a := range followed {
		i := slices.IndexFunc(questions, func(q question) bool { return reflect.DeepEqual(q.options, optionsOf(a)) })
		if i < 0 {
			i = len(questions)
			questions = append(questions, question{options: optionsOf(a), followed: true})
		}
		questions[i].targets = append(questions[i].targets, a.Target)
	}
	for _, a := range awaited {
		isOwn := func(t config.Target) bool { return reflect.DeepEqual(t, a.Target) }
		i := slices.IndexFunc(questions, func(q question) bool { return q.followed && slices.ContainsFunc(q.targets, isOwn) })
		if i < 0 {
			i = len(questions)
			questions = append(questions, question{targets: []config.Target{a.Target}, options: optionsOf(a)})
		}
		questions[i].awaited = append(questions[i].awaited, a.Address)
	}
	return slices.DeleteFunc(questions, func(q question) bool { return !due && len(q.awaited) == 0 })
}
