package connection

import (
	"context"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/support/flowcontrol"
	"github.com/srpinit/srpinit/mad"
)

// Dialer opens connections from one local port. [*Manager] is one.
type Dialer interface {
	// Dial connects to a service, and returns the private data of the peer's reply.
	// A refusal is a [*RejectError], and silence is [ErrTimeout].
	Dial(ctx context.Context, peer mad.Addr, service ServiceID, private []byte) (*Conn, []byte, error)
}

// Link is an established connection as a [Dialer] implements it. [Conn] describes its methods.
type Link interface {
	Channel
	Peer() mad.Addr
	Abort(cause error)
	Close() error
}

// copier is a channel that copies each buffer through a limited amount of registered memory.
type copier interface {
	Revoke(r Region, claimed int) (moved int, err error)
	OnRoom(notify func())
}

// windowed is a channel that knows how much data its path and its socket can take.
type windowed interface {
	Window() flowcontrol.Window
}

// channel lets Conn have the methods of Channel without a field that callers could change.
type channel = Channel

// Conn is an established connection, and a [Channel]. When it ends for any reason, the peer is told.
type Conn struct {
	channel

	link     Link
	driven   aio.Channel // nil if no driver can run the channel
	copier   copier      // nil if the peer reaches the callers' own buffers
	windowed windowed    // nil if an adapter controls the flow
}

// NewConn returns the connection that a link implements.
func NewConn(l Link) *Conn { return newConn(l, l) }

func newConn(l Link, ch Channel) *Conn {
	c := &Conn{channel: ch, link: l}
	c.driven, _ = ch.(aio.Channel)
	c.copier, _ = ch.(copier)
	c.windowed, _ = ch.(windowed)
	return c
}

// Peer returns the address that the connection leads to.
func (c *Conn) Peer() mad.Addr { return c.link.Peer() }

// Close revokes every key, disconnects and waits for the peer to confirm. It fails if the peer
// does not. It may be called again, but not from a callback of the channel.
func (c *Conn) Close() error { return c.link.Close() }

// Abort ends the channel with cause and starts the disconnection, without waiting for it.
// From its return on, no key is valid and nothing more is queued or retransmitted.
func (c *Conn) Abort(cause error) { c.link.Abort(cause) }

// Revoke is Invalidate for a region that Register has returned, of which the peer claims to have moved that many
// bytes. Only those are sure to be in the buffer. It also works on an adapter, whose regions may share a key.
func (c *Conn) Revoke(r Region, claimed int) (moved int, err error) {
	if c.copier != nil {
		return c.copier.Revoke(r, claimed)
	}
	return c.Invalidate(r.Key)
}

// OnRoom sets the callback that follows an [ErrFull] when Register is worth calling again.
func (c *Conn) OnRoom(notify func()) {
	if c.copier != nil {
		c.copier.OnRoom(notify)
	}
}

// Window returns the present window, which changes with the path.
// It serves srpinit's own initiator, and is not part of the library.
func (c *Conn) Window() flowcontrol.Window {
	if c.windowed == nil {
		return flowcontrol.Window{}
	}
	return c.windowed.Window()
}

// Drive hands the channel to d, if its transport allows.
// It serves srpinit's own frontends, and is not part of the library.
func (c *Conn) Drive(d *aio.Driver) {
	if c.driven != nil {
		d.Hold(c.driven)
	}
}
