package roce_test

import (
	"net/netip"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/transporttest"
	"github.com/srpinit/srpinit/mad"
)

func TestTransport(t *testing.T) {
	peer, addr := openLoopback(t, roce.Config{})
	transporttest.Serve(peer.CM())
	own, _ := openLoopback(t, roce.Config{CM: connection.Config{Attempts: 8}})
	unused, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	transporttest.Run(t, transporttest.Transport{
		Dialer: own.CM(), Peer: mad.Addr{GID: addr.As16()}, Silent: mad.Addr{GID: unused.As16()},
	})
}
