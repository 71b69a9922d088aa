package session

import (
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// admitControl gives c one of the slots and credits that I/O leaves free.
// It never waits, and returns false if there are none.
func (s *Session) admitControl(conn *login.Conn, c *command) bool {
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

// probe sends TEST UNIT READY, so that the transport has something to retransmit and can notice a dead peer.
// Any response will do. It returns nil if there was no room for the command.
func (s *Session) probe(conn *login.Conn) *command {
	c := &command{Cmd: srp.Cmd{LUN: s.probeLUN(), CDB: scsi.CDB{byte(scsi.OpTestUnitReady)}}}
	admitted := s.admitControl(conn, c)
	if !admitted {
		return nil
	}
	s.send(conn, c.Append(nil), nil)
	return c
}

// probeLUN returns a unit that exists, or else LUN 0. Linux's target logs each command to a LUN that it lacks.
func (s *Session) probeLUN() scsi.LUN {
	s.mu.Lock()
	defer s.mu.Unlock()
	for addr, unit := range s.units {
		if !unit.missing.Load() {
			return addr
		}
	}
	return scsi.LUN{}
}

// abort ends the command that w waits for, with ABORT TASK and then, if that is allowed, LUN RESET.
// It reports whether the command has ended.
func (s *Session) abort(conn *login.Conn, w wait) bool {
	release := s.holdIO() // a reset may or may not abort a command that is sent meanwhile
	defer release()
	abortTask := srp.TskMgmt{LUN: w.lun, Function: srp.AbortTask, Task: w.tag}
	aborted := s.manage(conn, abortTask, func(c *command) bool { return c.Tag == w.tag })
	if aborted {
		return true
	}
	if s.longestWait().issue != w.issue { // it has ended by itself, which fails the abort
		return true
	}
	if !s.recovery.LUNReset {
		return false
	}
	reset := srp.TskMgmt{LUN: w.lun, Function: srp.LUNReset}
	return s.manage(conn, reset, func(c *command) bool { return c.LUN == w.lun })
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

// manage runs one task management request, and reports whether it succeeded.
// If so, it fails the commands that aborted selects, as those get no response.
func (s *Session) manage(conn *login.Conn, request srp.TskMgmt, aborted func(*command) bool) bool {
	c := new(command)
	admitted := s.admitControl(conn, c)
	if !admitted {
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
	s.failAborted(conn, aborted)
	return true
}
