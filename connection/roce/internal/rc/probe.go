package rc

import (
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Our choices: a probe follows each part of the window, and that part leaves as one burst.
const (
	probesPerWindow = 4
	maxBurst        = 32 << 10
)

// probing is how a pacer learns what has left the path.
//
// Nothing acknowledges a READ response. So a probe follows every few of them through the same queues. A probe is an
// empty SEND with a PSN that the peer has acknowledged before. Any responder must acknowledge such a duplicate
// again, and must not execute it.
type probing struct {
	probes fifo[probe]
	// rtt is only for the probes' timer, because a lost answer falsifies the later samples.
	rtt        roundTrip
	heard      time.Time // when a probe was last sent or answered
	expired    int       // waits since a probe was last answered in time, each of which doubles the next
	answered   bool      // the peer answers probes
	unanswered int       // waits since any answer
	doubt      bool      // the last answer was taken for that of a late probe
	draining   bool      // nothing is sent until the answers have stopped
}

type probe struct {
	covers int    // bytes
	after  ib.PSN // the response before it
	sent   time.Time
	// follows is the last request before it. The answers to all probes between two requests look alike.
	follows ib.PSN
	// late says that we have stopped waiting for it. Its answer may still come, and must not pass for that of another.
	late bool
}

func (p *pacer) owesProbe() bool {
	burst := min(p.window.size/probesPerWindow, maxBurst)
	return p.unprobed > 0 && (p.unprobed >= burst || p.full() && p.unprobed == p.inFlight)
}

func (m *Machine) nextProbe(now time.Time, out *ib.Packet) bool {
	p, r := &m.pacer, &m.requester
	if !p.owesProbe() || m.err != nil {
		return false
	}
	if !p.answered {
		p.rtt = m.rtt
	}
	p.probes.push(probe{covers: p.unprobed, after: p.last, sent: now, follows: r.fresh.Add(-1)})
	p.unprobed, p.heard = 0, now
	*out = ib.Packet{Opcode: ib.SendOnly, AckReq: true, PSN: r.unacked.Add(-1)}
	return true
}

// acknowledged takes an ACK, which is a duplicate if it covers no further request.
// It reports whether that was the answer to a probe.
func (p *pacer) acknowledged(now time.Time, psn ib.PSN, duplicate bool) bool {
	for p.probes.len() > 0 && p.probes.at(0).follows.Sub(psn) < 0 { // a later request has arrived
		p.arrived()
	}
	if duplicate && p.draining {
		p.heard = now
	}
	if !duplicate || p.probes.len() == 0 || p.probes.at(0).follows != psn {
		return false
	}
	oldest := p.probes.at(0)
	p.heard, p.doubt = now, oldest.late
	p.answered, p.unanswered = true, 0
	if !oldest.late {
		p.rtt.add(now.Sub(oldest.sent))
		p.expired = 0
	}
	p.arrived()
	return true
}

// arrived takes the oldest probe off the path, with the responses before it.
func (p *pacer) arrived() {
	n := p.probes.pop().covers
	p.inFlight -= n
	p.unconfirmed += n
}

// reached notes that the peer has received a response. All that was sent before it has left the path.
// That makes up for probes and answers that are lost.
func (p *pacer) reached(psn ib.PSN) {
	for p.probes.len() > 0 && p.probes.at(0).after.Sub(psn) < 0 {
		p.arrived()
	}
}

// pacerDeadline returns when to stop waiting for the answers to probes, or the zero time if nothing waits.
func (m *Machine) pacerDeadline() time.Time {
	p := &m.pacer
	if !p.full() || p.owesProbe() || m.responder.reads.len() == 0 {
		return time.Time{}
	}
	return p.heard.Add(p.rtt.timeout(p.expired))
}

// expire stops waiting for the probes. It counts no loss, as the peer repeats a READ whose response is lost.
func (p *pacer) expire() {
	const maxLate = 64 // far above the probes of a window

	// A peer that ignores probes gets a window for each timeout, so its timeout must not grow.
	if p.answered && !p.draining {
		p.expired++
	}
	p.unanswered++
	for i := range p.probes.len() {
		waiting := p.probes.at(i)
		p.inFlight -= waiting.covers
		p.unconfirmed += waiting.covers
		waiting.covers, waiting.late = 0, true
	}
	// If answers have come and then stopped again, they were those of newer probes. The late ones are lost.
	if p.doubt || p.draining || p.probes.len() > maxLate {
		p.forget()
	}
}

// forget takes the path to be empty.
func (p *pacer) forget() {
	p.inFlight, p.unprobed, p.probes = 0, 0, fifo[probe]{}
	p.doubt, p.draining = false, false
}
