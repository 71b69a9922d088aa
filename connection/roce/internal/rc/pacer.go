package rc

import (
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// peerReads is the READs that the handshake lets a peer have outstanding.
const peerReads = 4

// ResponseWindow returns how many bytes of READ responses the path is known to take at once, or 0 for any number.
func (m *Machine) ResponseWindow() int {
	if m.pacer.window.open() {
		return 0
	}
	return m.pacer.window.size
}

// pacer keeps READ responses within a congestion window, so that they leave at the rate at which they arrive.
// Probes tell it what has left the path. There are none while the window is open.
type pacer struct {
	window   congestionWindow
	losses   losses
	lastLoss ib.PSN

	inFlight    int // bytes that no answer has covered yet
	unprobed    int // those of them that no probe has followed yet
	unconfirmed int // bytes that have left the path, though the peer may have discarded them

	last  ib.PSN                // of the latest response
	reads [peerReads - 1]ib.PSN // where the newest READs begin, oldest first
	probing
}

func newPacer(mtu, packets int, first ib.PSN) pacer {
	const (
		initial = 16 << 10  // about TCP's
		lag     = 512 << 10 // the READs that Linux's target has outstanding
	)
	limit := packets * mtu
	return pacer{
		window:   congestionWindow{size: min(initial, limit), step: mtu, limit: limit, lag: lag, gain: 6},
		lastLoss: first,
		reads:    [...]ib.PSN{first, first, first},
	}
}

// full reports whether another response must wait.
func (p *pacer) full() bool {
	return p.draining || p.inFlight > 0 && p.inFlight+p.window.step > p.window.size
}

func (p *pacer) sent(psn ib.PSN, n int) {
	p.last = psn
	if !p.window.open() {
		p.inFlight += n
		p.unprobed += n
	}
}

// advanced notes a new READ. The peer could ask for that only after it had finished an earlier one.
func (p *pacer) advanced(psn ib.PSN) {
	p.reached(p.reads[0].Add(-1))
	copy(p.reads[:], p.reads[1:])
	p.reads[len(p.reads)-1] = psn
	if p.unanswered > 1 { // it gets its data, so it ignores the probes
		p.answered, p.expired = false, 0
	}
	p.window.grow(p.unconfirmed)
	p.unconfirmed = 0
	if p.window.open() {
		p.forget()
	}
}

// lost notes that the peer has gone back to an earlier READ.
//
// If the window cannot shrink any more, more may be in flight than we think: each answer to a probe that we have
// forgotten passes for that of a newer one. Or the path has room for less than a packet. A pause helps with both.
func (p *pacer) lost(now time.Time, psn ib.PSN) {
	if psn == p.lastLoss && p.last == psn.Add(-1) && p.losses.data.usual > 0 {
		p.forget() // we have kept it waiting until its timeout, and an adapter allows only a few of those
		return
	}
	p.reached(psn.Add(1))
	for i := range p.probes.len() { // they all precede the repeated response
		p.probes.at(i).after = psn.Add(-1)
	}
	p.last = psn.Add(-1)
	if p.window.size == p.window.step {
		p.draining, p.heard = true, now
	}
	p.losses.data.passed(max(psn.Sub(p.lastLoss), 0))
	p.losses.data.lost()
	p.lastLoss = psn
	p.window.shrink(p.losses.floor(p.window.step))
	p.unconfirmed = 0
}
