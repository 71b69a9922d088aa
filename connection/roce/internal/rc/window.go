package rc

// Our choices, measured through a switch port with a queue of 64 KiB.
const (
	// decrease is what congestion leaves of the window.
	decrease = 0.7
	// The window takes this many steps of data, or this many round trips if those are more, to return to its peak.
	// Under go-back-N a loss wastes more than a window, so losses must be much further apart than that.
	returnSteps, returnRounds = 256, 16
	// smallSteps is the size from which a window gains only one step in that time.
	smallSteps = 16
	// smallWindow fits the queue of almost any port.
	smallWindow = 64 << 10
)

// congestionWindow is how many bytes of bulk data the path can take at once.
//
// It follows a cubic curve, like TCP's in RFC 9438. After a decrease it returns quickly to its former size, stays near
// that for long, and then grows ever faster. The curve runs on the bytes delivered and not on time, so it suits any
// rate.
type congestionWindow struct {
	size  int
	step  int // the least size: a packet or a page
	limit int
	// lag is how many bytes may pass before a loss shows. Until the first decrease, the window
	// doubles in about that many bytes, or in each round trip if that is later.
	lag int
	// gain is the steps that a tiny window gains while it returns to its peak.
	// That evens out the windows of several flows, and keeps a share beside TCP.
	gain float64

	peak      int // the size before the last decrease, or 0 if there was none
	start     int // the size after it
	delivered int // since then
}

// open reports whether the path has taken all that we would ever have in flight.
func (w *congestionWindow) open() bool { return w.size == w.limit }

// grow accounts for n bytes that have crossed the path.
func (w *congestionWindow) grow(n int) {
	switch {
	case w.open():
	case w.peak == 0:
		w.size = min(w.size+int(int64(n)*int64(w.size)/int64(max(w.size, w.lag))), w.limit)
	default:
		w.delivered += n
		peak, step := float64(w.peak), float64(w.step)
		t := float64(w.delivered) / max(returnSteps*step, returnRounds*peak)
		cubic := peak + (1-decrease)*peak*(t-1)*(t-1)*(t-1)
		linear := t * step * max(w.gain*(1-peak/step/smallSteps), 1)
		w.size = int(min(max(cubic+linear, float64(w.start)), float64(w.limit)))
	}
}

// shrink follows a loss or a congestion mark. It leaves the window at floor or above.
func (w *congestionWindow) shrink(floor int) {
	if w.open() { // its size says nothing about the path
		w.size = min(w.size, 2*smallWindow)
	}
	floor = max(floor, w.step)
	if w.size > smallWindow/2 && (w.peak == 0 || w.delivered < 2*w.size) { // it is far too large
		w.size = w.size * 2 / 3
	}
	w.peak = max(w.size, floor)
	w.size = min(max(int(decrease*float64(w.size)), floor), w.limit-1)
	w.start, w.delivered = w.size, 0
}
