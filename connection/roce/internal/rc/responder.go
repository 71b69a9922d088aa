package rc

import (
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

const (
	// maxPendingReads is far above what we offer. Beyond it a READ counts as lost.
	maxPendingReads = 64
	// maxCopies is far above the probes of one batch.
	maxCopies = 64
	// rnrTimer asks for a pause of 1.28 ms.
	rnrTimer = 14
)

// read is a READ whose response is being sent.
type read struct {
	remaining     ib.RETH
	first         ib.PSN
	sent, packets int
	// reminder says that only the first packet is to be sent.
	reminder bool
}

type responder struct {
	expected ib.PSN
	// lastPlaced is the newest SEND or WRITE packet, and the only PSN that we ever ACK:
	// rxe takes an ACK of a READ's last PSN for its data, and completes the READ without it.
	lastPlaced ib.PSN
	msn        uint32
	silent     bool // a NAK is out, so say nothing more until expected arrives

	open      *opcodes // the kind of message that has begun and not ended
	message   []byte   // of an open SEND
	remaining ib.RETH  // of an open WRITE

	reads   fifo[read]
	readEnd ib.PSN // follows the READ that came last, whether new or repeated
	// ack is owed, after the responses in reads, if its Syndrome is set. It covers a whole batch.
	ack       ib.AETH
	ackPSN    ib.PSN
	copies    int    // of ack to send after the first
	duplicate ib.PSN // the duplicate last left unanswered, if withheld is set
	withheld  bool
}

func (r *responder) owe(s ib.Syndrome, psn ib.PSN) {
	r.ack = ib.AETH{Syndrome: s, MSN: r.msn}
	r.ackPSN = psn
	r.copies = 0
}

func (m *Machine) receiveRequest(now time.Time, p *ib.Packet) (message []byte, ok bool) {
	r := &m.responder
	switch ahead := p.PSN.Sub(r.expected); {
	case ahead < 0:
		m.Stats.Ignored++
		m.receiveDuplicate(now, p)
		return nil, false
	case ahead > 0:
		m.Stats.Ignored++
		if !r.silent {
			r.silent = true
			r.owe(ib.NAKSequence, r.expected)
			r.copies = 1 // a lost report costs the peer's whole timeout
			m.requestMissed()
		}
		return nil, false
	}
	m.requestArrived()
	if r.silent { // a NAK that has not left yet is outdated
		r.silent, r.ack.Syndrome = false, 0
	}
	switch p.Opcode {
	case ib.SendFirst, ib.SendMiddle, ib.SendLast, ib.SendOnly:
		return m.receiveSend(p)
	case ib.WriteFirst, ib.WriteMiddle, ib.WriteLast, ib.WriteOnly:
		m.receiveWrite(p)
	case ib.ReadRequest:
		m.receiveRead(p)
	default:
		m.refuse(ib.NAKInvalidRequest, "used the unsupported opcode 0x%02x", uint8(p.Opcode))
	}
	return nil, false
}

// refuse ends the connection, leaving one last NAK to send.
func (m *Machine) refuse(s ib.Syndrome, format string, args ...any) {
	m.Fail(fmt.Errorf("the peer "+format, args...))
	m.responder.owe(s, m.responder.expected)
}

// frame checks that p may come next in a message of its kind, and says which ends it holds.
func (m *Machine) frame(p *ib.Packet, kind *opcodes) (first, last, ok bool) {
	first = p.Opcode == kind.first || p.Opcode == kind.only
	last = p.Opcode == kind.last || p.Opcode == kind.only
	open, n := m.responder.open, len(p.Payload)
	switch {
	case first && open != nil || !first && open != kind:
		m.refuse(ib.NAKInvalidRequest, "sent opcode 0x%02x out of turn", uint8(p.Opcode))
	case n > m.cfg.MTU || !last && n != m.cfg.MTU || !first && n == 0:
		m.refuse(ib.NAKInvalidRequest, "sent a packet of %d bytes on a path MTU of %d", n, m.cfg.MTU)
	default:
		return first, last, true
	}
	return false, false, false
}

// placed moves past a SEND or WRITE packet that has taken effect.
func (r *responder) placed(p *ib.Packet, kind *opcodes, last bool) {
	r.open = kind
	r.lastPlaced = p.PSN
	r.expected = p.PSN.Add(1)
	if last {
		r.open = nil
		r.msn++
	}
	if p.AckReq || last {
		r.owe(ib.ACK, p.PSN)
	}
}

func (m *Machine) receiveSend(p *ib.Packet) (message []byte, ok bool) {
	r := &m.responder
	first, last, ok := m.frame(p, &sendOpcodes)
	if !ok {
		return nil, false
	}
	if !m.Ready {
		r.silent = true
		r.owe(ib.RNRNAK|rnrTimer, p.PSN)
		return nil, false
	}
	if first {
		r.message = r.message[:0]
	}
	if len(r.message)+len(p.Payload) > MaxMessage {
		m.refuse(ib.NAKInvalidRequest, "sent a message of more than %d bytes", MaxMessage)
		return nil, false
	}
	r.placed(p, &sendOpcodes, last)
	if first && last {
		return p.Payload, true
	}
	r.message = append(r.message, p.Payload...)
	return r.message, last
}

func (m *Machine) receiveWrite(p *ib.Packet) {
	r := &m.responder
	first, last, ok := m.frame(p, &writeOpcodes)
	if !ok {
		return
	}
	if first {
		r.remaining = p.RETH
	}
	if n := uint32(len(p.Payload)); n > r.remaining.Len || last != (n == r.remaining.Len) {
		m.refuse(ib.NAKInvalidRequest, "sent a WRITE whose packets and length disagree")
		return
	}
	// The key is looked up for every packet, because it may be revoked between two.
	into, ok := m.Memory.move(&r.remaining, len(p.Payload), connection.RemoteWrite)
	if !ok {
		m.refuse(ib.NAKRemoteAccess, "tried to write memory that is not open to it (key 0x%08x)", r.remaining.Key)
		return
	}
	copy(into, p.Payload)
	m.inbound.grow(len(p.Payload))
	r.placed(p, &writeOpcodes, last)
}

func (m *Machine) receiveRead(p *ib.Packet) {
	r := &m.responder
	switch {
	case r.open != nil:
		m.refuse(ib.NAKInvalidRequest, "sent a READ within another message")
	case !m.Memory.allows(p.RETH, connection.RemoteRead):
		m.refuse(ib.NAKRemoteAccess, "tried to read memory that is not open to it (key 0x%08x)", p.RETH.Key)
	case r.reads.len() >= maxPendingReads:
		m.Stats.Ignored++
	default:
		n := m.packets(int(p.RETH.Len))
		r.reads.push(read{remaining: p.RETH, first: p.PSN, packets: n})
		r.expected = p.PSN.Add(n)
		r.readEnd = r.expected
		m.pacer.advanced(p.PSN)
		r.msn++
		r.ack.Syndrome = 0 // the response acknowledges all before it, and an older ACK must not follow
	}
}

func (m *Machine) receiveDuplicate(now time.Time, p *ib.Packet) {
	r := &m.responder
	if p.Opcode == ib.ReadRequest {
		m.repeatRead(now, p)
		return
	}
	if !p.AckReq {
		return
	}
	if r.ack.Syndrome != 0 {
		if r.ack.Syndrome == ib.ACK && len(p.Payload) == 0 { // a pacer counts the answers to its probes
			r.copies = min(r.copies+1, maxCopies)
		}
		return
	}
	// If a READ came after, the peer is about to repeat that too, and its response will do. An ACK
	// that arrives amid a response makes rxe fail the next Middle packet, so we send one only to
	// a peer that keeps repeating this packet without getting as far as the READ.
	if r.lastPlaced.Add(1) != r.expected {
		if !r.withheld || p.PSN.Sub(r.duplicate) > 0 {
			r.withheld, r.duplicate = true, p.PSN
			return
		}
		r.withheld = false
	}
	r.owe(ib.ACK, r.lastPlaced)
}

// repeatRead serves a READ again, from wherever the peer resumes it. A buffer that is gone
// means only that the request is late, so there is no NAK.
func (m *Machine) repeatRead(now time.Time, p *ib.Packet) {
	r := &m.responder
	r.withheld = false
	if !m.Memory.allows(p.RETH, connection.RemoteRead) {
		return
	}
	n := m.packets(int(p.RETH.Len))
	if n > r.expected.Sub(p.PSN) {
		return
	}
	for r.reads.len() > 0 { // the peer has gone back, and will ask for later ones again
		if newest := r.reads.at(r.reads.len() - 1); newest.first.Add(newest.packets).Sub(p.PSN) <= 0 {
			break
		}
		r.reads.dropNewest()
	}
	if r.reads.len() < maxPendingReads {
		r.reads.push(read{remaining: p.RETH, first: p.PSN, packets: n})
	}
	if p.PSN.Sub(r.readEnd) < 0 {
		m.pacer.lost(now, p.PSN)
		// A peer that has gone back ignores all until this READ's first packet arrives. Should that be lost too,
		// a later copy lets the peer ask again at once, and not after its timeout.
		if r.reads.len() < maxPendingReads {
			r.reads.push(read{remaining: p.RETH, first: p.PSN, packets: n, reminder: true})
		}
	}
	r.readEnd = p.PSN.Add(n)
	if r.ack.Syndrome == ib.ACK && r.ackPSN.Sub(p.PSN) < 0 {
		r.ack.Syndrome = 0
	}
}

// responding reports whether a response or an acknowledgement may be sent now. They leave in the order of their PSNs.
func (m *Machine) responding() bool {
	r := &m.responder
	if r.reads.len() == 0 {
		return r.ack.Syndrome != 0
	}
	return !m.pacer.full()
}

func (m *Machine) nextResponse(p *ib.Packet) bool {
	r := &m.responder
	for m.responding() {
		if r.reads.len() == 0 {
			r.nextAck(p)
			return true
		}
		if m.nextReadResponse(p) {
			return true
		}
	}
	return false
}

// nextReadResponse continues the oldest READ. It drops one whose buffer is gone, and then returns false.
func (m *Machine) nextReadResponse(p *ib.Packet) bool {
	r := &m.responder
	rd := r.reads.at(0)
	data, ok := m.Memory.move(&rd.remaining, min(int(rd.remaining.Len), m.cfg.MTU), connection.RemoteRead)
	if !ok {
		r.reads.pop()
		return false
	}
	*p = ib.Packet{
		Opcode:  responseOpcodes.at(rd.sent, rd.packets),
		PSN:     rd.first.Add(rd.sent),
		AETH:    ib.AETH{Syndrome: ib.ACK, MSN: r.msn},
		Payload: data,
	}
	m.pacer.sent(p.PSN, len(data))
	rd.sent++
	if rd.sent == rd.packets || rd.reminder {
		r.reads.pop()
	}
	return true
}

func (r *responder) nextAck(p *ib.Packet) {
	*p = ib.Packet{Opcode: ib.Acknowledge, PSN: r.ackPSN, AETH: r.ack}
	if r.copies == 0 {
		r.ack.Syndrome = 0
		return
	}
	r.copies--
}
