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

// watch supervises the current channel and replaces a lost one, until the session ends.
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

// watchChannel sends probes and times commands out until conn is lost. A command's time runs
// only once it is the oldest, so that a long queue on a slow path is not taken for silence.
func (s *Session) watchChannel(conn *login.Conn) {
	now := time.Now()
	since, heard, checked := now, now, now // of longest; of the last IU, at the earliest; of the last round
	tick := time.NewTimer(s.nextCheck(heard))
	defer tick.Stop()
	var longest, stalled wait
	var probe *command
	for {
		select {
		case <-conn.Done():
			s.lose(conn, conn.Err())
			return
		case <-tick.C:
		}
		received := s.heard.Swap(false)
		probing := probe != nil && len(probe.done) == 0
		if received {
			heard = checked
		} else if s.recovery != nil && time.Since(heard) >= s.recovery.Keepalive && !probing {
			probe = s.probe(conn)
		}
		tick.Reset(s.nextCheck(heard))
		w := s.longestWait()
		switch waited := time.Since(since); {
		case w != longest || w == (wait{}):
			longest, since = w, time.Now()
		case waited >= s.cfg.CommandTimeout:
			s.timeOut(conn, w)
		case w != stalled && waited >= min(stallTime, s.cfg.CommandTimeout/2):
			stalled = w
			s.reportStall()
		}
		checked = time.Now()
	}
}

func (s *Session) reportStall() {
	if s.recovery != nil && s.recovery.NotifyStall != nil {
		s.recovery.NotifyStall()
	}
}

// timeOut ends a wait that has lasted too long: by task management if it can, and otherwise by leaving conn.
func (s *Session) timeOut(conn *login.Conn, w wait) {
	limit := s.cfg.CommandTimeout
	if w.credit {
		s.lose(conn, fmt.Errorf("%w with a credit within %v", ErrTimeout, limit))
		return
	}
	if s.recovery != nil {
		ended := s.abort(conn, w)
		if ended {
			return
		}
	}
	s.lose(conn, fmt.Errorf("%w to %v within %v", ErrTimeout, w.op, limit))
}

// nextCheck returns how long watchChannel may sleep. These wake-ups are an idle session's whole cost.
func (s *Session) nextCheck(heard time.Time) time.Duration {
	pause := s.cfg.CommandTimeout / 32
	if r := s.recovery; r != nil {
		pause = min(pause, max(r.Keepalive-time.Since(heard), r.Keepalive/4))
	}
	return max(pause, time.Millisecond)
}

// longestWait returns the oldest outstanding command or, if there is none, any wait for a credit.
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
