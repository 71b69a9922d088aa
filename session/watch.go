package session

import (
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// wait is what a session has waited for the longest. Its zero value is nothing.
type wait struct {
	// issue numbers the oldest command or, if credit is set, the one that cannot be sent.
	issue  uint64
	tag    srp.Tag
	lun    scsi.LUN
	op     scsi.Opcode
	credit bool
}

// watch owns the session's channels, one after another, until it ends.
func (s *Session) watch() {
	defer close(s.done)
	for notBefore := time.Now(); s.open.Err() == nil; {
		s.mu.Lock()
		conn, running := s.conn, s.state == Running
		s.mu.Unlock()
		switch {
		case running:
			notBefore = time.Now().Add(redialPause)
			s.watchChannel(conn)
		case s.recovery != nil:
			s.reconnect(notBefore)
		}
	}
}

// watchChannel returns when conn is lost. A command's time runs only once it
// is the oldest, so that a long queue on a slow path is not taken for silence.
func (s *Session) watchChannel(conn *login.Conn) {
	limit := s.cfg.CommandTimeout
	tick := time.NewTimer(s.nextLook(time.Now()))
	defer tick.Stop()
	var longest wait
	var probe *command
	for since, heard, looked := time.Now(), time.Now(), time.Now(); ; looked = time.Now() {
		select {
		case <-conn.Done():
			s.lose(conn, conn.Err())
			return
		case <-tick.C:
		}
		if s.heard.Swap(false) {
			heard = looked
		} else if s.recovery != nil && time.Since(heard) >= s.recovery.Keepalive && (probe == nil || len(probe.done) > 0) {
			probe = s.probe(conn)
		}
		tick.Reset(s.nextLook(heard))
		switch w := s.longestWait(); {
		case w != longest || w == wait{}:
			longest, since = w, time.Now()
		case time.Since(since) < limit:
		case w.credit:
			s.lose(conn, fmt.Errorf("%w with a credit within %v", ErrTimeout, limit))
		case s.recovery == nil || !s.abort(conn, w):
			s.lose(conn, fmt.Errorf("%w to %v within %v", ErrTimeout, w.op, limit))
		}
	}
}

// nextLook returns how long watchChannel may sleep. Each waking counts, as it is all that an idle session does.
func (s *Session) nextLook(heard time.Time) time.Duration {
	pause := s.cfg.CommandTimeout / 32
	if r := s.recovery; r != nil {
		pause = min(pause, max(r.Keepalive-time.Since(heard), r.Keepalive/4))
	}
	return max(pause, time.Millisecond)
}

func (s *Session) longestWait() (w wait) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting > 0 && s.credits < 1 {
		w = wait{issue: s.issued + 1, credit: true}
	}
	for _, c := range s.slots {
		if c != nil && (w.issue == 0 || c.number() < w.issue) {
			w = wait{issue: c.number(), tag: c.Tag, lun: c.LUN, op: c.CDB.Opcode()}
		}
	}
	return w
}
