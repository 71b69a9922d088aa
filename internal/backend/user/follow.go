package user

import (
	"slices"
	"time"
)

// following says when a session asks its TARGETs on InfiniBand for further paths.
// That may cost a scan of the fabric, so it waits for a local port to come into use, or else for discovery.rescan.
type following struct {
	// ports is the local ports that were active at the last look, and drains counts all drains.
	ports  []string
	drains int
	asked  time.Time
	due    bool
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
