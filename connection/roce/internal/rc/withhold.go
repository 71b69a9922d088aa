package rc

import "github.com/srpinit/srpinit/internal/wire/ib"

// OwesAck reports whether an ACK or a NAK waits for Next.
func (m *Machine) OwesAck() bool { return m.responder.ack.Syndrome != 0 }

// AckMayWait reports whether all that Next has is an ACK, and the peer is between two messages.
// Within a long one, its window may be waiting for that ACK.
func (m *Machine) AckMayWait() bool { return m.OnlyAcknowledges() && m.responder.open == nil }

// WithholdAck forgets an ACK that may wait. RestoreAck must follow, unless a later ACK is sent.
func (m *Machine) WithholdAck() { m.responder.ack.Syndrome = 0 }

// RestoreAck owes a withheld ACK again. A NAK or a READ since then has done its work, and it must not follow either.
func (m *Machine) RestoreAck() {
	r := &m.responder
	if m.err == nil && !m.OwesAck() && !r.silent && r.lastPlaced.Add(1) == r.expected {
		r.owe(ib.ACK, r.lastPlaced)
	}
}
