package roce

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/connection/roce/internal/udp"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// gsiBacklog is how many datagrams may wait. It is our choice: the answers to a wide burst of queries.
const gsiBacklog = 512

// gsiPort is queue pair 1, which carries management datagrams.
type gsiPort struct {
	e     *Endpoint
	psn   atomic.Uint32
	inbox chan datagram
	open  context.Context //nolint:containedctx // a stop signal with a cause
	stop  context.CancelCauseFunc
}

type datagram struct {
	from mad.Addr
	mad  [ib.MADLen]byte
}

func newGSIPort(e *Endpoint) *gsiPort {
	g := &gsiPort{e: e, inbox: make(chan datagram, gsiBacklog)}
	g.open, g.stop = context.WithCancelCause(context.Background())
	return g
}

func (g *gsiPort) Send(to mad.Addr, b []byte, _ time.Duration) error {
	peer, err := g.e.remote(to.GID)
	if err != nil {
		return err
	}
	batch := udp.NewBatch(g.e.socket)
	defer batch.Release()
	from := g.e.shared()
	from.encode(batch, new(ib.ICRC), peer, &ib.Packet{
		Opcode: ib.UDSendOnly, PKey: to.PKey, DestQP: to.QPN, PSN: ib.PSN(g.psn.Add(1)),
		DETH: ib.DETH{QKey: ib.GSIQKey, SrcQP: ib.GSIQPN}, Payload: b,
	})
	return g.e.socket.Write(peer, batch)
}

func (g *gsiPort) Recv(b []byte) (int, mad.Addr, error) {
	select {
	case d := <-g.inbox:
		return copy(b, d.mad[:]), d.from, nil
	case <-g.open.Done():
		return 0, mad.Addr{}, context.Cause(g.open)
	}
}

func (g *gsiPort) Close() error {
	g.stop(net.ErrClosed)
	return nil
}

// deliver queues a datagram for Recv, or drops it. It never blocks, because the data path shares its caller.
func (g *gsiPort) deliver(from netip.Addr, p *ib.Packet) {
	if p.Opcode == ib.UDSendOnly && p.DETH.QKey == ib.GSIQKey && len(p.Payload) == ib.MADLen {
		sender := mad.Addr{GID: from.As16(), QPN: p.DETH.SrcQP, PKey: p.PKey}
		select {
		case g.inbox <- datagram{sender, [ib.MADLen]byte(p.Payload)}:
			return
		default:
		}
	}
	g.e.dropped.Add(1)
}
