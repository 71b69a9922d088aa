package localport

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/mad"
)

// KnockService is the port 0, on which nobody can listen. So every host with RoCE refuses it.
var KnockService = connection.PortService(0)

// Our choices.
const (
	// KnockTime is how long a host may take to answer a knock. It allows for a lost ARP request.
	KnockTime = 1500 * time.Millisecond
	// turnTime is how long a process waits for another's knocks to end.
	turnTime = 3 * KnockTime
)

// Knock asks a peer for [KnockService] over srpinit's own RoCE, and returns the refusal or the failure.
// It keeps the UDP port only until it returns, and another srpinit that wants the port meanwhile waits.
func (p *Ports) Knock(ctx context.Context, l Link, pkey mad.PKey) error {
	if p.env.Knock != nil {
		return p.env.Knock(ctx, l, pkey)
	}
	lease := p.NewLease(p.env.Log)
	lease.brief = true
	defer lease.Close()
	endpoint, err := lease.Endpoint(l.Local)
	if err != nil {
		return err
	}
	ctx, cancel := errcode.WithTimeout(ctx, KnockTime)
	defer cancel()
	conn, _, err := endpoint.CM().Dial(ctx, mad.Addr{GID: l.Peer.As16(), PKey: pkey}, KnockService, nil)
	if err == nil {
		_ = conn.Close() // the answer is all that counts
	}
	return err
}

// awaitTurn waits until no other process is knocking from a local address. Others then wait until end is called,
// which may be done twice. Like a [Claim], a turn is an abstract socket.
func awaitTurn(local netip.Addr) (end func()) {
	name := &net.UnixAddr{Name: "@srpinit/turn/" + local.WithZone("").String()}
	for began := time.Now(); time.Since(began) < turnTime; time.Sleep(pollTime) {
		turn, err := net.ListenUnixgram("unixgram", name)
		if err == nil {
			return func() { _ = turn.Close() }
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	return func() {} // binding the UDP port decides
}
