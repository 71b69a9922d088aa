package nexus

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

// errNoLink says that a nexus has no link to leave.
var errNoLink = errors.New("the session has lost its channel")

// Link is the channels of one login. Once one of them has ended, all have.
type Link struct {
	n        *Nexus
	channels []*channel.Channel
	since    time.Time
	alive    context.Context //nolint:containedctx // ends with the link
	cancel   context.CancelCauseFunc
}

// installLocked makes conns the link, in place of any other.
func (n *Nexus) installLocked(conns []*login.Conn) {
	cfg := channel.Config{
		QueueDepth: n.cfg.QueueDepth, CommandTimeout: n.cfg.CommandTimeout, Nexus: hooks{n}, Counters: &n.counters,
		PacketLifetime: n.packetLifetime(),
	}
	if r := n.cfg.Recovery; r != nil {
		cfg.AbortTimeout, cfg.Keepalive, cfg.BusyKeepalive = r.AbortTimeout, r.Keepalive, r.BusyKeepalive
	}
	link := &Link{n: n, since: time.Now()}
	link.alive, link.cancel = context.WithCancelCause(context.Background())
	for _, conn := range conns {
		link.channels = append(link.channels, channel.New(conn, cfg))
	}
	for _, ch := range link.channels {
		n.work.Go(func() {
			ch.Watch()
			link.lose(ch.Err())
		})
	}
	n.last = link
	n.setStateLocked(Running, nil, net.ErrClosed)
}

// install reports false if the nexus has ended.
func (n *Nexus) install(conns []*login.Conn) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.state == Ended {
		return false
	}
	n.installLocked(conns)
	return true
}

// Replace makes the nexus go on with conn in place of its link old, which the caller must close.
// It counts as no reconnect.
func (n *Nexus) Replace(old *Link, conn *login.Conn) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if old == nil || n.Link() != old {
		return errNoLink
	}
	n.installLocked([]*login.Conn{conn})
	return nil
}

// Close waits for the disconnection of a link that has been replaced.
func (l *Link) Close() {
	for _, ch := range l.channels {
		disconnect(ch)
	}
}

// lose makes the nexus leave l, unless it has.
func (l *Link) lose(cause error) {
	n := l.n
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.Link() != l:
	case n.cfg.Recovery == nil:
		n.endLocked(cause)
	default:
		n.setStateLocked(Paused, cause, cause)
	}
}

func (l *Link) end(cause error) {
	for _, ch := range l.channels {
		ch.End(cause)
	}
	l.cancel(channel.ErrEnded)
}

// Context ends with the link.
func (l *Link) Context() context.Context { return l.alive }

// Age returns the time since the login.
func (l *Link) Age() time.Duration { return time.Since(l.since) }

// Channels returns how many it has.
func (l *Link) Channels() int { return len(l.channels) }

// PortIDs returns those of the login.
func (l *Link) PortIDs() (initiator, target login.PortID) {
	conn := l.channels[0].Conn()
	return conn.Initiator, conn.Target
}

// Load returns the work of all channels, in bytes.
func (l *Link) Load() (load int64) {
	for _, ch := range l.channels {
		load += ch.Load()
	}
	return load
}

// LargestTransfer is the least [channel.Channel.LargestTransfer] of the channels.
func (l *Link) LargestTransfer(out bool) int {
	largest := math.MaxInt
	for _, ch := range l.channels {
		largest = min(largest, ch.LargestTransfer(out))
	}
	return largest
}

// LargestTransferOn is [channel.Channel.LargestTransfer] of one of the channels.
func (l *Link) LargestTransferOn(index int, out bool) int {
	return l.channels[index].LargestTransfer(out)
}

// Idlest returns the channel with the least work.
func (l *Link) Idlest() (index int) {
	for i := 1; i < len(l.channels); i++ {
		if l.channels[i].Load() < l.channels[index].Load() {
			index = i
		}
	}
	return index
}

// ChannelOf returns the channel of a frontend's queue.
func (l *Link) ChannelOf(queue int) (index int) { return int(uint(queue) % uint(len(l.channels))) }

// Do is [channel.Channel.Do] on one of the channels. If that has ended, the nexus has left the link on return.
func (l *Link) Do(
	ctx context.Context, index int, c *channel.Command, abandon <-chan struct{},
) (o channel.Outcome, abandoned bool) {
	ch := l.channels[index]
	o, abandoned = ch.Do(ctx, c, abandon)
	if o.Err != nil {
		l.loseIfEnded(ch)
	}
	return o, abandoned
}

// Start is [channel.Channel.Start] on one of the channels.
func (l *Link) Start(index int, c *channel.Command, driver *aio.Driver) bool {
	return l.channels[index].Start(c, driver)
}

// Reset is [channel.Channel.Reset] on the first channel.
func (l *Link) Reset(ctx context.Context, lun scsi.LUN) error {
	err := l.channels[0].Reset(ctx, lun)
	l.loseIfEnded(l.channels[0])
	return err
}

// loseIfEnded does at once what the channel's watcher is about to, so that a retry cannot find the same link.
func (l *Link) loseIfEnded(ch *channel.Channel) {
	if cause := cmp.Or(ch.Err(), ch.Conn().Err()); cause != nil {
		l.lose(cause)
	}
}

// StopImmediateData makes the target fetch the data of all further writes, whatever a login has allowed.
func (n *Nexus) StopImmediateData() { n.noImmediateData.Store(true) }

// standbyPause is our choice: a LUN that no port serves must not keep the others reconnecting.
const standbyPause = 10 * time.Second

// CanRoam reports whether another address can be tried only by giving up the link: because the nexus roams,
// or because the target refuses another member of the group for being a further channel.
func (n *Nexus) CanRoam() bool {
	r := n.cfg.Recovery
	return r != nil && (r.Roams || n.cfg.Group.excludes())
}

// Roam gives the link up for another address, and reports whether it has.
// It does so only if [Nexus.CanRoam], and if the nexus has not within standbyPause.
func (l *Link) Roam(why error) bool {
	n := l.n
	if !n.CanRoam() {
		return false
	}
	n.mu.Lock()
	recent := time.Since(n.leftStandby) < standbyPause
	if !recent {
		n.leftStandby = time.Now()
	}
	n.mu.Unlock()
	if recent {
		return false
	}
	if !n.cfg.Recovery.Roams {
		n.cfg.Group.sendBack(n)
	}
	l.lose(why)
	return true
}

// evictPause is our choice: two addresses of one port must not keep evicting each other.
const evictPause = time.Minute

// EvictOlder gives the link up for a plain login, which closes all older channels at its target port: those that a
// dead process has left, but also those of another address of that port. It reports whether it has.
// It does so only for a link that logged in as a further channel, and not twice within evictPause while
// another address has a link.
func (l *Link) EvictOlder(why error) bool {
	n := l.n
	if n.cfg.Recovery == nil || !l.channels[0].Conn().Multichannel {
		return false
	}
	alone := n.cfg.Group.hasOnly(l)
	n.mu.Lock()
	due := n.Link() == l && (alone || n.plainNext.Load() || time.Since(n.evicted) >= evictPause)
	if due {
		n.evicted = time.Now()
		n.plainNext.Store(true)
	}
	n.mu.Unlock()
	if due {
		l.lose(why)
	}
	return due
}
