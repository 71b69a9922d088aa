package simulation

import (
	"net/netip"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
)

// network gives each path a fault of its own. Its apply method is a [simnet.Fault].
type network struct {
	mu     sync.Mutex
	faults map[netip.Addr]simnet.Fault // by the target's address
}

// set replaces the fault of a path; nil mends it.
func (n *network) set(path int, f simnet.Fault) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.faults == nil {
		n.faults = make(map[netip.Addr]simnet.Fault)
	}
	n.faults[testbed.PortIP(path)] = f
}

func (n *network) mendAll() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.faults)
}

func (n *network) apply(from, to netip.Addr, datagram []byte) []time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, end := range []netip.Addr{from, to} {
		if f := n.faults[end]; f != nil {
			return f(from, to, datagram)
		}
	}
	return simnet.Pass
}

// lost is the delay of a datagram that never arrives.
const lost time.Duration = -1

// delay returns a fault that delays all datagrams to the target by one time, and those from it by another.
func delay(toTarget, toHost time.Duration) simnet.Fault {
	return func(from, _ netip.Addr, _ []byte) []time.Duration {
		d := toHost
		if from == hostIP {
			d = toTarget
		}
		if d == lost {
			return nil
		}
		return []time.Duration{d}
	}
}

var cut = delay(lost, lost)

// loseLarge lets logins and probes pass, but no data.
func loseLarge(_, _ netip.Addr, datagram []byte) []time.Duration {
	if len(datagram) > 500 {
		return nil
	}
	return simnet.Pass
}
