// Package channel runs SCSI commands on one SRP channel: credits, tags, keys, timeouts and task management.
//
// It sends each command once. A channel that fails has ended for good.
package channel

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

var (
	// ErrTimeout says that the target left a command unanswered.
	ErrTimeout = errors.New("the target did not respond")
	// ErrLost says that a command was sent, and will get no response.
	ErrLost = errors.New("the command was lost")
	// ErrEnded says that a command was not sent, because its channel had ended.
	ErrEnded = errors.New("the channel has ended")
)

const (
	// slotBits of a tag are its slot. The rest count up, so that a tag is never used twice.
	slotBits = 16
	// controlSlots are kept from I/O, for a probe and a task management request.
	controlSlots = 2
	// MaxQueueDepth is the most commands that the tags can tell apart.
	MaxQueueDepth = 1<<slotBits - controlSlots
)

// Config tunes a channel.
type Config struct {
	QueueDepth int
	// CommandTimeout is how long the oldest command may go unanswered.
	CommandTimeout time.Duration
	// AbortTimeout is the wait for each task management request. With zero, a timeout ends the channel at once.
	AbortTimeout time.Duration
	// Keepalive is the longest silence before a probe, or zero for no probes.
	// BusyKeepalive replaces it while commands are outstanding, if it is shorter.
	Keepalive, BusyKeepalive time.Duration
	// PacketLifetime is the longest that the network may hold a packet back.
	PacketLifetime time.Duration
	Nexus          Nexus
	Counters       *Counters
}

// Nexus is what a channel needs of the nexus that it belongs to. No method may block or call the channel.
type Nexus interface {
	// NoteSense gets the sense data of each response and event, before any further command is admitted.
	NoteSense(scsi.LUN, scsi.Sense)
	// NoteStall is told once of a command that has had no answer for a long time.
	NoteStall()
	// ProbeLUN returns the unit to probe.
	ProbeLUN() scsi.LUN
	// MayReset reports whether a LUN RESET may follow an ABORT TASK that has failed.
	MayReset(scsi.LUN) bool
	// MayCarryData reports whether a small write may be sent with its data, if the login has allowed that.
	MayCarryData() bool
}

// Counters count what several channels have met.
type Counters struct {
	// Dropped counts IUs of an unknown type or with an unknown tag, and Aborts the task management requests.
	Dropped, Aborts atomic.Uint64
}

// Channel is a channel that has logged in. It is safe for concurrent use.
type Channel struct {
	cfg   Config
	conn  *login.Conn
	depth int
	load  atomic.Int64
	// unsent counts the commands that have been admitted, and that their callers have yet to send.
	unsent atomic.Int32
	heard  atomic.Bool   // an IU has arrived since the last check in Watch
	wake   chan struct{} // ends Watch's sleep; capacity 1

	mu      sync.Mutex
	room    sync.Cond // a command may be sent, or must fail
	err     error     // why it has ended
	quiet   *Quiet    // of the commands that it has lost by that
	slots   []*Command
	free    []int
	issued  uint64
	credits int64
	waiting int  // on room
	holds   int  // I/O waits for task management
	dozing  bool // Watch wants to hear of the next command
	// starved waits for registered memory. Others wait behind it, or small ones could keep a large one out.
	starved *Command
	reads   reads
}

// New takes over conn. Its owner must run [Channel.Watch].
func New(conn *login.Conn, cfg Config) *Channel {
	ch := &Channel{
		cfg:     cfg,
		conn:    conn,
		depth:   min(cfg.QueueDepth, cmp.Or(conn.Limits.QueueDepth, cfg.QueueDepth)),
		wake:    make(chan struct{}, 1),
		slots:   make([]*Command, cfg.QueueDepth+controlSlots),
		credits: int64(conn.Limits.Credits),
	}
	ch.room.L = &ch.mu
	for slot := range ch.slots {
		ch.free = append(ch.free, slot)
	}
	conn.OnRoom(ch.wakeAll)
	conn.Receive(ch.receive)
	return ch
}

// Conn returns the channel's connection.
func (ch *Channel) Conn() *login.Conn { return ch.conn }

// Depth returns how many commands can be outstanding with the credits granted at the login.
func (ch *Channel) Depth() int { return min(ch.depth, max(ch.conn.Limits.Credits-1, 1)) }

// Load returns the work that is outstanding or waits for room, in bytes.
func (ch *Channel) Load() int64 { return ch.load.Load() }

// Err returns why the channel has ended, or nil.
func (ch *Channel) Err() error {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.err
}

// Quiet returns nil unless the channel has ended with commands outstanding.
func (ch *Channel) Quiet() *Quiet {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.quiet
}

// End aborts the connection, unless the channel has ended, and fails its commands with [ErrLost].
// When it returns, every key is revoked and every command's owner has recorded the loss.
func (ch *Channel) End(cause error) {
	ch.mu.Lock()
	if ch.err != nil {
		ch.mu.Unlock()
		return
	}
	ch.err = cause
	ch.conn.Abort(cause)
	ch.room.Broadcast()
	if ch.outstandingLocked() > 0 {
		ch.quiet = NewQuiet(ch.cfg.PacketLifetime)
	}
	lost := ch.dropLocked(ch.quiet, func(*Command) bool { return true })
	ch.mu.Unlock()
	finishAll(lost)
}

// dropLocked takes the selected commands off the channel as lost. The caller must finish them.
func (ch *Channel) dropLocked(quiet *Quiet, selects func(*Command) bool) (lost []*Command) {
	for slot, c := range ch.slots {
		if c == nil || !selects(c) {
			continue
		}
		_, _ = ch.releaseLocked(slot, 0) // even if that fails, the key is revoked
		c.record(Outcome{Err: ErrLost, Quiet: quiet})
		lost = append(lost, c)
	}
	return lost
}

func finishAll(commands []*Command) {
	for _, c := range commands {
		c.finish()
	}
}
