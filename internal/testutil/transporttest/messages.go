package transporttest

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

func (tr Transport) testHandshake(t *testing.T) {
	private := pattern(1, ib.REQPrivateLen-ib.IPHeaderLen)
	conn, reply, err := tr.Dialer.Dial(t.Context(), tr.Peer, accepting, private)
	check.NoError(t, err)
	check.That(t, bytes.HasPrefix(reply, private), "the reply is %x", reply)
	check.Equal(t, conn.Peer(), tr.Peer)
	check.NoError(t, conn.Close())

	_, _, err = tr.Dialer.Dial(t.Context(), tr.Peer, refusing, private)
	rej := check.ErrorAs[*connection.RejectError](t, err)
	check.Equal(t, rej.Reason, ib.RejectConsumer)
	check.That(t, bytes.HasPrefix(rej.Private, private), "the refusal has %x", rej.Private)

	_, _, err = tr.Dialer.Dial(t.Context(), tr.Peer, absent, nil)
	check.Equal(t, check.ErrorAs[*connection.RejectError](t, err).Reason, ib.RejectInvalidServiceID)

	_, _, err = tr.Dialer.Dial(t.Context(), tr.Peer, accepting, append(private, 0))
	check.ErrorHas(t, err, "do not fit")
}

func (tr Transport) testSilence(t *testing.T) {
	gaveUp := errors.New("the caller has given up")
	ctx, cancel := context.WithTimeoutCause(t.Context(), 10*time.Millisecond, gaveUp)
	defer cancel()
	_, _, err := tr.Dialer.Dial(ctx, tr.Silent, accepting, nil)
	check.ErrorIs(t, err, gaveUp)
	_, _, err = tr.Dialer.Dial(t.Context(), tr.Silent, accepting, nil)
	check.ErrorIs(t, err, connection.ErrTimeout)
}

// testMessages sends more at once than any queue holds.
func (tr Transport) testMessages(t *testing.T) {
	c := tr.dial(t)
	const count = 1000
	message := func(i uint32) []byte {
		return append(request{Value: i}.appendTo(nil), pattern(i, 2*i)...)[:2*i]
	}
	for i := range uint32(count) {
		m := message(i)
		check.NoError(t, c.Send(m[:i], m[i:]))
		clear(m) // it is the caller's again
	}
	for i := range uint32(count) {
		got, err := c.next()
		check.NoError(t, err)
		check.That(t, bytes.Equal(got, message(i)), "message %d differs", i)
	}
}

func (tr Transport) testLateHandler(t *testing.T) {
	c, other := tr.dialDeaf(t), tr.dial(t)
	c.ask(request{Value: 1})
	c.ask(request{Value: 2})
	other.do(request{}) // so the peer has probably answered
	c.listen()
	check.Equal(t, c.answer().Value, 1)
	check.Equal(t, c.answer().Value, 2)
}

func (tr Transport) testEnds(t *testing.T) {
	c := tr.dial(t)
	c.do(request{})
	check.NoError(t, c.Err())
	check.NoError(t, c.Close())
	check.NoError(t, c.Close())
	check.ErrorIs(t, c.Err(), net.ErrClosed)

	c = tr.dial(t)
	c.wantEnd(request{Action: disconnect})
	check.ErrorIs(t, c.Err(), connection.ErrDisconnected)
	check.NoError(t, c.Close())

	c = tr.dial(t)
	cause := errors.New("the cause")
	region := c.register(make([]byte, 512), connection.RemoteWrite)
	c.Receive(func([]byte) { c.Abort(cause) })
	c.ask(request{})
	_, err := c.next()
	check.ErrorIs(t, err, cause)
	check.ErrorIs(t, c.Send(nil, nil), cause)
	_, err = c.Register(make([]byte, 512), connection.RemoteRead)
	check.ErrorIs(t, err, cause)
	_, err = c.Revoke(region, 0)
	check.ErrorIs(t, err, cause)
	check.NoError(t, c.Close())
}

// testDriver has a driver run two connections. It then stops calling, as a stuck one does.
func (tr Transport) testDriver(t *testing.T) {
	silent, other, err := os.Pipe()
	check.NoError(t, err)
	defer silent.Close()
	defer other.Close()
	d, err := aio.NewDriver(int(silent.Fd()))
	check.NoError(t, err)
	defer func() { check.NoError(t, d.Close()) }()

	clients := []*client{tr.dial(t), tr.dial(t)}
	var answered atomic.Int32
	for _, c := range clients {
		c.Receive(func([]byte) {
			answered.Add(1)
			d.Wake()
		})
	}
	for asked := int32(1); asked <= 200; asked++ {
		c := clients[asked%2]
		c.Drive(d)
		c.ask(request{})
		for answered.Load() < asked {
			check.NoError(t, d.Wait())
		}
	}
	for _, c := range clients {
		c.listen()
		check.Equal(t, c.do(request{Value: 7}).Value, 7)
		check.NoError(t, c.Close())
	}
}
