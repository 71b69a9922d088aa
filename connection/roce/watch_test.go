package roce

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
)

func TestATickRetransmitsBeforeTheTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, err := New(new(simnet.Network).Listen(netip.MustParseAddr("192.0.2.1")), 1, Config{})
		check.NoError(t, err)
		defer e.Close()
		q := newQueuePair(e, netip.MustParseAddrPort("192.0.2.2:4791"), 0xffff, 1024) // nothing serves its timer
		check.NoError(t, q.Connect(connection.Params{MTU: 1024}))
		q.Watch()
		check.NoError(t, q.Send(nil, nil))
		due := q.Tick(time.Now())
		check.Equal(t, e.Stats().Retransmitted, 0)
		time.Sleep(time.Until(due))
		check.That(t, q.Tick(due).After(due), "there is no later deadline")
		check.Equal(t, e.Stats().Retransmitted, 1)
	})
}
