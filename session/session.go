// Package session runs SCSI commands over an SRP channel, and presents its LUNs as disks.
//
// A session made by [New] has one channel. When that ends or a command times out, the session
// revokes every key and fails all I/O. One made by [NewRecovering] pauses I/O and logs in again.
package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/support/defaults"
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
	// WriteThrough makes every write durable before it returns, so that a target that restarts loses none.
	WriteThrough bool
}

// ErrTimeout says that the target left a command unanswered.
var ErrTimeout = errors.New("the target did not respond")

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
	Running State = 1 + iota
	// Paused holds I/O back while there is no channel.
	Paused
	// Failing fails it, because there has been none for [Recovery.Limit].
	Failing
	Ended
)

func (s State) String() string {
	switch s {
	case Running:
		return "running"
	case Paused:
		return "paused"
	case Failing:
		return "failing"
	case Ended:
		return "ended"
	}
	return fmt.Sprintf("State(%d)", uint8(s))
}

const (
	// slotBits of a tag are its slot. The rest count up, so that a tag is never used twice.
	slotBits = 16
	// controlSlots are kept from I/O, for a probe and a task management request.
	controlSlots = 2
)

// Session is an open SRP session. It is safe for concurrent use.
type Session struct {
	cfg      Config
	recovery *Recovery       // nil if the session ends with its channel
	open     context.Context //nolint:containedctx // ends with the session
	end      context.CancelFunc
	done     chan struct{} // closed when watch has returned
	spare    sync.Pool     // of *command
	began    time.Time

	retried, dropped, reconnects, aborts atomic.Uint64
	heard                                atomic.Bool // an IU has arrived since the last check in watchChannel
	hasDisk                              atomic.Bool // a LUN has been opened or resumed

	mu          sync.Mutex
	room        sync.Cond // a command may be sent, or must fail
	state       State
	err         error       // why it is not Running
	conn        *login.Conn // the channel while Running, and otherwise the last one, if any
	depth       int
	slots       []*command
	free        []int
	issued      uint64
	credits     int64
	waiting     int  // on room
	holds       int  // I/O waits for task management, or for a handover
	inDoubt     bool // writes were in flight when the last channel was lost
	leftStandby time.Time
	units       map[scsi.LUN]*unitState
}

// New starts a session, which owns conn from then on.
func New(conn *login.Conn, cfg Config) *Session {
	s := newSession(cfg, nil)
	s.install(conn)
	go s.watch()
	return s
}

func newSession(cfg Config, recovery *Recovery) *Session {
	cfg.QueueDepth = min(cmp.Or(max(cfg.QueueDepth, 0), defaults.QueueDepth), 1<<slotBits-controlSlots)
	cfg.MaxTransfer = cmp.Or(cfg.MaxTransfer, defaults.MaxTransfer)
	cfg.CommandTimeout = cmp.Or(cfg.CommandTimeout, defaults.CommandTimeout)
	s := &Session{
		cfg:      cfg,
		recovery: recovery,
		done:     make(chan struct{}),
		began:    time.Now(),
		state:    Paused,
		slots:    make([]*command, cfg.QueueDepth+controlSlots),
		units:    make(map[scsi.LUN]*unitState),
	}
	s.open, s.end = context.WithCancel(context.Background())
	s.room.L = &s.mu
	for slot := range s.slots {
		s.free = append(s.free, slot)
	}
	return s
}

// install makes conn the channel and lets I/O run. It returns false if the session has ended.
func (s *Session) install(conn *login.Conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state == Ended {
		return false
	}
	s.installLocked(conn)
	return true
}

func (s *Session) installLocked(conn *login.Conn) {
	s.conn = conn
	s.credits = int64(conn.Limits.Credits)
	s.inDoubt = false
	s.depth = min(s.cfg.QueueDepth, cmp.Or(conn.Limits.QueueDepth, s.cfg.QueueDepth))
	conn.Receive(func(iu []byte) { s.receive(conn, iu) })
	s.setStateLocked(Running, nil)
}

func (s *Session) setStateLocked(state State, why error) {
	s.state, s.err = state, why
	s.room.Broadcast()
}

// Close fails outstanding I/O with [net.ErrClosed] and logs out. It does not flush: see [LUN.Sync].
// It returns an error if the target did not confirm the logout.
func (s *Session) Close() error {
	s.fail(net.ErrClosed)
	<-s.done
	if s.conn == nil {
		return nil
	}
	return s.conn.Close()
}

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.open.Done() }

// Err returns why the session has ended, or nil.
func (s *Session) Err() error {
	if state, why := s.State(); state == Ended {
		return why
	}
	return nil
}

// State returns the session's state and, unless that is Running, the reason.
func (s *Session) State() (State, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state, s.err
}

// lastConn returns the current channel or, if there is none, the last one.
func (s *Session) lastConn() *login.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn
}

// Depth returns how many commands can be outstanding with the credits granted at the last login.
func (s *Session) Depth() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn == nil {
		return 0
	}
	return min(s.depth, max(s.conn.Limits.Credits-1, 1))
}

// Stats returns the counters.
func (s *Session) Stats() Stats {
	return Stats{
		Retried: s.retried.Load(), Dropped: s.dropped.Load(), Reconnects: s.reconnects.Load(), Aborts: s.aborts.Load(),
	}
}

// fail ends the session unless it has ended.
func (s *Session) fail(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failLocked(cause)
}

func (s *Session) failLocked(cause error) {
	if s.state == Ended {
		return
	}
	s.setStateLocked(Ended, fmt.Errorf("session ended: %w", cause))
	if s.conn != nil {
		s.conn.Abort(cause)
	}
	s.end()
	s.failOutstandingLocked(s.err)
}

// errLost says that a command has ended without a response, and can be issued again.
var errLost = errors.New("the command was lost")

// lose aborts conn, unless the session has already left it, and fails its commands.
// Each command's key is revoked before its buffer goes back to the caller.
func (s *Session) lose(conn *login.Conn, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loseLocked(conn, cause)
}

func (s *Session) loseLocked(conn *login.Conn, cause error) {
	switch {
	case !s.runsOnLocked(conn):
	case s.recovery == nil:
		s.failLocked(cause)
	default:
		s.setStateLocked(Paused, cause)
		conn.Abort(cause)
		s.inDoubt = s.failOutstandingLocked(errLost)
		for _, unit := range s.units {
			unit.attentions.Add(1)
		}
	}
}

func (s *Session) runsOnLocked(conn *login.Conn) bool { return s.state == Running && s.conn == conn }

// failOutstandingLocked ends the outstanding commands with err. It reports
// whether any was a write, which is then in doubt until its unit is fenced.
func (s *Session) failOutstandingLocked(err error) (writes bool) {
	for slot, c := range s.slots {
		if c == nil {
			continue
		}
		if unit := s.units[c.LUN]; c.Out && unit != nil {
			writes = true
			unit.inDoubtWrites.addWrites(1)
			unit.attentions.Add(1)
		}
		s.failCommandLocked(slot, err)
	}
	return writes
}

// failAborted ends the commands that task management on conn has aborted, as they get no response.
// The target has promised that they have ended, so fencing a write among them is only a precaution.
func (s *Session) failAborted(conn *login.Conn, aborted func(*command) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for slot, c := range s.slots {
		if c == nil || c.conn != conn || !aborted(c) {
			continue
		}
		if unit := s.units[c.LUN]; c.Out && unit != nil {
			unit.inDoubtWrites.addPrecaution()
			unit.attentions.Add(1)
		}
		s.failCommandLocked(slot, errLost)
	}
}

// failCommandLocked revokes the key of the command in a slot, and ends that command with err.
func (s *Session) failCommandLocked(slot int, err error) {
	c := s.slots[slot]
	_, _ = s.releaseLocked(slot)                  // even if that fails, the key is revoked
	if c.disk != nil && errors.Is(err, errLost) { // any other error ends its request, which counts it
		c.disk.io.Errors++
	}
	c.finish(outcome{err: err})
}
