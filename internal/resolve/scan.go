package resolve

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/ioc"
)

// scanGrace is our choice: how long past its own deadline a caller waits for a scan that it has joined.
// The targets of one file have nearly the same deadline, and the scan tells what it has found only when it ends.
const scanGrace = 100 * time.Millisecond

// sharedScan is a scan that runs on its first caller's goroutine, ports and context.
type sharedScan struct {
	done chan struct{} // closed when the other fields are set

	targets  []ioc.Target
	failures []error
	// cutShort is the error of that context, if it has ended first.
	cutShort error
}

// SharedScan is [Resolver.Scan], but joins a scan that is under way in this process, so that a file's many targets
// cost the subnet manager one. Each caller waits only as long as its own context allows. If another caller's context
// cuts the scan short, SharedScan scans again, and returns the better of the results.
func (r *Resolver) SharedScan(ctx context.Context) ([]ioc.Target, []error) {
	var best *sharedScan
	for {
		s, own := r.runOrJoin(ctx)
		if s != nil && s.cutShort == nil {
			return s.targets, s.failures
		}
		// The failures of a scan that another caller has cancelled say nothing about the fabric.
		usable := s != nil && (own || !errors.Is(s.cutShort, context.Canceled))
		if usable && (best == nil || len(s.targets) > len(best.targets)) {
			best = s
		}
		if ctx.Err() == nil {
			continue
		}
		if best == nil {
			return nil, []error{fmt.Errorf("wait for a scan of the fabric: %w", context.Cause(ctx))}
		}
		return best.targets, best.failures
	}
}

// runOrJoin returns a scan that has ended, or nil if ctx ends while it waits for another caller's.
func (r *Resolver) runOrJoin(ctx context.Context) (s *sharedScan, own bool) {
	s = &sharedScan{done: make(chan struct{})}
	stored, joined := r.ports.Scans().LoadOrStore(r.cfg.Via, s)
	if joined {
		running, _ := stored.(*sharedScan)
		if !running.wait(ctx) {
			return nil, false
		}
		return running, false
	}
	defer close(s.done)
	defer r.ports.Scans().Delete(r.cfg.Via)
	s.targets, s.failures = r.Scan(ctx)
	s.cutShort = ctx.Err()
	return s, true
}

// wait reports whether the scan has ended in time for ctx.
func (s *sharedScan) wait(ctx context.Context) bool {
	select {
	case <-s.done:
		return true
	case <-ctx.Done():
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return false
	}
	select {
	case <-s.done:
		return true
	case <-time.After(scanGrace):
		return false
	}
}
