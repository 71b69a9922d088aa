package transporttest

import (
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Allocations returns those of one transfer from the peer, which must run in another process.
func (tr Transport) Allocations(t *testing.T) float64 {
	c, answered := tr.dialDeaf(t), make(chan struct{}, 1)
	c.Receive(func([]byte) { answered <- struct{}{} })
	buf, message := make([]byte, page), make([]byte, 0, requestLen)
	return testing.AllocsPerRun(1000, func() {
		region, registerErr := c.Register(buf, connection.RemoteWrite)
		sendErr := c.Send(request{write, region, 1}.appendTo(message), nil)
		select {
		case <-answered:
		case <-c.Done():
		}
		moved, revokeErr := c.Revoke(region, page)
		if moved != page { // package check allocates
			t.Fatal(moved, registerErr, sendErr, revokeErr)
		}
	})
}

// Load runs that many transfers from the peer, of which each completion starts the next, 32 at a time.
func (tr Transport) Load(t *testing.T, count int) {
	const depth = 32
	c, finished := tr.dialDeaf(t), make(chan struct{})
	start := func() error {
		region, err := c.Register(make([]byte, page), connection.RemoteWrite)
		if err != nil {
			return err
		}
		return c.Send(request{write, region, 1}.appendTo(nil), nil)
	}
	for range depth {
		check.NoError(t, start())
	}
	c.Receive(func(message []byte) {
		_, err := c.Revoke(parseRequest(message).Region, page)
		count--
		if err == nil && count >= depth {
			err = start()
		}
		if err != nil {
			c.Abort(err)
		} else if count == 0 {
			close(finished)
		}
	})
	select {
	case <-finished:
	case <-c.Done():
		t.Fatal(c.Err())
	}
}

// Reconnect opens a connection, uses it, and ends it in one of three ways that n chooses.
func (tr Transport) Reconnect(t *testing.T, n int) {
	c := tr.dial(t)
	c.do(request{write, c.register(make([]byte, page), connection.RemoteWrite), 1})
	switch n % 3 {
	case 0:
		c.wantEnd(request{Action: disconnect})
	case 1:
		_, _, err := tr.Dialer.Dial(t.Context(), tr.Peer, refusing, nil)
		check.ErrorHas(t, err, "rejected")
	}
	check.NoError(t, c.Close())
}
