// Package roce speaks RoCEv2 from an ordinary UDP socket, over IPv4 or IPv6.
// It needs no RDMA device, no kernel module and no privilege.
//
// Every packet's ICRC is sent and checked. A UDP socket hides the IPv4 identification, which
// the ICRC covers, so over IPv4 only 16 of its 32 bits protect a received packet.
package roce

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce/internal/udp"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// Config tunes an endpoint. A zero field takes its default.
type Config struct {
	MAD mad.Config
	CM  connection.Config
	// MTU caps the path MTU, which otherwise is the largest that the route carries.
	// Set it if the peer's link is smaller than ours: Linux's soft RoCE does not object.
	MTU int
	// PathTimeout is how long a peer may leave a request unanswered before the connection fails (30 s).
	PathTimeout time.Duration
	// NoECN keeps packets from being marked ECN-capable, and ignores the marks on those received.
	NoECN bool
	// NoGSO turns UDP segmentation offload off. Set it if the network adapter does not
	// count the IPv4 identification up through the segments, which spoils their ICRCs.
	NoGSO bool
}

// Stats counts the packets that an endpoint has discarded or sent again.
type Stats struct {
	// Damaged counts datagrams that were malformed or failed their ICRC.
	Damaged uint64
	// Dropped counts intact packets that were stray, duplicate or out of sequence.
	Dropped uint64
	// Retransmitted counts request packets sent again.
	Retransmitted uint64
}

// Endpoint is a RoCEv2 port on one local address. It is safe for concurrent use.
type Endpoint struct {
	cfg     Config
	socket  udp.Socket
	local   netip.AddrPort // without its zone
	link    link
	gsi     *gsiPort
	reader  *reader
	port    aio.Port // nil unless a driver can poll the socket
	mads    *mad.Engine
	cm      *connection.Manager
	close   func() error
	running sync.WaitGroup // the reader, the handoff, and each queue pair's timer

	damaged, dropped, retransmitted atomic.Uint64
	// readers counts the queue pairs that await data.
	readers atomic.Int32

	mu  sync.RWMutex
	qps map[ib.QPN]*queuePair
	err error // why the reader has stopped
}

// Open binds UDP port 4791 on local, which must be one address of this machine.
// If the port is taken, the error wraps [syscall.EADDRINUSE].
func Open(local netip.Addr, cfg Config) (*Endpoint, error) {
	local = local.Unmap()
	if !local.IsValid() || local.IsUnspecified() || local.IsMulticast() {
		return nil, fmt.Errorf("RoCE needs one local address, not %v", local)
	}
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(local, ib.RoCEPort)))
	if err != nil {
		return nil, err
	}
	l, err := hostLink(local)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return start(conn, l, cfg)
}

// New runs an endpoint on conn, which it then owns, without asking this machine about links
// and routes: its GUID is guid and only cfg.MTU limits packets. Addresses must be [*net.UDPAddr].
// All packets leave from conn, and none is ECN-capable.
func New(conn net.PacketConn, guid mad.GUID, cfg Config) (*Endpoint, error) {
	return start(conn, link{guid: guid}, cfg)
}

func start(conn net.PacketConn, l link, cfg Config) (*Endpoint, error) {
	addr, ok := conn.LocalAddr().(*net.UDPAddr)
	if !ok {
		return nil, errors.Join(fmt.Errorf("%v is not a UDP address", conn.LocalAddr()), conn.Close())
	}
	socket, err := udp.New(conn, udp.Options{
		TOS: udp.TOS(cfg.CM.TrafficClass).WithECN(false), ECN: !cfg.NoECN, NoGSO: cfg.NoGSO,
	})
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	cfg.MTU = cmp.Or(cfg.MTU, ib.MTU4096.Bytes())
	cfg.PathTimeout = cmp.Or(cfg.PathTimeout, defaults.PathTimeout)
	cfg.CM.ACKTimeout = cmp.Or(cfg.CM.ACKTimeout, defaults.ACKTimeout)
	e := &Endpoint{
		cfg:    cfg,
		socket: socket,
		local:  netip.AddrPortFrom(addr.AddrPort().Addr().Unmap().WithZone(""), uint16(addr.Port)),
		link:   l,
		qps:    make(map[ib.QPN]*queuePair),
	}
	e.gsi = newGSIPort(e)
	e.mads = mad.New(e.gsi, cfg.MAD)
	e.cm = connection.NewManager(e.mads, transport{e}, cfg.CM)
	e.close = sync.OnceValue(func() error {
		e.cm.Close() // first, because disconnecting needs the rest
		defer e.running.Wait()
		return errors.Join(e.mads.Close(), e.socket.Close())
	})
	shared, _ := socket.(udp.Shared)
	e.reader = newReader(e, shared)
	if shared != nil {
		handoff := aio.NewHandoff(e.reader, shared)
		e.port = handoff
		e.running.Go(func() { handoff.Run(e.gsi.open.Done()) })
	}
	e.running.Go(e.reader.run)
	return e, nil
}

// Close disconnects every connection, releases the socket and waits for the endpoint's goroutines.
func (e *Endpoint) Close() error { return e.close() }

// MAD returns the engine for management datagrams.
func (e *Endpoint) MAD() *mad.Engine { return e.mads }

// CM returns the connection manager.
func (e *Endpoint) CM() *connection.Manager { return e.cm }

// GUID returns the port's GUID: the EUI-64 of the interface's permanent MAC address, as Linux's
// soft RoCE derives it. It is 020000fffe000001 on loopback, and zero if there is no MAC address.
func (e *Endpoint) GUID() mad.GUID { return e.link.guid }

// Stats returns the counters.
func (e *Endpoint) Stats() Stats {
	dropped := e.dropped.Load() + e.mads.Stats().Dropped + e.cm.Dropped()
	return Stats{e.damaged.Load(), dropped, e.retransmitted.Load()}
}

// remote returns the UDP address of a GID. Every RoCE port listens on the same UDP port.
func (e *Endpoint) remote(gid mad.GID) (netip.AddrPort, error) {
	addr := netip.AddrFrom16(gid).Unmap()
	if addr.Is4() != e.local.Addr().Is4() || addr.IsUnspecified() || addr.IsMulticast() {
		return netip.AddrPort{}, fmt.Errorf("%v cannot be reached from %v", addr, e.local.Addr())
	}
	return netip.AddrPortFrom(addr, e.local.Port()), nil
}

// source is a port to send from.
type source struct {
	udp.Flow
	addr netip.AddrPort
}

// shared returns the source of management datagrams, and of connections that have none of their own.
func (e *Endpoint) shared() source { return source{e.socket, e.local} }

// newSource returns a source for one connection. The shared one works as well, only without its benefits,
// so it is the answer to any failure.
func (e *Endpoint) newSource(class connection.TrafficClass) source {
	if !e.link.addr.IsValid() {
		return e.shared() // the caller's socket may be in another namespace, or have options of its own
	}
	flow, port, err := e.socket.NewFlow(udp.TOS(class).WithECN(!e.cfg.NoECN))
	if err != nil {
		return e.shared()
	}
	return source{flow, netip.AddrPortFrom(e.local.Addr(), port)}
}

// encode adds p to a batch for the peer at to.
func (s *source) encode(b *udp.Batch, icrc *ib.ICRC, to netip.AddrPort, p *ib.Packet) {
	datagram, id := b.Add(p.Len())
	icrc.Encode(ib.Flow{Src: s.addr, Dst: to}, id, p, datagram)
}

// transport keeps the connection manager's view out of Endpoint's methods.
type transport struct{ *Endpoint }

func (t transport) GID() mad.GID { return t.local.Addr().As16() }

func (t transport) NewQueuePair(peer mad.Addr) (connection.QueuePair, error) {
	to, err := t.remote(peer.GID)
	if err != nil {
		return nil, err
	}
	mtu, err := t.link.pathMTU(to.Addr(), t.cfg.MTU)
	if err != nil {
		return nil, err
	}
	q := newQueuePair(t.Endpoint, to, cmp.Or(peer.PKey, ib.DefaultPKey), mtu)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err != nil {
		return nil, t.err
	}
	for _, other := range t.qps {
		if other.peer == to {
			q.activePeerQPs = other.activePeerQPs
			break
		}
	}
	const reserved, multicast = 0x100, 0xffffff
	for q.number < reserved || t.qps[q.number] != nil {
		q.number = ib.QPN(rand.Uint32N(multicast))
	}
	t.qps[q.number] = q
	t.running.Go(q.run)
	return q, nil
}

func (e *Endpoint) forget(q *queuePair) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.qps, q.number)
}
