package nexus

import (
	"sync"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/login"
)

// retirement makes the target close the channels of a lost link. An open one uses the target's memory, can
// hold a registration, and takes packets that the network has held back. Proof of a close shortens its Quiet.
type retirement struct {
	n        *Nexus
	channels []*channel.Channel
}

// retire asks the target to close the channels of old, which may be nil: on their
// own path, and if that gets no answer, along that of another member of the group.
func (n *Nexus) retire(old *Link) retirement {
	r := retirement{n: n}
	if old != nil {
		r.channels = old.channels
	}
	for _, ch := range r.channels {
		n.work.Go(func() {
			closed := disconnect(ch)
			if other := n.cfg.Group.anyLink(); !closed && other != nil && n.open.Err() == nil {
				disconnectVia(ch, other.channels[0].Conn())
			}
		})
	}
	return r
}

// noteLogin closes what is still open, now that the nexus has the new channel conn.
func (r retirement) noteLogin(conn *login.Conn) {
	var urgent sync.WaitGroup
	defer urgent.Wait()
	for _, ch := range r.channels {
		samePort := ch.Conn().Peer() == conn.Peer()
		if samePort && !conn.Multichannel { // the login has evicted it
			ch.Quiet().NoteClosed()
			continue
		}
		work := &r.n.work
		if ch.Quiet() != nil && ch.Quiet().Reached() { // so that this stops even packets that exceed their lifetime
			work = &urgent
		}
		work.Go(func() {
			if !disconnect(ch) {
				disconnectVia(ch, conn)
			}
		})
	}
}

// disconnect waits for the disconnection of a channel that has ended, and reports whether the target has confirmed it.
func disconnect(ch *channel.Channel) bool {
	if err := ch.Conn().Close(); err != nil {
		return false
	}
	ch.Quiet().NoteClosed()
	return true
}

// disconnectVia repeats the request along another channel's path. Linux's target honours it on any of its ports.
// But a target also confirms it for a channel that it does not know, so only the same port's answer is proof.
func disconnectVia(ch *channel.Channel, other *login.Conn) {
	err := ch.Conn().CloseVia(other.Conn)
	if err == nil && ch.Conn().Peer() == other.Peer() {
		ch.Quiet().NoteClosed()
	}
}
