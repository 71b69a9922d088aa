package connection

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

const (
	// dreqAttempts is how often a DREQ is sent. It is our choice: a logout from a dead target should not take long.
	dreqAttempts = 4
	// maxServiceWait caps the time that a peer may ask for. Linux's MRA asks for 69 s.
	maxServiceWait = 70 * time.Second
)

// managedLink is a [Link] whose handshake a [Manager] runs.
type managedLink struct {
	Channel

	m          *Manager
	qp         QueuePair
	peer       mad.Addr
	receivePSN PSN
	inbox      chan message
	ended      chan struct{}

	// One goroutine at a time owns the rest: first the handshake's, then serve.
	// Only ids.Local, caller and remoteQPN of an offered connection are read elsewhere.
	ids       ib.CommIDs
	remoteQPN mad.QPN
	caller    caller // who dialled, unless we did
	accepted  bool
	closeErr  error // readable after ended
}

func (c *managedLink) Peer() mad.Addr    { return c.peer }
func (c *managedLink) Abort(cause error) { c.qp.Stop(cause) }

func (c *managedLink) Close() error {
	c.Abort(net.ErrClosed)
	<-c.ended
	return c.closeErr
}

// conn returns an established link as a connection. It calls the queue pair directly.
func (c *managedLink) conn() *Conn { return newConn(c, c.qp) }

func (c *managedLink) deliver(msg message) {
	select {
	case c.inbox <- msg:
	default:
		c.m.dropped.Add(1)
	}
}

// serve owns an established connection until it has ended.
func (c *managedLink) serve() {
	defer c.m.release(c)
	for {
		select {
		case msg := <-c.inbox:
			if err := c.handle(msg); err != nil {
				c.qp.Stop(err)
				return
			}
		case <-c.qp.Done():
			c.closeErr = c.disconnect()
			return
		}
	}
}

// handle deals with what can arrive once both IDs are known. An error says that the peer has left.
func (c *managedLink) handle(msg message) error {
	if msg.ids.Local != c.ids.Remote {
		c.m.dropped.Add(1)
		return nil
	}
	switch msg.Attribute {
	case ib.AttrREP: // our RTU was lost, and rxe's users execute nothing without it
		c.m.answer(c.peer, msg, ib.AttrRTU, &c.ids)
	case ib.AttrREJ:
		return rejection(msg)
	case ib.AttrDREQ:
		var dreq ib.DREQ
		if dreq.Parse(msg.Data) == nil && dreq.RemoteQPN == c.qp.Number() {
			c.qp.Stop(ErrDisconnected) // a DREP promises that the keys are gone
			c.m.answer(c.peer, msg, ib.AttrDREP, &c.ids)
			return ErrDisconnected
		}
		c.m.dropped.Add(1)
	}
	return nil
}

func (c *managedLink) disconnect() error {
	x := exchange{
		tid: mad.TID(rand.Uint64()), attribute: ib.AttrDREQ, body: &ib.DREQ{CommIDs: c.ids, RemoteQPN: c.remoteQPN},
		timeout: c.m.timeout.Duration(), attempts: dreqAttempts,
	}
	err := c.await(context.Background(), nil, x, func(msg message) (bool, error) {
		return msg.Attribute == ib.AttrDREP || c.handle(msg) != nil, nil
	})
	if err != nil {
		return fmt.Errorf("disconnect: %w", err)
	}
	return nil
}

// exchange is a message that is sent until it is answered.
type exchange struct {
	tid       mad.TID
	attribute mad.Attribute
	body      encoder
	timeout   time.Duration
	attempts  int
}

// await runs x until settle is done or fails, or stop is closed. An MRA extends the wait
// once for each attempt, so that no peer can keep it open for ever.
func (c *managedLink) await(
	ctx context.Context, stop <-chan struct{}, x exchange, settle func(message) (done bool, err error),
) error {
	start := time.Now()
	for range x.attempts {
		if err := c.m.send(c.peer, x.tid, x.attribute, x.body); err != nil {
			return err
		}
		expired, extended := time.After(x.timeout), x.attribute == ib.AttrDREQ
		for expired != nil {
			select {
			case msg := <-c.inbox:
				var mra ib.MRA
				if msg.Attribute == ib.AttrMRA && !extended && mra.Parse(msg.Data) == nil {
					expired = time.After(min(mra.ServiceTimeout.Duration(), maxServiceWait) + x.timeout)
					extended = true
				} else if done, err := settle(msg); done || err != nil {
					return err
				}
			case <-expired:
				expired = nil
			case <-ctx.Done():
				return context.Cause(ctx)
			case <-stop:
				return c.qp.Err()
			}
		}
	}
	return fmt.Errorf("%w from %v after %d attempts in %v", ErrTimeout, c.peer, x.attempts,
		time.Since(start).Round(100*time.Millisecond))
}

func rejection(msg message) error {
	var rej ib.REJ
	if err := rej.Parse(msg.Data); err != nil {
		return err
	}
	return &RejectError{rej.Reason, rej.ARI, rej.Private}
}
