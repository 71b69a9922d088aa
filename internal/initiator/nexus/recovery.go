package nexus

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// Our choices.
const (
	// redialPause limits the rate of logins when two hosts evict each other, or when Dial fails at once.
	redialPause = 250 * time.Millisecond
	// maxSparePause ends the doubling of that pause while another address works. Targets log each refusal.
	maxSparePause = 5 * time.Second
	// steadyAge is the age from which the loss of a link does not count as a failed login.
	steadyAge = 10 * time.Second
	// furtherPatience is the wait for the further channels of a target that has just answered.
	furtherPatience = time.Second
	// evictTime is the wait for a login that only closes a predecessor's channels.
	evictTime = 500 * time.Millisecond
)

func (n *Nexus) packetLifetime() time.Duration {
	if n.cfg.Recovery == nil {
		return defaults.PacketLifetime
	}
	return n.cfg.Recovery.PacketLifetime
}

// supervise replaces each lost link, until the nexus ends.
func (n *Nexus) supervise() {
	pace := pace{group: n.cfg.Group, wake: n.wake}
	defer n.cfg.Group.leaveLine(n)
	for {
		n.mu.Lock()
		state, cause, last, changed := n.state, n.err, n.last, n.changed
		n.mu.Unlock()
		switch {
		case state == Ended:
			return
		case state == Running:
			<-changed
		case n.cfg.Recovery == nil:
			n.End()
		default:
			pace.noteLoss(last)
			n.reconnect(last, cause, &pace)
		}
	}
}

// pace spaces the logins of one nexus.
type pace struct {
	group *Group
	wake  <-chan struct{}
	// notBefore holds in any case, and the further pause spare only while another address works.
	notBefore time.Time
	spare     time.Duration
}

// noteLoss takes the link that was lost, if any. A path that keeps failing stalls I/O each time that it returns.
func (p *pace) noteLoss(l *Link) {
	if l == nil || l.Age() >= steadyAge {
		p.spare = 0
	} else {
		p.backOff(l.since)
	}
}

func (p *pace) backOff(from time.Time) {
	p.notBefore = from.Add(redialPause)
	p.spare = min(max(2*p.spare, redialPause), maxSparePause)
}

func (p *pace) wait(ctx context.Context) {
	p.group.waitWhileUp(ctx, p.spare, p.wake)
	ctxtime.Sleep(ctx, time.Until(p.notBefore))
}

// reconnect replaces the link old, which may be nil, or ends with the nexus.
func (n *Nexus) reconnect(old *Link, cause error, pace *pace) {
	r := n.cfg.Recovery
	r.Notify(Paused, cause)
	retired := n.retire(old)

	var limit sync.WaitGroup
	waiting, stop := context.WithCancel(n.open)
	if r.Limit > 0 {
		limit.Go(func() {
			ctxtime.Sleep(waiting, r.Limit)
			if waiting.Err() == nil {
				n.giveUp(fmt.Errorf("no path for %v, after: %w", r.Limit, cause))
			}
		})
	}
	conns, done := n.redial(pace)
	defer done()
	if len(conns) > 0 {
		retired.noteLogin(conns[0])
	}
	stop()
	limit.Wait()
	if len(conns) == 0 {
		return
	}
	n.reconnects.Add(1)
	installed := n.install(conns)
	if !installed {
		closeAll(conns)
		return
	}
	r.Notify(Running, nil)
}

// redial is dial until that works. It returns no channel once the nexus has ended.
func (n *Nexus) redial(pace *pace) (conns []*login.Conn, done func()) {
	excluded := 0
	defer func() { n.cfg.Group.addExcluded(-excluded) }()
	for {
		pace.wait(n.open)
		n.cfg.Group.awaitTurn(n.open, n)
		if n.open.Err() != nil {
			return nil, func() {}
		}
		conns, done, err := n.dial(n.open) // Dial reports its own failures
		if err == nil {
			n.cfg.Group.leaveLine(n)
			return conns, done
		}
		was := excluded
		excluded = 0
		if rej, ok := errors.AsType[*login.RejectError](err); ok && rej.Reason == srp.RejectMultichannelUnsupported {
			excluded = 1
		}
		n.cfg.Group.addExcluded(excluded - was)
		pace.backOff(time.Now())
	}
}

// logIn makes the first link.
func (n *Nexus) logIn(ctx context.Context) error {
	conns, done, err := n.dial(ctx)
	if err != nil {
		return err
	}
	defer done()
	n.install(conns)
	return nil
}

// extraKey marks the context of a login for an extra channel.
type extraKey struct{}

// IsExtra reports whether a [DialFunc] is called for a further channel of a path that has just logged in.
func IsExtra(ctx context.Context) bool { return ctx.Value(extraKey{}) != nil }

// dial makes one attempt to open the channels. No member of the group evicts them until done is called.
func (n *Nexus) dial(ctx context.Context) (conns []*login.Conn, done func(), err error) {
	first, err := n.dialPlainly(ctx)
	further := !n.plainNext.Swap(false)
	if errors.Is(err, errSiblingUp) {
		first, err = n.cfg.Dial(ctx, further)
	}
	if err != nil {
		return nil, nil, err
	}
	done = n.cfg.Group.join()
	conns = append(conns, first)
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, extraKey{}, true), furtherPatience)
	defer cancel()
	for len(conns) < n.cfg.Channels {
		extra, err := n.cfg.Dial(ctx, true)
		if err != nil {
			break
		}
		conns = append(conns, extra)
	}
	return conns, done, nil
}

func (n *Nexus) dialPlainly(ctx context.Context) (conn *login.Conn, err error) {
	err = n.cfg.Group.plainly(ctx, func(ctx context.Context) (err error) {
		conn, err = n.cfg.Dial(ctx, false)
		return err
	})
	return conn, err
}

// evict closes all channels with the group's port IDs at this address, if that answers in time.
// It always takes evictTime, so that no member has a link until all have done so.
func (n *Nexus) evict() {
	ctx, cancel := context.WithTimeout(n.open, evictTime)
	defer cancel()
	conn, err := n.dialPlainly(ctx)
	if err == nil {
		_ = conn.Close() // nothing was sent on it
	}
	<-ctx.Done()
}

func closeAll(conns []*login.Conn) {
	for _, conn := range conns {
		_ = conn.Close() // nothing was sent on it
	}
}

// giveUp makes I/O fail: until the next login if the nexus persists, and otherwise for good.
func (n *Nexus) giveUp(why error) {
	n.mu.Lock()
	failing := n.cfg.Recovery.Persist && n.state == Paused
	if failing {
		n.setStateLocked(Failing, why, why)
	} else {
		n.endLocked(why)
	}
	n.mu.Unlock()
	if failing {
		n.cfg.Recovery.Notify(Failing, why)
	}
}
