// Package rc is the state machine of an InfiniBand reliable connection.
// It has no goroutine, lock, socket or clock: its one owner feeds it packets and the time.
package rc

import (
	"errors"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Config is what a machine needs beyond the handshake's result.
type Config struct {
	connection.Params
	// Window is the most packets that may be unacknowledged.
	Window int
	// ReceiveBuffer is the bytes of payload that our socket can queue.
	ReceiveBuffer int
	// PathTimeout is how long a request may go without progress.
	PathTimeout time.Duration
}

// Stats counts the packets that a machine has ignored or sent again.
type Stats struct {
	// Retransmitted counts request packets sent again.
	Retransmitted uint64
	// Ignored counts packets that were duplicates, out of sequence or unexpected.
	Ignored uint64
}

// Completion is a finished WRITE or READ whose owner has not been told.
type Completion struct {
	Done func(error)
	Err  error
}

// Machine is one end of a connection. Its zero value has usable Memory and awaits Start.
type Machine struct {
	Memory Memory
	Stats  Stats
	// Ready says that a message can be delivered. Otherwise a SEND gets an RNR NAK.
	Ready bool
	// ActivePeerQPs is how many connections fill the same buffer at the peer. Each keeps to its share of the window.
	ActivePeerQPs int //nolint:revive // the plural of QP

	cfg           Config
	started       bool
	err           error
	requester     requester
	responder     responder
	pacer         pacer
	inbound       congestionWindow
	inboundLosses losses
	rtt           roundTrip
	ecn           ecn
	completed     fifo[Completion]
}

var errNotStarted = errors.New("the queue pair is not connected")

// Start connects m.
func (m *Machine) Start(cfg Config) {
	m.cfg, m.started = cfg, true
	m.requester = newRequester(cfg)
	m.responder = responder{expected: cfg.ReceivePSN, lastPlaced: cfg.ReceivePSN.Add(-1), readEnd: cfg.ReceivePSN}
	m.pacer = newPacer(cfg.MTU, m.requester.maxWindow, cfg.ReceivePSN)
	m.inbound = newReadWindow(cfg.ReceiveBuffer)
}

// Err returns why m has ended, or nil.
func (m *Machine) Err() error { return m.err }

// Fail ends m unless it has ended: every key is revoked and every operation completes with cause.
func (m *Machine) Fail(cause error) {
	if m.err != nil {
		return
	}
	m.err = cause
	m.Memory.revokeAll()
	m.responder.reads = fifo[read]{}
	for m.requester.queue.len() > 0 {
		m.retire(cause)
	}
}

// Receive processes a packet from the peer. If that completes a message,
// it returns the message, which is valid until the next call.
func (m *Machine) Receive(now time.Time, p *ib.Packet) (message []byte, ok bool) {
	switch {
	case !m.started || m.err != nil || !p.Opcode.Reliable() && p.Opcode != ib.CNP:
		m.Stats.Ignored++
	case p.Opcode == ib.CNP:
		m.receiveCNP(now)
	case p.Opcode.Response():
		m.receiveResponse(now, p)
	default:
		return m.receiveRequest(now, p)
	}
	return nil, false
}

// Next fills in the next packet to transmit, if there is one.
// Its payload is valid until the next call of any method.
func (m *Machine) Next(now time.Time, p *ib.Packet) bool {
	// Requests go before responses, because a short ACK can end a run of equal segments but not begin one.
	ok := m.started && (m.nextCNP(p) || m.nextProbe(now, p) || m.nextRequest(now, p) || m.nextResponse(p))
	p.DestQP = m.cfg.RemoteQPN
	return ok
}

// Pending reports whether Next may have a packet.
func (m *Machine) Pending() bool {
	return m.Requesting() || m.responding() || m.ecn.owed || m.pacer.owesProbe()
}

// Requesting reports whether a request waits, and the window has room for it.
func (m *Machine) Requesting() bool {
	r := &m.requester
	return r.cursor < r.queue.len() && r.next.Sub(r.unacked) < m.allowed()
}

// OnlyAcknowledges reports whether all that Next has is a positive acknowledgement.
func (m *Machine) OnlyAcknowledges() bool {
	return m.responder.ack.Syndrome == ib.ACK && m.responder.reads.len() == 0 && !m.Requesting() && !m.ecn.owed
}

// Deadline returns when Expire is due, or the zero time.
func (m *Machine) Deadline() time.Time {
	requests, responses := m.requestDeadline(), m.pacerDeadline()
	switch {
	case m.err != nil:
		return time.Time{}
	case requests.IsZero() || !responses.IsZero() && responses.Before(requests):
		return responses
	}
	return requests
}

// Expire acts on the deadlines that have passed.
func (m *Machine) Expire(now time.Time) {
	passed := func(due time.Time) bool { return m.err == nil && !due.IsZero() && !now.Before(due) }
	if passed(m.pacerDeadline()) {
		m.pacer.expire()
	}
	if passed(m.requestDeadline()) {
		m.expireRequests(now)
	}
}

// Completed returns the oldest completion that has not been returned yet.
func (m *Machine) Completed() (Completion, bool) {
	if m.completed.len() == 0 {
		return Completion{}, false
	}
	return m.completed.pop(), true
}

// packets returns how many PSNs a transfer of n bytes takes.
func (m *Machine) packets(n int) int { return max(1, (n+m.cfg.MTU-1)/m.cfg.MTU) }

// segment returns the part of buf that its ith packet carries.
func (m *Machine) segment(buf []byte, i int) []byte {
	return buf[i*m.cfg.MTU : min((i+1)*m.cfg.MTU, len(buf))]
}

// opcodes names the packets of one kind of message.
type opcodes struct{ first, middle, last, only ib.Opcode }

var (
	sendOpcodes     = opcodes{ib.SendFirst, ib.SendMiddle, ib.SendLast, ib.SendOnly}
	writeOpcodes    = opcodes{ib.WriteFirst, ib.WriteMiddle, ib.WriteLast, ib.WriteOnly}
	responseOpcodes = opcodes{ib.ReadResponseFirst, ib.ReadResponseMiddle, ib.ReadResponseLast, ib.ReadResponseOnly}
)

// at returns the opcode of packet i among n.
func (o opcodes) at(i, n int) ib.Opcode {
	switch {
	case n == 1:
		return o.only
	case i == 0:
		return o.first
	case i == n-1:
		return o.last
	}
	return o.middle
}
