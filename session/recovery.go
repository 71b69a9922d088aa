package session

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/login"
)

// Recovery says how a session outlives its channels. A zero field takes its default.
//
// Before I/O resumes, writes that were in flight are fenced: their keys are revoked; their channel is
// closed or else PacketLifetime passes; and a barrier completes. That is an ORDERED command where the
// target has one task set for all sessions, and a LOG SELECT on SCST. On any other target it is a LUN RESET
// if LUNReset allows one; otherwise the disk's writes fail with [ErrUnfenced]. Then each disk's WWID
// and size are checked. This assumes that all the target's ports share its task sets.
type Recovery struct {
	// Redial logs in with the same port IDs, and not as a further channel. It may try several
	// addresses, for as long as it likes or ctx allows. After an error it is called again.
	Redial func(ctx context.Context) (*login.Conn, error)
	// Limit is how long I/O waits for a channel. Zero is for ever.
	Limit time.Duration
	// Persist keeps the session Failing and redialling after Limit. Without it, the session ends.
	Persist bool
	// PacketLifetime is the longest that the network may hold a packet back (2 s).
	PacketLifetime time.Duration
	// Keepalive is the longest that the target may send nothing before a probe (1 s).
	// The transport's timeout then detects a dead peer.
	Keepalive time.Duration
	// AbortTimeout is the wait for each task management request (5 s).
	AbortTimeout time.Duration
	// LUNReset allows that step between ABORT TASK and a new channel, and for a write in doubt on a target
	// that has no other barrier. It aborts other hosts' commands too.
	LUNReset bool
	// Notify, if set, is told of each change between Running, Paused and Failing. It must not block.
	Notify func(State, error)
	// NotifyFence, if set, is told of a disk that cannot be fenced. It must not block.
	NotifyFence func(FenceEvent)
	// NotifyStall, if set, is told once of a command that has had no answer for 5 s, or for half of
	// [Config.CommandTimeout] if that is less. It must not block.
	NotifyStall func()
	// Clean is for [Resume]: the LUNs on which the predecessor has left no write in doubt. See [Session.HandOver].
	Clean []uint64
}

// Our choices.
const (
	// drainTime lets a target run the commands that it had received, but not read, when their channel closed.
	drainTime = 100 * time.Millisecond
	// redialPause limits the rate of logins when two hosts evict each other, or when Redial fails at once.
	redialPause = 250 * time.Millisecond
	// stallTime is far above the latency of a disk that works.
	stallTime = 5 * time.Second
)

// NewRecovering is like [New], for a session that recovers.
func NewRecovering(conn *login.Conn, cfg Config, r Recovery) *Session {
	s := newSession(cfg, r.withDefaults())
	s.install(conn)
	go s.watch()
	return s
}

func (r Recovery) withDefaults() *Recovery {
	r.PacketLifetime = cmp.Or(r.PacketLifetime, defaults.PacketLifetime)
	r.Keepalive = cmp.Or(r.Keepalive, defaults.Keepalive)
	r.AbortTimeout = cmp.Or(r.AbortTimeout, defaults.AbortTimeout)
	if r.Notify == nil {
		r.Notify = func(State, error) {}
	}
	return &r
}

// reconnect replaces a lost channel, or ends with the session. The first attempt is not before notBefore.
func (s *Session) reconnect(notBefore time.Time) {
	s.mu.Lock()
	old, inDoubt, cause := s.conn, s.inDoubt, s.err
	s.mu.Unlock()
	r, lost := s.recovery, time.Now()
	r.Notify(Paused, cause)

	var limit sync.WaitGroup
	waiting, stop := context.WithCancel(s.open)
	if r.Limit > 0 {
		limit.Go(func() {
			ctxtime.Sleep(waiting, r.Limit)
			if waiting.Err() == nil {
				s.giveUp(fmt.Errorf("no path for %v, after: %w", r.Limit, cause))
			}
		})
	}
	var conn *login.Conn
	for conn == nil {
		ctxtime.Sleep(s.open, time.Until(notBefore))
		if s.open.Err() != nil {
			break
		}
		conn, _ = r.Redial(s.open) // Redial reports its own failures
		notBefore = time.Now().Add(redialPause)
	}
	if conn != nil && inDoubt {
		quiet := s.retire(old, conn, lost)
		ctxtime.Sleep(s.open, quiet)
	}
	stop()
	limit.Wait()
	if conn == nil {
		return
	}
	installed := s.install(conn)
	if !installed {
		_ = conn.Close() // nothing was sent on it
		return
	}
	s.reconnects.Add(1)
	r.Notify(Running, nil)
}

// retire closes the old channel if it can. It returns how long
// that channel's writes may still take to reach the target's queue.
func (s *Session) retire(old, conn *login.Conn, lost time.Time) time.Duration {
	if old != nil {
		// A login closes the old channel only on the same target port. Otherwise a DREP must say that it is closed.
		if old.Peer() == conn.Peer() {
			return drainTime
		}
		if err := old.Close(); err == nil {
			return drainTime
		}
		_ = old.CloseVia(conn.Conn) // this stops even packets that exceed their lifetime, but proves nothing
	}
	return max(0, time.Until(lost.Add(s.recovery.PacketLifetime))) + drainTime
}

// giveUp makes I/O fail: until the next login if the session persists, and otherwise for good.
func (s *Session) giveUp(why error) {
	s.mu.Lock()
	failing := s.recovery.Persist && s.state == Paused
	if failing {
		s.setStateLocked(Failing, why)
	} else {
		s.failLocked(why)
	}
	s.mu.Unlock()
	if failing {
		s.recovery.Notify(Failing, why)
	}
}
