package mad

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// Limits protects a server that many nodes share.
type Limits struct {
	// Outstanding is how many transactions run at once. The others wait in order of arrival.
	Outstanding int
	// Timeout is how long one may take to be answered, with its time in that queue. It replaces the limit on
	// attempts. Their waits follow the server's pace and double, so that a slow server gets no more load.
	Timeout time.Duration
}

// lane is a class under Limits.
type lane struct {
	Limits
	slots chan struct{}
	pace  atomic.Int64 // the first wait, as a duration
}

// firstPace is the first wait for a server that has yet to answer. It is our choice.
const firstPace = 500 * time.Millisecond

// Limit applies l to the later transactions of a class. If either field is zero, it removes the limits.
func (e *Engine) Limit(class Class, l Limits) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if l.Outstanding <= 0 || l.Timeout <= 0 {
		delete(e.lanes, class)
	} else if old := e.lanes[class]; old == nil || old.Limits != l {
		e.lanes[class] = &lane{Limits: l, slots: make(chan struct{}, l.Outstanding)}
		e.lanes[class].pace.Store(int64(firstPace))
	}
}

// admit waits for the call's turn, if its class has limits.
func (c *call) admit(ctx context.Context, class Class) (release func(), err error) {
	c.mu.Lock()
	l := c.lanes[class]
	c.mu.Unlock()
	if l == nil {
		return func() {}, nil
	}
	c.lane = l
	c.deadline = time.Now().Add(l.Timeout)
	release = func() { <-l.slots }
	select {
	case l.slots <- struct{}{}:
		return release, nil
	default:
		c.queued.Add(1)
	}
	for expired := time.After(l.Timeout); c.mayTry(1); {
		select {
		case l.slots <- struct{}{}:
			if c.mayTry(1) { // requests that came together expire together, and must not be sent as they do
				return release, nil
			}
			release()
		case <-expired:
		case <-ctx.Done():
			return nil, fmt.Errorf("queued behind %d requests: %w", l.Outstanding, context.Cause(ctx))
		case <-c.done:
			return nil, c.err
		}
	}
	c.timedOut.Add(1)
	return nil, fmt.Errorf("%w within %v, queued behind %d requests", ErrTimeout, l.Timeout, l.Outstanding)
}

// mayTry reports whether the call has an nth attempt.
func (c *call) mayTry(n int) bool {
	if c.lane != nil {
		return c.timed.Load() || time.Now().Before(c.deadline)
	}
	return c.timed.Load() || n <= c.cfg.Attempts
}

// wait returns how long the nth attempt waits for an answer.
func (c *call) wait(n int) time.Duration {
	if c.lane == nil {
		return time.Duration(min(float64(c.cfg.Timeout)*float64(n)*float64(n), float64(c.cfg.MaxTimeout)))
	}
	pace := float64(max(c.lane.pace.Load(), int64(c.cfg.Timeout)))
	doubled := min(math.Ldexp(pace, n-1), max(pace, float64(c.lane.Timeout/8)))
	wait := time.Duration(doubled * (1 + rand.Float64()/4)) // so that nodes do not all retry at once
	if left := time.Until(c.deadline); left > 0 {
		return min(wait, left)
	}
	return wait
}

// learn sets the class's first wait from the time from a request's first attempt to its answer.
func (c *call) learn(latency time.Duration) {
	if c.lane != nil {
		c.lane.pace.Store(int64(min(2*latency, c.lane.Timeout/4)))
	}
}
