// Package simnet is a UDP network in memory, for tests. It works inside a synctest bubble.
package simnet

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Latency is the delay of an undisturbed datagram.
const Latency = 50 * time.Microsecond

// Fault decides what happens to a datagram: one copy arrives after each delay. Calls are serialised.
type Fault func(from, to netip.Addr, datagram []byte) (delays []time.Duration)

// Pass is what a Fault returns for an undisturbed datagram.
var Pass = []time.Duration{Latency}

// Chaos loses, repeats and delays datagrams, each with the given probability.
func Chaos(seed uint64, probability float64) Fault {
	random := rand.New(rand.NewPCG(seed, 0))
	late := func() time.Duration { return Latency + time.Duration(random.Int64N(int64(20*time.Millisecond))) }
	return func(_, _ netip.Addr, _ []byte) []time.Duration {
		roll := random.Float64() / probability
		switch {
		case roll < 1:
			return nil
		case roll < 2:
			return []time.Duration{Latency, late()}
		case roll < 3:
			return []time.Duration{late()}
		}
		return Pass
	}
}

// Network connects the sockets made from it. Its zero value is ready.
type Network struct {
	mu    sync.Mutex
	conns map[netip.Addr]*conn
	fault Fault
}

// SetFault replaces the fault; nil removes it.
func (n *Network) SetFault(f Fault) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.fault = f
}

// Listen returns the socket on addr's RoCE port. It has no deadlines.
func (n *Network) Listen(addr netip.Addr) net.PacketConn {
	c := &conn{network: n, addr: addr, wake: make(chan struct{}, 1), closed: make(chan struct{})}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.conns == nil {
		n.conns = make(map[netip.Addr]*conn)
	}
	n.conns[addr] = c
	return c
}

type datagram struct {
	from netip.Addr
	due  time.Time
	data []byte
}

type conn struct {
	net.PacketConn // nil: only for the deadline methods
	network        *Network
	addr           netip.Addr
	queue          []datagram // in order of arrival; guarded by the network's lock
	wake, closed   chan struct{}
}

func udpAddr(a netip.Addr) net.Addr {
	return net.UDPAddrFromAddrPort(netip.AddrPortFrom(a, ib.RoCEPort))
}

func (c *conn) LocalAddr() net.Addr { return udpAddr(c.addr) }

func (c *conn) Close() error {
	c.network.mu.Lock()
	defer c.network.mu.Unlock()
	if c.network.conns[c.addr] == c {
		delete(c.network.conns, c.addr)
		close(c.closed)
	}
	return nil
}

func (c *conn) WriteTo(b []byte, addr net.Addr) (int, error) {
	udp, ok := addr.(*net.UDPAddr)
	if !ok {
		return 0, errors.ErrUnsupported
	}
	n, to := c.network, udp.AddrPort().Addr().Unmap()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.conns[c.addr] != c {
		return 0, net.ErrClosed
	}
	data, delays := bytes.Clone(b), Pass
	if n.fault != nil {
		delays = n.fault(c.addr, to, data)
	}
	if peer := n.conns[to]; peer != nil {
		for _, delay := range delays {
			peer.enqueueLocked(datagram{c.addr, time.Now().Add(delay), data})
		}
	}
	return len(b), nil
}

func (c *conn) enqueueLocked(d datagram) {
	i := len(c.queue)
	for i > 0 && c.queue[i-1].due.After(d.due) {
		i--
	}
	c.queue = slices.Insert(c.queue, i, d)
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *conn) ReadFrom(b []byte) (int, net.Addr, error) {
	for {
		var due <-chan time.Time
		c.network.mu.Lock()
		if len(c.queue) > 0 {
			d := c.queue[0]
			if !d.due.After(time.Now()) {
				c.queue = c.queue[1:]
				c.network.mu.Unlock()
				return copy(b, d.data), udpAddr(d.from), nil
			}
			due = time.After(time.Until(d.due))
		}
		c.network.mu.Unlock()
		select {
		case <-due:
		case <-c.wake:
		case <-c.closed:
			return 0, nil, net.ErrClosed
		}
	}
}
