package rc

import (
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Our choices.
const (
	// maxQueued bounds what a peer that never acknowledges can make us hold.
	maxQueued = 1 << 16
	// MaxMessage is the largest SEND in either direction.
	MaxMessage = 64 << 10
	// readChunk is the most packets that one READ asks for, because responses have no window.
	readChunk = 32
	// ackInterval keeps the window moving during a long message, as rxe acknowledges only on request.
	// It must not exceed MinWindow: a window may shrink after its last packet has left without asking.
	ackInterval = MinWindow
)

var (
	errQueueFull = errors.New("the send queue is full")
	errNoReads   = errors.New("the peer serves no RDMA READs")
)

type operation uint8

const (
	opSend operation = iota
	opWrite
	opRead
)

// work is one request, which owns the PSNs from first on.
type work struct {
	op      operation
	buf     []byte
	remote  connection.Region
	first   ib.PSN
	packets int
	copied  *bufpool.Buffer // backs buf for a SEND
	done    func(error)
}

// requester sends with go-back-N. In sequence order, unacked ≤ next ≤ fresh ≤ tail.
type requester struct {
	queue   fifo[work]
	unacked ib.PSN // the oldest packet not acknowledged
	next    ib.PSN // the packet to send now
	fresh   ib.PSN // the first packet never sent
	tail    ib.PSN // the first PSN that no work owns
	cursor  int    // where next is in queue
	reads   int    // READs in queue before cursor
	recovery
}

func newRequester(cfg Config) requester {
	psn := cfg.SendPSN
	return requester{unacked: psn, next: psn, fresh: psn, tail: psn, recovery: newRecovery(cfg.Window)}
}

// Send queues a copy of head and body as one message.
func (m *Machine) Send(head, body []byte) error {
	n := len(head) + len(body)
	if err := m.admit(n, MaxMessage); err != nil {
		return err
	}
	copied := bufpool.Get(n)
	copy(copied.B, head)
	copy(copied.B[len(head):], body)
	m.enqueue(work{op: opSend, buf: copied.B, copied: copied})
	return nil
}

// Write queues an RDMA WRITE of buf.
func (m *Machine) Write(to connection.Region, buf []byte, done func(error)) error {
	if err := m.admit(len(buf), maxTransfer); err != nil {
		return err
	}
	m.enqueue(work{op: opWrite, buf: buf, remote: to, done: done})
	return nil
}

// Read queues RDMA READs into buf.
func (m *Machine) Read(from connection.Region, buf []byte, done func(error)) error {
	if err := m.admit(len(buf), maxTransfer); err != nil {
		return err
	}
	if m.cfg.Reads == 0 {
		return errNoReads
	}
	for chunk := readChunk * m.cfg.MTU; len(buf) > chunk; buf = buf[chunk:] {
		m.enqueue(work{op: opRead, buf: buf[:chunk], remote: from})
		from.Addr += uint64(chunk)
	}
	m.enqueue(work{op: opRead, buf: buf, remote: from, done: done})
	return nil
}

func (m *Machine) admit(n, limit int) error {
	switch {
	case m.err != nil:
		return m.err
	case !m.started:
		return errNotStarted
	case n > limit:
		return fmt.Errorf("cannot transfer %d bytes at once: the limit is %d", n, limit)
	case m.requester.queue.len() >= maxQueued:
		return errQueueFull
	}
	return nil
}

func (m *Machine) enqueue(w work) {
	r := &m.requester
	w.first = r.tail
	w.packets = m.packets(len(w.buf))
	r.tail = r.tail.Add(w.packets)
	r.queue.push(w)
}

// retire completes the oldest work.
func (m *Machine) retire(err error) {
	r := &m.requester
	w := r.queue.pop()
	if r.cursor > 0 {
		r.cursor--
		if w.op == opRead {
			r.reads--
		}
	}
	w.copied.Put()
	if w.done != nil {
		m.completed.push(Completion{w.done, err})
	}
}

func (m *Machine) nextRequest(now time.Time, p *ib.Packet) bool {
	r := &m.requester
	if !m.Requesting() {
		return false
	}
	w := r.queue.at(r.cursor)
	i, psns := r.next.Sub(w.first), 1
	offset := i * m.cfg.MTU
	*p = ib.Packet{
		PSN:  r.next,
		RETH: ib.RETH{Addr: w.remote.Addr + uint64(offset), Key: w.remote.Key, Len: uint32(len(w.buf) - offset)},
	}
	switch w.op {
	case opSend:
		p.Opcode = sendOpcodes.at(i, w.packets)
		p.Payload = m.segment(w.buf, i)
	case opWrite:
		p.Opcode = writeOpcodes.at(i, w.packets)
		p.Payload = m.segment(w.buf, i)
	case opRead:
		if r.reads >= m.cfg.Reads {
			return false
		}
		r.reads++
		p.Opcode, psns = ib.ReadRequest, w.packets-i
	}
	last := i+psns == w.packets
	if last {
		r.cursor++
	}
	again := r.next.Sub(r.fresh) < 0
	// One acknowledgement serves a burst of messages, but each that is repeated asks, as the last may be lost again.
	p.AckReq = last && (r.cursor == r.queue.len() || again) || r.next.Sub(r.unacked)+1 >= m.allowed() ||
		r.next%ackInterval == 0
	if again {
		m.Stats.Retransmitted++
	}
	m.sent(now, p, again)
	r.next = r.next.Add(psns)
	if r.next.Sub(r.fresh) > 0 {
		r.fresh = r.next
	}
	return true
}

func (m *Machine) receiveResponse(now time.Time, p *ib.Packet) {
	r := &m.requester
	old, unsent := p.PSN.Sub(r.unacked) < 0, p.PSN.Sub(r.fresh) >= 0
	isACK := p.Opcode == ib.Acknowledge && p.AETH.Syndrome.IsACK()
	if isACK && !unsent && m.pacer.acknowledged(now, p.PSN, old) {
		return
	}
	if old || unsent {
		m.Stats.Ignored++
		return
	}
	switch syndrome := p.AETH.Syndrome; {
	case p.Opcode != ib.Acknowledge:
		if m.acknowledge(now, p.PSN) {
			m.receiveReadResponse(now, p)
		}
	case syndrome.IsACK():
		m.acknowledge(now, p.PSN.Add(1))
	case syndrome.IsRNR():
		m.acknowledge(now, p.PSN)
		m.notReady(now, syndrome.RNRDelay())
	case syndrome == ib.NAKSequence:
		m.acknowledge(now, p.PSN)
		if !r.rewound && m.responder.reads.len() == 0 {
			m.inboundLosses.opposite.lost()
		}
		m.lost(now)
	default:
		m.Fail(nakError(syndrome))
	}
}

func nakError(s ib.Syndrome) error {
	cause := "failed a request"
	switch s {
	case ib.NAKInvalidRequest:
		cause = "found a request invalid"
	case ib.NAKRemoteAccess:
		cause = "refused access to its memory"
	default:
	}
	return fmt.Errorf("the peer %s (NAK 0x%02x)", cause, uint8(s))
}

// acknowledge accepts every packet before end. Only its responses
// acknowledge a READ, so one in the way means that they were lost.
func (m *Machine) acknowledge(now time.Time, end ib.PSN) bool {
	r := &m.requester
	for r.unacked != end {
		w := r.queue.at(0)
		if w.op == opRead {
			m.lost(now)
			return false
		}
		m.advance(now, min(end.Sub(r.unacked), w.packets-r.unacked.Sub(w.first)))
	}
	return true
}

// receiveReadResponse stores a READ's data.
// It matches by PSN and length alone, because rxe resumes a READ with a Middle packet.
func (m *Machine) receiveReadResponse(now time.Time, p *ib.Packet) {
	w := m.requester.queue.at(0)
	into := m.segment(w.buf, p.PSN.Sub(w.first))
	if w.op != opRead || len(p.Payload) != len(into) {
		m.Fail(fmt.Errorf("the peer sent a READ response of %d bytes that fits no request", len(p.Payload)))
		return
	}
	copy(into, p.Payload)
	m.advance(now, 1)
}

// advance moves unacked by n packets within the oldest work.
func (m *Machine) advance(now time.Time, n int) {
	r := &m.requester
	r.unacked = r.unacked.Add(n)
	if r.next.Sub(r.unacked) < 0 { // an answer from before a rewind
		r.next = r.unacked
	}
	if w := r.queue.at(0); r.unacked.Sub(w.first) == w.packets {
		m.retire(nil)
	}
	m.progressed(now, n)
	if m.responder.reads.len() == 0 {
		m.inboundLosses.opposite.passed(n)
	}
}
