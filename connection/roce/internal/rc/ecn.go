package rc

import (
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// cnpInterval is the least time between two CNPs of one connection. It is DCQCN's.
const cnpInterval = 50 * time.Microsecond

// ecn tells the peer that a switch has marked its packets.
type ecn struct {
	owed     bool
	notified time.Time
}

// Congested notes that p has arrived with a congestion mark. Call it before Receive.
func (m *Machine) Congested(now time.Time, p *ib.Packet) {
	// A peer cannot send fewer ACKs or CNPs.
	if !m.started || m.err != nil || !p.Opcode.Reliable() || p.Opcode == ib.Acknowledge {
		return
	}
	if now.Sub(m.ecn.notified) >= cnpInterval {
		m.ecn = ecn{owed: true, notified: now}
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

// receiveCNP halves the window, once for each window sent.
func (m *Machine) receiveCNP(time.Time) {
	if r := &m.requester; r.unacked.Sub(r.slowedAt) >= 0 {
		r.window, r.slowedAt = max(r.window/2, MinWindow), r.fresh
	}
}
