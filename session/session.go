// Package session runs SCSI commands over an SRP channel, and presents its LUNs as disks.
//
// A session made by [New] has one channel. When that ends or a command times out,
// the session revokes every key and fails all I/O.
package session

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/defaults"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

// Config tunes a session. A zero field takes its default.
type Config struct {
	// QueueDepth is the most commands outstanding (128). The target may allow fewer.
	QueueDepth int
	// MaxTransfer is the largest READ or WRITE in bytes (1 MiB). A LUN may allow less.
	MaxTransfer int
	// CommandTimeout is how long the oldest command may go unanswered, or any be answered busy (60 s).
	CommandTimeout time.Duration
}

// ErrTimeout says that the target left a command unanswered, which ends the session.
var ErrTimeout = errors.New("the target did not respond")

// Stats counts a session's troubles.
type Stats struct {
	// Retried counts commands tried again after a busy status or a unit attention.
	Retried uint64
	// Dropped counts IUs of an unknown type or with an unknown tag.
	Dropped uint64
}

// slotBits of a tag are its slot. The rest count up, so that a tag is never used twice.
const slotBits = 16

// Session is an open SRP session. It is safe for concurrent use.
type Session struct {
	conn  *login.Conn
	cfg   Config
	done  chan struct{} // closed when watch has gone
	spare sync.Pool     // of *command

	retried, dropped atomic.Uint64

	mu      sync.Mutex
	room    sync.Cond // a command may be sent, or err is set
	slots   []*command
	free    []int
	issued  uint64
	credits int64
	waiting int // on room
	units   map[scsi.LUN]*unitState
	err     error
	failed  chan struct{} // closed when err is set
}

// New starts a session, which owns conn from then on.
func New(conn *login.Conn, cfg Config) *Session {
	cfg.QueueDepth = min(cmp.Or(max(cfg.QueueDepth, 0), defaults.QueueDepth), 1<<slotBits)
	cfg.QueueDepth = min(cfg.QueueDepth, cmp.Or(conn.Limits.QueueDepth, cfg.QueueDepth))
	cfg.MaxTransfer = cmp.Or(cfg.MaxTransfer, defaults.MaxTransfer)
	cfg.CommandTimeout = cmp.Or(cfg.CommandTimeout, defaults.CommandTimeout)
	s := &Session{
		conn:    conn,
		cfg:     cfg,
		done:    make(chan struct{}),
		failed:  make(chan struct{}),
		slots:   make([]*command, cfg.QueueDepth),
		credits: int64(conn.Limits.Credits),
		units:   make(map[scsi.LUN]*unitState),
	}
	s.room.L = &s.mu
	for slot := range s.slots {
		s.free = append(s.free, slot)
	}
	conn.Receive(s.receive)
	go s.watch()
	return s
}

// Close fails outstanding I/O with [net.ErrClosed] and logs out. It does not flush: see [LUN.Sync].
// It returns an error if the target did not confirm the logout.
func (s *Session) Close() error {
	s.fail(net.ErrClosed)
	<-s.done
	return s.conn.Close()
}

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.failed }

// Err returns why the session has ended, or nil.
func (s *Session) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// Depth returns how many commands can be outstanding with the credits granted at login.
func (s *Session) Depth() int { return min(s.cfg.QueueDepth, max(s.conn.Limits.Credits-1, 1)) }

// Stats returns the counters.
func (s *Session) Stats() Stats { return Stats{s.retried.Load(), s.dropped.Load()} }

// fail ends the session unless it has ended. No buffer goes back to its owner with a live key.
func (s *Session) fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return
	}
	s.err = fmt.Errorf("session ended: %w", cause)
	s.conn.Abort(cause)
	close(s.failed)
	for slot, c := range s.slots {
		if c != nil {
			_, _ = s.releaseLocked(slot) // Abort has revoked the key
			c.finish(outcome{err: s.err})
		}
	}
	s.room.Broadcast()
}
