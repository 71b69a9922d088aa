package rc

import (
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

const (
	// MinWindow is as far as losses shrink the window. It is our choice.
	MinWindow = 16

	rnrForever = 7
)

var errNeverReady = errors.New("the peer stayed unready to receive (RNR retries used up)")

// recovery decides when the requester sends again, and how much.
// The window halves on a loss and grows by one for each window acknowledged.
type recovery struct {
	window, maxWindow, acked int

	deadline time.Time // of the retransmission timer, or of the pause
	heard    time.Time // when the peer last took a packet or asked for a pause, or was first expected to
	timedOut bool      // since the last progress
	rewound  bool      // resending since the last progress, so further signs of loss are ignored
	paused   bool      // by an RNR NAK
	rnrs     int       // since the last progress
	expired  int       // timeouts since the last sample of the round trip, each of which doubles the next

	timed      ib.PSN // the packet being timed, if timedSince is set
	timedSince time.Time
}

func newRecovery(window int) recovery {
	window = max(window, MinWindow)
	return recovery{window: window, maxWindow: window}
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

// timeout returns the length of the retransmission timer.
func (m *Machine) timeout() time.Duration { return m.rtt.timeout(m.requester.expired) }

func (m *Machine) sent(now time.Time, p *ib.Packet, again bool) {
	r := &m.requester
	if r.fresh == r.unacked {
		r.heard = now
		r.deadline = now.Add(m.timeout())
	}
	if !again && p.AckReq && r.timedSince.IsZero() {
		r.timed, r.timedSince = p.PSN, now
	}
}

func (m *Machine) progressed(now time.Time, packets int) {
	r := &m.requester
	// Only a sample ends the backoff. Otherwise a round trip that has outgrown the timer would never be measured.
	if !r.timedSince.IsZero() && r.unacked.Sub(r.timed) > 0 {
		m.rtt.add(now.Sub(r.timedSince))
		r.timedSince, r.expired = time.Time{}, 0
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
	r.deadline = now.Add(m.timeout())
}

// requestDeadline returns when to send requests again, or the zero time.
func (m *Machine) requestDeadline() time.Time {
	if r := &m.requester; r.unacked != r.fresh {
		return r.deadline
	}
	return time.Time{}
}

func (m *Machine) expireRequests(now time.Time) {
	r := &m.requester
	switch {
	case r.paused:
		r.paused = false
		m.rewind(now)
	case now.Sub(r.heard) >= m.cfg.PathTimeout:
		m.Fail(fmt.Errorf("%w for %v", connection.ErrTimeout, m.cfg.PathTimeout))
	default:
		r.expired++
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
		r.halve()
		m.rewind(now)
	}
}

func (r *recovery) halve() { r.window = max(r.window/2, MinWindow) }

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
	r.deadline = now.Add(m.timeout())
	r.timedSince = time.Time{}
}
