package simnet

import (
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"
)

// headerBytes is what Ethernet, IPv4 and UDP add to a datagram.
const headerBytes = 14 + 20 + 8

// Port is a switch port with a rate and a queue. It drops what does not fit the queue.
type Port struct {
	// Rate is in bytes a second, and Queue in bytes.
	Rate, Queue int

	mu               sync.Mutex
	idle             time.Time // when the queue will be empty
	offered, dropped int
}

// Fault sends the datagrams for which through is true through p, and passes the others.
func (p *Port) Fault(through func(from, to netip.Addr) bool) Fault {
	return func(from, to netip.Addr, datagram []byte) []time.Duration {
		if !through(from, to) {
			return Pass
		}
		delay, fits := p.enqueue(headerBytes + len(datagram))
		if !fits {
			return nil
		}
		return []time.Duration{delay + Latency}
	}
}

// Dropped returns the share of the packets that p has dropped.
func (p *Port) Dropped() float64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return float64(p.dropped) / float64(p.offered)
}

// Share returns the part of p's rate that this many bytes take in a period.
func (p *Port) Share(bytes int64, period time.Duration) float64 {
	return float64(bytes) / period.Seconds() / float64(p.Rate)
}

func (p *Port) timeFor(bytes int) time.Duration {
	return time.Duration(bytes) * time.Second / time.Duration(p.Rate)
}

// enqueue returns when a packet of n bytes leaves the port, or would if it fitted.
func (p *Port) enqueue(n int) (delay time.Duration, fits bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delay = max(time.Until(p.idle), 0) + p.timeFor(n)
	p.offered++
	if delay > p.timeFor(p.Queue) {
		p.dropped++
		return delay, false
	}
	p.idle = time.Now().Add(delay)
	return delay, true
}

// Reno sends through p for a period, as TCP with that congestion control and SACK would, in segments of one size.
// It returns the bytes that have arrived.
func (p *Port) Reno(segment int, period time.Duration) (delivered int64) {
	type packet struct {
		answered time.Time // when its ACK, or the one that shows its loss, comes back
		arrives  bool
	}
	var inFlight []packet
	random := rand.New(rand.NewPCG(1, 2))
	window, recovering := 10.0, 0 // the packets that were in flight at the last decrease
	for end := time.Now().Add(period); time.Now().Before(end); {
		for len(inFlight) < int(window) {
			delay, fits := p.enqueue(headerBytes + segment)
			jitter := time.Duration(random.Int64N(int64(p.timeFor(segment)))) // or flows would fall into step
			inFlight = append(inFlight, packet{time.Now().Add(delay + 2*Latency + jitter), fits})
		}
		oldest := inFlight[0]
		inFlight = inFlight[1:]
		time.Sleep(time.Until(oldest.answered))
		recovering--
		switch {
		case oldest.arrives:
			delivered += int64(segment)
			window += 1 / window
		case recovering < 0:
			window, recovering = max(window/2, 2), len(inFlight)
		}
	}
	return delivered
}
