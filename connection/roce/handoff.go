package roce

import (
	"sync"
	"time"

	"github.com/srpinit/srpinit/connection/roce/internal/udp"
	"github.com/srpinit/srpinit/internal/aio"
)

// handoffTime is how often an idle driver is looked for; the value is our choice.
// The reader takes the socket back between one and two of these after the driver's last Borrow.
const handoffTime = 100 * time.Millisecond

// pollHandoff lets one driver at a time poll the socket instead of the endpoint's reader. It implements [aio.Port].
type pollHandoff struct {
	*reader
	socket  udp.Shared
	started chan struct{} // tells run that a driver has the socket; capacity 1

	mu      sync.Mutex
	poller  aio.Epoll // the driver's epoll set, or noPoller
	renewed bool      // that driver has called Borrow since the last expire
}

const noPoller aio.Epoll = -1

func newPollHandoff(r *reader, socket udp.Shared) *pollHandoff {
	return &pollHandoff{reader: r, socket: socket, started: make(chan struct{}, 1), poller: noPoller}
}

// Borrow moves the socket to set, unless another driver has it. The driver calls it again to keep the socket.
func (h *pollHandoff) Borrow(set aio.Epoll) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.poller == noPoller && h.socket.Lend(set) == nil {
		h.poller = set
		select {
		case h.started <- struct{}{}:
		default:
		}
	}
	h.renewed = h.renewed || h.poller == set
}

// Return moves the socket back to the reader, if set has it.
func (h *pollHandoff) Return(set aio.Epoll) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.poller == set {
		h.takeBackLocked()
	}
}

func (h *pollHandoff) takeBackLocked() {
	h.socket.TakeBack(h.poller)
	h.poller, h.renewed = noPoller, false
}

// expire takes the socket back from a driver that has been idle since the last call.
// It reports whether a driver still has the socket.
func (h *pollHandoff) expire() (active bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.poller != noPoller && !h.renewed {
		h.takeBackLocked()
	}
	h.renewed = false
	return h.poller != noPoller
}

// run takes the socket back from idle drivers, until done is closed. Its timer stops while no driver has the socket.
func (h *pollHandoff) run(done <-chan struct{}) {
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
