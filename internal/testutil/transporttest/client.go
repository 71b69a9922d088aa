package transporttest

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/mad"
)

// patience bounds each wait, so that a fault fails a test instead of hanging it.
const patience = time.Minute

// Transport is what is tested.
type Transport struct {
	Dialer connection.Dialer
	// Peer is where [Serve] runs. Nothing answers at Silent.
	Peer, Silent mad.Addr
	// SharesKeys says that a key lasts as long as its connection.
	SharesKeys bool
	// IgnoresRanges says that a key reaches all of a connection's registered memory.
	IgnoresRanges bool
	// Memory is the most bytes that can be registered at once, or 0 if there is no limit.
	Memory int
}

// Run runs all the tests.
func Run(t *testing.T, tr Transport) {
	for _, test := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"handshake", tr.testHandshake},
		{"silence", tr.testSilence},
		{"messages", tr.testMessages},
		{"late_handler", tr.testLateHandler},
		{"transfers", tr.testTransfers},
		{"gaps", tr.testGaps},
		{"wrong_direction", tr.testWrongDirection},
		{"out_of_range", tr.testOutOfRange},
		{"revoked_key", tr.testRevokedKey},
		{"reuse", tr.testReuse},
		{"full_memory", tr.testFullMemory},
		{"ends", tr.testEnds},
		{"driver", tr.testDriver},
	} {
		t.Run(test.name, test.run)
	}
}

// client is a connection to the peer.
type client struct {
	*connection.Conn
	t       *testing.T
	answers chan []byte
}

// maxAnswers is the most that a test leaves unread.
const maxAnswers = 2000

func (tr Transport) dial(t *testing.T) *client {
	t.Helper()
	c := tr.dialDeaf(t)
	c.listen()
	return c
}

// dialDeaf returns a client that has no handler yet.
func (tr Transport) dialDeaf(t *testing.T) *client {
	t.Helper()
	conn, _, err := tr.Dialer.Dial(t.Context(), tr.Peer, accepting, nil)
	check.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() }) // testEnds checks the result
	return &client{conn, t, make(chan []byte, maxAnswers)}
}

func (c *client) listen() { c.Receive(func(message []byte) { c.answers <- bytes.Clone(message) }) }

func (c *client) ask(r request) {
	c.t.Helper()
	check.NoError(c.t, c.Send(r.appendTo(nil), nil))
}

// next returns the next message, or else why the connection has ended.
func (c *client) next() ([]byte, error) {
	c.t.Helper()
	select {
	case message := <-c.answers:
		return message, nil
	case <-c.Done():
		return nil, c.Err()
	case <-time.After(patience):
		c.t.Fatal("the peer does not answer, and the connection does not end")
		return nil, errors.ErrUnsupported
	}
}

func (c *client) answer() request {
	c.t.Helper()
	message, err := c.next()
	check.NoError(c.t, err)
	return parseRequest(message)
}

func (c *client) do(r request) request {
	c.t.Helper()
	c.ask(r)
	return c.answer()
}

// wantEnd asks for something that must end a connection that works until then.
func (c *client) wantEnd(r request) {
	c.t.Helper()
	c.do(request{})
	c.ask(r)
	_, err := c.next()
	check.That(c.t, err != nil, "the peer has done what it must not: %+v", r)
}

// repeatUntilEnd asks for something that must soon end the connection.
func (c *client) repeatUntilEnd(r request) {
	c.t.Helper()
	for began := time.Now(); time.Since(began) < patience; {
		c.ask(r)
		if _, err := c.next(); err != nil {
			return
		}
	}
	c.t.Fatalf("the peer goes on doing what it must not: %+v", r)
}

func (c *client) register(buf []byte, access connection.Access) connection.Region {
	c.t.Helper()
	region, err := c.Register(buf, access)
	check.NoError(c.t, err)
	return region
}

func (c *client) revoke(r connection.Region, claimed int) (moved int) {
	c.t.Helper()
	moved, err := c.Revoke(r, claimed)
	check.NoError(c.t, err)
	return moved
}
