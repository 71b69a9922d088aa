package session

import (
	"time"

	"github.com/srpinit/srpinit/internal/lunstat"
)

// Collect adds to total what the disk has done since the last call.
// It is for srpinit's own daemon, and is not part of the library.
func (l *LUN) Collect(total *lunstat.IO) {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	total.Add(l.io)
	l.io = lunstat.IO{}
}

// age returns the time since the session began. It reads one clock, where [time.Now] reads two.
func (s *Session) age() time.Duration { return time.Since(s.began) }

// countLocked counts a command that has got a response, if that is a READ or WRITE that has succeeded.
func (s *Session) countLocked(c *command, o *outcome) {
	if !c.transfer || !o.ran() || o.overrun || o.moved != c.length {
		return
	}
	c.disk.io.Note(c.Out, c.length, s.age()-c.began)
	if c.Out {
		c.disk.lastWrite = c.number()
	}
}

// result is wrap for the end of a request. It counts a failure.
func (l *LUN) result(err error) error {
	if err == nil {
		return nil
	}
	l.s.mu.Lock()
	l.io.Errors++
	l.s.mu.Unlock()
	return l.wrap(err)
}
