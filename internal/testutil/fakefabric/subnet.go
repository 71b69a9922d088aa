// Package fakefabric is an InfiniBand subnet in memory, with an SA and targets, for tests.
// It covers what iblab cannot: several local ports, a changing SM, and SAs unlike OpenSM.
package fakefabric

import (
	"bytes"
	"net"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// Latency is how long a datagram takes.
const Latency = 10 * time.Microsecond

// Subnet carries datagrams between LIDs. Its zero value is ready.
type Subnet struct {
	mu    sync.Mutex
	ports map[mad.LID]*Port
	drop  func(from, to mad.LID, m *ib.MAD) bool
}

// SetFilter shows each datagram to drop, which may also change it. Calls are one at a time.
func (s *Subnet) SetFilter(drop func(from, to mad.LID, m *ib.MAD) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drop = drop
}

// Port is a [mad.Port] with the further methods of a umad port.
type Port struct {
	subnet *Subnet
	lid    mad.LID
	inbox  chan datagram
	closed chan struct{}
}

type datagram struct {
	from mad.Addr
	data []byte
	due  time.Time
}

// Port takes a LID over.
func (s *Subnet) Port(lid mad.LID) *Port {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ports == nil {
		s.ports = make(map[mad.LID]*Port)
	}
	s.ports[lid] = &Port{s, lid, make(chan datagram, 1024), make(chan struct{})}
	return s.ports[lid]
}

// Engine runs an engine at a LID for as long as the test does.
func (s *Subnet) Engine(t check.Cleaner, lid mad.LID, cfg mad.Config) *mad.Engine {
	e := mad.New(s.Port(lid), cfg)
	t.Cleanup(func() { check.NoError(t, e.Close()) })
	return e
}

// Send implements [mad.Port].
func (p *Port) Send(to mad.Addr, b []byte, _ time.Duration) error {
	var m ib.MAD
	if err := m.Parse(bytes.Clone(b)); err != nil {
		return err
	}
	select {
	case <-p.closed:
		return net.ErrClosed
	default:
	}
	s := p.subnet
	s.mu.Lock()
	defer s.mu.Unlock()
	if peer := s.ports[to.LID]; (s.drop == nil || !s.drop(p.lid, to.LID, &m)) && peer != nil {
		from := mad.Addr{LID: p.lid, QPN: ib.GSIQPN, PKey: to.PKey}
		select {
		case peer.inbox <- datagram{from, m.Append(nil), time.Now().Add(Latency)}:
		default:
		}
	}
	return nil
}

// Recv implements [mad.Port].
func (p *Port) Recv(b []byte) (int, mad.Addr, error) {
	select {
	case d := <-p.inbox:
		time.Sleep(time.Until(d.due))
		return copy(b, d.data), d.from, nil
	case <-p.closed:
		return 0, mad.Addr{}, net.ErrClosed
	}
}

// Close implements [mad.Port].
func (p *Port) Close() error {
	close(p.closed)
	return nil
}

// Claim has nothing to do, as the port receives everything.
func (*Port) Claim(mad.Class, uint8, ...mad.Method) error { return nil }

// SetPKeys has nothing to do, as only the SA knows of partitions.
func (*Port) SetPKeys([]mad.PKey) {}
