package rc

import (
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Our choices. A needless retransmission is harmless on a reliable connection,
// so the timer follows the round trip, and giving up is a separate matter.
const (
	minRTO     = 10 * time.Millisecond
	initialRTO = 100 * time.Millisecond
	maxRTO     = 500 * time.Millisecond
	// MinWindow is as far as losses shrink the window.
	MinWindow = 16

	rnrForever = 7
)

var errNeverReady = errors.New("the peer stayed unready to receive (RNR retries used up)")

// recovery decides when the requester sends again, and how much.
// The window halves on a loss and grows by one for each window acknowledged.
type recovery struct {
	window, maxWindow, acked int

	deadline  time.Time // of the retransmission timer, or of the pause
	heard     time.Time // when the peer last took a packet or asked for a pause, or was first expected to
	timedOut  bool      // since the last progress
	rewound   bool      // resending since the last progress, so further signs of loss are ignored
	paused    bool      // by an RNR NAK
	rnrs      int       // since the last progress
	rto       time.Duration
	backoff   time.Duration // rto, doubled for each timeout since the last progress
	srtt, dev time.Duration // the round trip and its deviation, as in RFC 6298

	probe     ib.PSN // the packet being timed, if probeSent is set
	probeSent time.Time
}

func newRecovery(window int) recovery {
	window = max(window, MinWindow)
	return recovery{window: window, maxWindow: window, rto: initialRTO, backoff: initialRTO}
}

// allowed returns how many packets may be in flight. After a timeout
// one is enough to learn whether the peer is gone, behind or only slow.
func (m *Machine) allowed() int {
	r := &m.requester
	switch {
	case r.paused:
		return 0
	case r.timedOut:
		return 1
	case m.ActivePeerQPs > 1:
		return min(r.window, max(r.maxWindow/m.ActivePeerQPs, MinWindow))
	}
	return r.window
}

func (r *recovery) sent(now time.Time, p *ib.Packet, again, wasIdle bool) {
	if wasIdle {
		r.heard = now
		r.deadline = now.Add(r.backoff)
	}
	if !again && p.AckReq && r.probeSent.IsZero() {
		r.probe, r.probeSent = p.PSN, now
	}
}

func (r *recovery) progressed(now time.Time, unacked ib.PSN, packets int) {
	if !r.probeSent.IsZero() && unacked.Sub(r.probe) > 0 {
		r.measure(now.Sub(r.probeSent))
		r.probeSent = time.Time{}
	}
	r.acked += packets
	if r.acked >= r.window {
		r.acked, r.window = 0, min(r.window+1, r.maxWindow)
	}
	r.timedOut = false
	r.rewound = false
	r.paused = false
	r.rnrs = 0
	r.heard = now
	r.backoff = r.rto
	r.deadline = now.Add(r.rto)
}

func (r *recovery) measure(rtt time.Duration) {
	if r.srtt == 0 {
		r.srtt, r.dev = rtt, rtt/2
	}
	r.dev += ((r.srtt - rtt).Abs() - r.dev) / 4
	r.srtt += (rtt - r.srtt) / 8
	r.rto = min(max(r.srtt+4*r.dev, minRTO), maxRTO)
}

// Deadline returns when Expire is due, or the zero time.
func (m *Machine) Deadline() time.Time {
	if r := &m.requester; m.err == nil && r.unacked != r.fresh {
		return r.deadline
	}
	return time.Time{}
}

// Expire acts on a deadline that has passed.
func (m *Machine) Expire(now time.Time) {
	r := &m.requester
	switch due := m.Deadline(); {
	case due.IsZero() || now.Before(due):
	case r.paused:
		r.paused = false
		m.rewind(now)
	case now.Sub(r.heard) >= m.cfg.PathTimeout:
		m.Fail(fmt.Errorf("%w for %v", connection.ErrTimeout, m.cfg.PathTimeout))
	default:
		r.backoff = min(2*r.backoff, maxRTO)
		r.timedOut = true
		r.rewound = false
		m.lost(now)
		if limit := r.heard.Add(m.cfg.PathTimeout); limit.Before(r.deadline) {
			r.deadline = limit
		}
	}
}

func (m *Machine) lost(now time.Time) {
	if r := &m.requester; !r.rewound && !r.paused {
		r.window = max(r.window/2, MinWindow)
		m.rewind(now)
	}
}

func (m *Machine) notReady(now time.Time, delay time.Duration) {
	r := &m.requester
	if r.paused {
		return
	}
	r.rnrs++
	if m.cfg.RNRRetries != rnrForever && r.rnrs > m.cfg.RNRRetries {
		m.Fail(errNeverReady)
		return
	}
	r.paused = true
	r.heard = now
	r.deadline = now.Add(delay)
}

func (m *Machine) rewind(now time.Time) {
	r := &m.requester
	r.next = r.unacked
	r.cursor = 0
	r.reads = 0
	r.rewound = true
	r.deadline = now.Add(r.backoff)
	r.probeSent = time.Time{}
}
