// Package session runs SCSI commands over an SRP channel, and presents its LUNs as disks.
//
// A session made by [New] has one channel. When that ends or a command times out, the session
// revokes every key and fails all I/O. One made by [NewRecovering] pauses I/O and logs in again.
// A session uses one path at a time. The module's root package uses all paths of a disk together.
package session

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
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
	// WriteThrough makes every write durable before it returns, so that a target that restarts loses none.
	WriteThrough bool
}

func (cfg Config) nexus() nexus.Config {
	return nexus.Config{QueueDepth: cfg.QueueDepth, CommandTimeout: cfg.CommandTimeout}
}

func (cfg Config) disk() disk.Config {
	return disk.Config{MaxTransfer: cfg.MaxTransfer, WriteThrough: cfg.WriteThrough}
}

// ErrTimeout says that the target left a command unanswered.
var ErrTimeout = channel.ErrTimeout

// Stats counts a session's retries and faults.
type Stats struct {
	// Retried counts commands tried again after a busy status, a unit attention, an abort or a reconnect.
	Retried uint64
	// Dropped counts IUs of an unknown type or with an unknown tag.
	Dropped uint64
	// Reconnects counts the channels after the first, and Aborts the task management requests.
	Reconnects, Aborts uint64
}

// State is what a session does with I/O.
//
//	Running ⇄ Paused → Failing → Running, and any of them → Ended
type State uint8

// The states.
const (
	Running = State(nexus.Running)
	// Paused holds I/O back while there is no channel.
	Paused = State(nexus.Paused)
	// Failing fails it, because there has been none for [Recovery.Limit].
	Failing = State(nexus.Failing)
	Ended   = State(nexus.Ended)
)

func (s State) String() string { return nexus.State(s).String() }

// Session is an open SRP session. It is safe for concurrent use.
type Session struct {
	nexus   *nexus.Nexus
	diskCfg disk.Config
	opener  disk.Opener

	mu   sync.Mutex
	luns map[*disk.Disk]*LUN
}

// New starts a session, which owns conn from then on.
func New(conn *login.Conn, cfg Config) *Session {
	return newSession(nexus.New(conn, cfg.nexus()), cfg.disk())
}

func newSession(n *nexus.Nexus, cfg disk.Config) *Session {
	return &Session{nexus: n, diskCfg: cfg, luns: make(map[*disk.Disk]*LUN)}
}

// lunOf returns the LUN of a disk that has the session as its only path.
func (s *Session) lunOf(d *disk.Disk) *LUN {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.luns[d] == nil {
		s.luns[d] = &LUN{disk: d, path: d.Paths()[0]}
	}
	return s.luns[d]
}

func (s *Session) allLUNs() []*LUN {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.luns))
}

// Close fails outstanding I/O with [net.ErrClosed] and logs out. It does not flush: see [LUN.Sync].
// It returns an error if the target did not confirm the logout.
func (s *Session) Close() error {
	s.end()
	return s.nexus.Close()
}

// end fails all I/O, with the reason for which the session has ended.
func (s *Session) end() {
	s.nexus.End()
	for _, l := range s.allLUNs() {
		l.disk.CloseWith(s.nexus.Err())
	}
}

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.nexus.Done() }

// Err returns why the session has ended, or nil.
func (s *Session) Err() error { return s.nexus.Err() }

// State returns the session's state and, unless that is Running, the reason.
func (s *Session) State() (State, error) {
	state, why := s.nexus.State()
	return State(state), why
}

// Depth returns how many commands can be outstanding with the credits granted at the last login.
func (s *Session) Depth() int { return s.nexus.Depth() }

// Stats returns the counters.
func (s *Session) Stats() Stats { return Stats(s.nexus.Stats()) }
