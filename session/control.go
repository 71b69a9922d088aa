package session

import (
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// control gives c a slot and a credit of those that I/O leaves, and never waits. It reports whether there were any.
func (s *Session) control(conn *login.Conn, c *command) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.runsOnLocked(conn) || s.credits < 1 || len(s.free) == 0 {
		return false
	}
	c.done = make(chan outcome, 1)
	s.occupyLocked(c)
	return true
}

func (s *Session) send(conn *login.Conn, iu, data []byte) {
	if err := conn.Send(iu, data); err != nil {
		s.lose(conn, err)
	}
}

// probe gives the transport something to retransmit, so that it notices a dead peer. Any response will do.
func (s *Session) probe(conn *login.Conn) *command {
	c := &command{Cmd: srp.Cmd{CDB: scsi.CDB{byte(scsi.OpTestUnitReady)}}}
	s.mu.Lock()
	for c.LUN = range s.units { // Linux logs each command to a LUN that it lacks
		if !s.units[c.LUN].missing.Load() {
			break
		}
		c.LUN = scsi.LUN{}
	}
	s.mu.Unlock()
	if !s.control(conn, c) {
		return nil
	}
	s.send(conn, c.Append(nil), nil)
	return c
}

// abort reports whether task management has rid the channel of the command that w waits for.
func (s *Session) abort(conn *login.Conn, w wait) bool {
	defer s.holdIO()() // a reset may or may not hit a command that is sent meanwhile
	stuck := func(c *command) bool { return c.Tag == w.tag }
	return s.manage(conn, srp.TskMgmt{LUN: w.lun, Function: srp.AbortTask, Task: w.tag}, stuck) ||
		s.longestWait().issue != w.issue || // it has ended by itself, which fails the abort
		s.recovery.LUNReset && s.manage(conn, srp.TskMgmt{LUN: w.lun, Function: srp.LUNReset}, func(c *command) bool { return c.LUN == w.lun })
}

// holdIO keeps further commands back until release is called.
func (s *Session) holdIO() (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holds++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.holds--
		s.room.Broadcast()
	}
}

// manage runs one request. If that succeeds, the commands that it has hit get no response, and are taken back.
func (s *Session) manage(conn *login.Conn, request srp.TskMgmt, hit func(*command) bool) bool {
	c := new(command)
	if !s.control(conn, c) {
		return false
	}
	s.aborts.Add(1)
	request.Tag = c.Tag
	s.send(conn, request.Append(nil), nil)
	select {
	case o := <-c.done:
		if o.err != nil || !o.coded {
			return false
		}
	case <-time.After(s.recovery.AbortTimeout):
		return false
	case <-conn.Done():
		return false
	}
	s.failAborted(conn, hit)
	return true
}
