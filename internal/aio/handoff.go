package aio

import (
	"sync"
	"sync/atomic"
	"time"
)

// handoffTime is how often an idle driver is looked for; the value is our choice.
// The reader takes the descriptor back between one and two of these after the driver's last Borrow.
const handoffTime = 100 * time.Millisecond

// Lender is a descriptor that normally wakes a reader goroutine.
type Lender interface {
	// Lend has the descriptor wake set instead, with that data in its events, until TakeBack.
	Lend(set Epoll, data int32) error
	TakeBack(set Epoll)
}

// Poller is the reader's work, which a driver does in its place. See [Port].
type Poller interface {
	Poll()
	Flush()
}

// Handoff is a [Port]. It lets one driver at a time poll a descriptor instead of the descriptor's reader.
type Handoff struct {
	Poller
	lender  Lender
	event   int32         // tells its events from those of the driver's other ports
	started chan struct{} // tells Run that a driver has the descriptor; capacity 1

	mu      sync.Mutex
	poller  Epoll // the driver's epoll set, or noPoller
	renewed bool  // that driver has called Borrow since the last expire
}

const noPoller Epoll = -1

// handoffs counts those that were ever made.
var handoffs atomic.Int32

// NewHandoff returns a port. Its owner must call [Handoff.Run].
func NewHandoff(p Poller, l Lender) *Handoff {
	return &Handoff{Poller: p, lender: l, event: handoffs.Add(1), started: make(chan struct{}, 1), poller: noPoller}
}

// Borrow moves the descriptor to set, unless another driver has it. The driver calls it again to keep it.
func (h *Handoff) Borrow(set Epoll) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.poller == noPoller && h.lender.Lend(set, h.event) == nil {
		h.poller = set
		select {
		case h.started <- struct{}{}:
		default:
		}
	}
	h.renewed = h.renewed || h.poller == set
}

// Return moves the descriptor back to the reader, if set has it.
func (h *Handoff) Return(set Epoll) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.poller == set {
		h.takeBackLocked()
	}
}

func (h *Handoff) takeBackLocked() {
	h.lender.TakeBack(h.poller)
	h.poller, h.renewed = noPoller, false
}

// expire takes the descriptor back from a driver that has been idle since the last call.
// It reports whether a driver still has it.
func (h *Handoff) expire() (active bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.poller != noPoller && !h.renewed {
		h.takeBackLocked()
	}
	h.renewed = false
	return h.poller != noPoller
}

// Run takes the descriptor back from idle drivers, until done is closed. Its timer stops while no driver has it.
func (h *Handoff) Run(done <-chan struct{}) {
	timer := time.NewTimer(handoffTime)
	defer timer.Stop()
	for {
		select {
		case <-done:
			return
		case <-h.started:
			timer.Reset(handoffTime)
		case <-timer.C:
			if h.expire() {
				timer.Reset(handoffTime)
			} else {
				h.Flush()
			}
		}
	}
}
