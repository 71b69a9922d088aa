package rc

import "time"

// Our choices. A needless retransmission is harmless on a reliable connection,
// so the timer follows the round trip, and giving up is a separate matter.
const (
	minRTO     = 10 * time.Millisecond
	initialRTO = 100 * time.Millisecond
	maxRTO     = 500 * time.Millisecond
)

// roundTrip estimates the path's round-trip time, as in RFC 6298. Its zero value has no sample yet.
type roundTrip struct {
	smoothed, deviation time.Duration
}

func (r *roundTrip) add(sample time.Duration) {
	if r.smoothed == 0 {
		r.smoothed, r.deviation = sample, sample/2
	}
	r.deviation += ((r.smoothed - sample).Abs() - r.deviation) / 4
	r.smoothed += (sample - r.smoothed) / 8
}

// timeout returns how long to wait for an answer, after that many waits have been in vain.
func (r *roundTrip) timeout(expired int) time.Duration {
	const maxDoublings = 6 // from minRTO to above maxRTO
	rto := initialRTO
	if r.smoothed > 0 {
		rto = max(r.smoothed+4*r.deviation, minRTO)
	}
	return min(rto<<min(expired, maxDoublings), maxRTO)
}
