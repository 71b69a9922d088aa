package rc

import (
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// cnpInterval is the least time between two CNPs of one connection. It is DCQCN's.
const cnpInterval = 50 * time.Microsecond

// ecn handles the marks of congested switches. A mark shrinks a window as a loss does, but once in a round trip.
type ecn struct {
	owed     bool      // a CNP
	notified time.Time // when the last CNP became owed
	// When marks last shrank the windows of each direction.
	slowedIn, slowedOut time.Time
}

// Congested notes that p has arrived with a congestion mark. Call it before Receive.
func (m *Machine) Congested(now time.Time, p *ib.Packet) {
	// A peer cannot send fewer ACKs or CNPs.
	if !m.started || m.err != nil || !p.Opcode.Reliable() || p.Opcode == ib.Acknowledge {
		return
	}
	if now.Sub(m.ecn.notified) >= cnpInterval {
		m.ecn.owed, m.ecn.notified = true, now
	}
	if now.Sub(m.ecn.slowedIn) > m.rtt.smoothed && m.readWindowMatters() {
		m.ecn.slowedIn = now
		m.inbound.shrink(0)
	}
}

func (m *Machine) nextCNP(p *ib.Packet) bool {
	if !m.ecn.owed {
		return false
	}
	m.ecn.owed = false
	*p = ib.Packet{Opcode: ib.CNP}
	return true
}

func (m *Machine) receiveCNP(now time.Time) {
	if now.Sub(m.ecn.slowedOut) > m.rtt.smoothed {
		m.ecn.slowedOut = now
		m.requester.halve()
		m.pacer.window.shrink(0)
	}
}
