package session

import (
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// wait is what a session has waited for the longest. Its zero value is nothing.
type wait struct {
	// issue numbers the oldest command or, if credit is set, the one that cannot be sent.
	issue  uint64
	op     scsi.Opcode
	credit bool
}

// watch ends the session with its channel, or on a timeout. A command's time runs only
// once it is the oldest, so that a long queue on a slow path is not taken for silence.
func (s *Session) watch() {
	defer close(s.done)
	limit := s.cfg.CommandTimeout
	tick := time.NewTicker(max(limit/32, time.Millisecond))
	defer tick.Stop()
	var longest wait
	var since time.Time
	for {
		select {
		case <-s.conn.Done():
			s.fail(s.conn.Err())
			return
		case <-tick.C:
		}
		switch w := s.longestWait(); {
		case w != longest || w == wait{}:
			longest, since = w, time.Now()
		case time.Since(since) < limit:
		case w.credit:
			s.fail(fmt.Errorf("%w with a credit within %v", ErrTimeout, limit))
		default:
			s.fail(fmt.Errorf("%w to %v within %v", ErrTimeout, w.op, limit))
		}
	}
}

func (s *Session) longestWait() (w wait) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting > 0 {
		w = wait{issue: s.issued + 1, credit: true}
	}
	for _, c := range s.slots {
		if c != nil && (w.issue == 0 || c.number() < w.issue) {
			w = wait{issue: c.number(), op: c.CDB.Opcode()}
		}
	}
	return w
}
