// Package nexus keeps one path to a target logged in: its channels, their loss, and the logins that replace them.
//
// The channels of one login form a [Link], and are lost together. A nexus repeats no command, and knows of disks
// only as the [Listener] values of its units.
package nexus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/login"
)

// DialFunc makes one attempt to log in, and reports its own failures.
// With further it must ask the target to keep the other channels that have the same port IDs.
type DialFunc func(ctx context.Context, further bool) (*login.Conn, error)

// Config describes a nexus. A zero field takes its default.
type Config struct {
	Dial DialFunc
	// Group is shared by all nexuses with the same two port IDs. It may be nil for the only one.
	Group *Group
	// Channels is how many to open (1). The nexus does without a further one that it cannot get.
	Channels int
	// QueueDepth is the most commands outstanding on each channel.
	QueueDepth int
	// CommandTimeout is how long the oldest command of a channel may go unanswered.
	CommandTimeout time.Duration
	// Recovery is nil for a nexus that ends with its first link.
	Recovery *Recovery
}

// Recovery says how a nexus outlives its links. A zero field takes its default.
type Recovery struct {
	// Limit is how long the nexus stays Paused. Zero is for ever.
	Limit time.Duration
	// Persist keeps it Failing and dialling after Limit. Without it, the nexus ends.
	Persist bool
	// PacketLifetime is the longest that the network may hold a packet back.
	PacketLifetime time.Duration
	// Keepalive is the longest that the target may send nothing before a probe.
	// BusyKeepalive is the same while commands are outstanding.
	Keepalive, BusyKeepalive time.Duration
	// AbortTimeout is the wait for each task management request.
	AbortTimeout time.Duration
	// LUNReset allows a LUN RESET, which aborts other hosts' commands too.
	LUNReset bool
	// Roams says that Dial chooses among several addresses. The nexus then has one channel.
	Roams bool
	// Notify, if set, is told of each change between Running, Paused and Failing. It must not block.
	Notify func(State, error)
	// NotifyStall, if set, is told once of a command that has had no answer for a long time. It must not block.
	NotifyStall func()
}

func (cfg Config) withDefaults() Config {
	cfg.Group = cmp.Or(cfg.Group, new(Group))
	cfg.Channels = max(cfg.Channels, 1)
	cfg.QueueDepth = min(cmp.Or(max(cfg.QueueDepth, 0), defaults.QueueDepth), channel.MaxQueueDepth)
	cfg.CommandTimeout = cmp.Or(cfg.CommandTimeout, defaults.CommandTimeout)
	if cfg.Recovery == nil {
		return cfg
	}
	r := *cfg.Recovery
	r.PacketLifetime = cmp.Or(r.PacketLifetime, defaults.PacketLifetime)
	r.Keepalive = cmp.Or(r.Keepalive, defaults.Keepalive)
	r.BusyKeepalive = cmp.Or(r.BusyKeepalive, defaults.BusyKeepalive)
	r.AbortTimeout = cmp.Or(r.AbortTimeout, defaults.AbortTimeout)
	if r.Notify == nil {
		r.Notify = func(State, error) {}
	}
	if r.Roams {
		cfg.Channels = 1
	}
	cfg.Recovery = &r
	return cfg
}

// Stats counts retries and faults.
type Stats struct {
	// Retried counts commands tried again after a busy status, a unit attention, an abort or a reconnect.
	Retried uint64
	// Dropped counts IUs of an unknown type or with an unknown tag.
	Dropped uint64
	// Reconnects counts the logins after the first, and Aborts the task management requests.
	Reconnects, Aborts uint64
}

// State says whether a nexus can carry commands.
//
//	Running ⇄ Paused → Failing → Running, and any of them → Ended
type State uint8

// The states, from the best to the worst.
const (
	Running State = 1 + iota
	// Paused has no link, and I/O should wait for one.
	Paused
	// Failing has had none for [Recovery.Limit].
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

// Nexus is one path. It is safe for concurrent use.
type Nexus struct {
	cfg   Config
	open  context.Context //nolint:containedctx // ends with the nexus
	end   context.CancelFunc
	work  sync.WaitGroup // all its goroutines
	link  atomic.Pointer[Link]
	units units
	wake  chan struct{} // ends the pause before a login; capacity 1
	// plainNext makes the next login a plain one, even if another member of the group has a link.
	plainNext       atomic.Bool
	noImmediateData atomic.Bool

	counters            channel.Counters
	retried, reconnects atomic.Uint64

	mu          sync.Mutex
	state       State
	err         error         // why it is not Running
	changed     chan struct{} // closed and replaced at each change of state
	last        *Link         // the link while Running, and otherwise the one before, if any
	leftStandby time.Time
	evicted     time.Time
}

func newNexus(cfg Config, why error) *Nexus {
	n := &Nexus{cfg: cfg.withDefaults(), state: Paused, err: why, changed: make(chan struct{})}
	n.wake = make(chan struct{}, 1)
	n.open, n.end = context.WithCancel(context.Background())
	return n
}

// New returns a nexus that owns conn, and has only that channel until its next login.
func New(conn *login.Conn, cfg Config) *Nexus {
	n := newNexus(cfg, nil)
	n.install([]*login.Conn{conn})
	n.work.Go(n.supervise)
	return n
}

// Open makes one attempt to log in.
func Open(ctx context.Context, cfg Config) (*Nexus, error) {
	n := newNexus(cfg, nil)
	if err := n.logIn(ctx); err != nil {
		n.end()
		return nil, err
	}
	n.work.Go(n.supervise)
	return n, nil
}

// Start returns a recovering nexus that is Paused for a reason, and logs in when it can.
func Start(cfg Config, why error) *Nexus {
	n := newNexus(cfg, why)
	n.work.Go(n.supervise)
	return n
}

// TakeOver is like [Start], for each of several addresses at which a dead process has left channels open.
// Only the group's first login would close any, so it evicts them first.
func TakeOver(cfg Config, why error) *Nexus {
	n := newNexus(cfg, why)
	n.work.Go(func() {
		n.evict()
		n.supervise()
	})
	return n
}

// Config returns the nexus's description, with its defaults. The caller must not change its Recovery.
func (n *Nexus) Config() Config { return n.cfg }

// Link returns the current link, or nil unless the nexus is Running.
func (n *Nexus) Link() *Link { return n.link.Load() }

// Await returns the link once there is one. It fails while the nexus is Failing or has ended.
func (n *Nexus) Await(ctx context.Context) (*Link, error) {
	for {
		n.mu.Lock()
		state, why, link, changed := n.state, n.err, n.last, n.changed
		n.mu.Unlock()
		switch state {
		case Running:
			return link, nil
		case Failing, Ended:
			return nil, why
		case Paused:
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// State returns the state and, unless that is Running, the reason.
func (n *Nexus) State() (State, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.state, n.err
}

// Done is closed when the nexus has ended.
func (n *Nexus) Done() <-chan struct{} { return n.open.Done() }

// Err returns why the nexus has ended, or nil.
func (n *Nexus) Err() error {
	if state, why := n.State(); state == Ended {
		return why
	}
	return nil
}

func (n *Nexus) lastLink() *Link {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.last
}

// Depth returns how many commands a channel of the last login can have outstanding.
func (n *Nexus) Depth() int {
	last := n.lastLink()
	if last == nil {
		return 0
	}
	return last.channels[0].Depth()
}

// Channels returns how many are open.
func (n *Nexus) Channels() int {
	link := n.Link()
	if link == nil {
		return 0
	}
	return link.Channels()
}

// Stats returns the counters.
func (n *Nexus) Stats() Stats {
	return Stats{
		Retried: n.retried.Load(), Reconnects: n.reconnects.Load(),
		Dropped: n.counters.Dropped.Load(), Aborts: n.counters.Aborts.Load(),
	}
}

// CountRetry counts a command that is tried again after an attempt on this nexus.
func (n *Nexus) CountRetry() { n.retried.Add(1) }

// Disconnect gives up the link for a reason, as if it were lost.
func (n *Nexus) Disconnect(why error) {
	if link := n.Link(); link != nil {
		link.lose(why)
	}
}

// Wake makes a nexus that is down try to log in without its longer pause.
func (n *Nexus) Wake() {
	if n.Link() != nil {
		return
	}
	select {
	case n.wake <- struct{}{}:
	default:
	}
}

// End fails all commands with [net.ErrClosed], without waiting for anything. Close must still follow.
func (n *Nexus) End() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.endLocked(net.ErrClosed)
}

// Close ends the nexus and logs out. It returns an error if the target did not confirm the logout.
func (n *Nexus) Close() error {
	n.End()
	n.work.Wait()
	last := n.lastLink()
	if last == nil {
		return nil
	}
	var failures []error
	for _, ch := range last.channels {
		failures = append(failures, ch.Conn().Close())
	}
	return errors.Join(failures...)
}

// setStateLocked is the only way to change the state. It ends the link that the nexus had.
func (n *Nexus) setStateLocked(state State, why, cause error) {
	if old := n.link.Swap(nil); old != nil {
		old.end(cause)
		n.cfg.Group.remove(old)
		n.units.noteLoss()
	}
	if state == Running {
		n.link.Store(n.last)
		n.cfg.Group.add(n.last)
	}
	n.state, n.err = state, why
	close(n.changed)
	n.changed = make(chan struct{})
	n.units.noteState()
}

func (n *Nexus) endLocked(cause error) {
	if n.state == Ended {
		return
	}
	n.setStateLocked(Ended, fmt.Errorf("session ended: %w", cause), cause)
	n.end()
}
