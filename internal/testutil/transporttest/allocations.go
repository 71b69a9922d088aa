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

// Reconnect opens a connection, uses it, and ends it in one of three ways that n chooses.
func (tr Transport) Reconnect(t *testing.T, n int) {
	c := tr.dial(t)
	c.do(request{write, c.register(make([]byte, page), connection.RemoteWrite), 1})
	switch n % 3 {
	case 0:
		c.wantEnd(request{Action: disconnect})
	case 1:
		_, _, err := tr.Dialer.Dial(t.Context(), tr.Peer, refusing, nil)
		check.ErrorAs[*connection.RejectError](t, err)
	}
	check.NoError(t, c.Close())
}
