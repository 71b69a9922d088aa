package roce

import (
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/roce/internal/rc"
	"github.com/srpinit/srpinit/connection/roce/internal/udp"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// This file is how the reader, drivers, callers and the timer take turns to move a queue pair's packets.

var errFault = errors.New("the data to send cannot be read: it is in a mapped file that was cut short or has failed")

// deliver runs one packet and its callbacks, and reports whether it is the first of its batch.
// A message is handled before the next packet, so a key that it revokes is good for nothing more.
func (q *queuePair) deliver(now time.Time, p *ib.Packet, congested bool) (first bool) {
	q.mu.Lock()
	first = !q.inBatch
	if first {
		q.inBatch = true
		q.holds++
	}
	if congested {
		q.machine.Congested(now, p)
	}
	message, ok := q.machine.Receive(now, p)
	if ok {
		q.late.received()
	}
	handler := q.handler
	q.completeLocked()
	q.mu.Unlock()
	if ok {
		handler(message)
	}
	return first
}

// endBatch sends what the batch has caused.
// It reports whether that was a request, or an acknowledgement that it has kept.
func (q *queuePair) endBatch(now time.Time, keepAck bool) (requested, owes bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.inBatch = false
	q.holds--
	q.withholdAckLocked(now, keepAck)
	if keepAck && q.machine.AckMayWait() {
		q.settleLocked()
		return false, true
	}
	requested = q.machine.Requesting()
	q.sendLocked()
	return requested, false
}

func (q *queuePair) flush() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sendLocked()
}

// Hold keeps new requests from being sent until Release, so that they leave as one batch.
func (q *queuePair) Hold() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.holds++
}

// Release ends a Hold. It sends even if another driver still holds, or two that take turns could keep everything back.
func (q *queuePair) Release() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.holds--
	q.sendLocked()
}

func (q *queuePair) Port() aio.Port { return q.e.port }

// completeLocked runs the callbacks of finished operations, releasing mu around each.
func (q *queuePair) completeLocked() {
	for c, ok := q.machine.Completed(); ok; c, ok = q.machine.Completed() {
		q.mu.Unlock()
		c.Done(c.Err)
		q.mu.Lock()
	}
}

// sendAndUnlock sends, unless a holder is about to.
func (q *queuePair) sendAndUnlock() {
	defer q.mu.Unlock()
	if q.holds == 0 {
		q.sendLocked()
	}
}

// sendLocked transmits all that the machine has, unless another goroutine is doing that. It leaves what the reader
// adds meanwhile to the reader, so that no caller is kept sending for others.
func (q *queuePair) sendLocked() {
	if q.sending {
		return
	}
	q.sending = true
	for q.sending {
		q.machine.ActivePeerQPs = int(q.activePeerQPs.Load())
		q.sending = q.machine.Pending() && q.sendBatchLocked() && !q.inBatch
	}
	q.settleLocked()
}

// settleLocked brings the timer, the counters and done up to date with the machine.
func (q *queuePair) settleLocked() {
	q.setActiveLocked(!q.machine.Deadline().IsZero())
	due := q.deadlineLocked()
	if q.watchers > 0 && !due.IsZero() {
		due = due.Add(stuckTime)
	}
	if !due.IsZero() && (q.armed.IsZero() || due.Before(q.armed)) {
		q.armed = due // a deadline that moves later is noticed when the timer fires
		q.timer.Reset(time.Until(due))
	}
	if stats := q.machine.Stats; stats != (rc.Stats{}) {
		q.machine.Stats = rc.Stats{}
		q.e.dropped.Add(stats.Ignored)
		q.e.retransmitted.Add(stats.Retransmitted)
	}
	q.noteGapLocked()
	q.noteEndLocked()
}

// sendBatchLocked sends one batch, releasing mu around the system call. It reports whether there was one.
func (q *queuePair) sendBatchLocked() bool {
	now, p := time.Now(), &q.packet
	q.restoreAckLocked(now)
	if !q.machine.Next(now, p) {
		return false
	}
	flow := q.from.Flow
	batch := udp.NewBatch(flow)
	if !q.fillLocked(now, batch) {
		batch.Release()
		q.machine.Fail(errFault)
		return false
	}
	q.mu.Unlock()
	err := flow.Write(q.peer, batch)
	batch.Release()
	q.mu.Lock()
	// A link that is down may come back, so most errors count as loss. EMSGSIZE is permanent.
	q.sendErr = err
	if errors.Is(err, unix.EMSGSIZE) {
		q.machine.Fail(fmt.Errorf("the route to %v no longer carries the agreed path MTU: %w", q.peer.Addr(), err))
	}
	return true
}

// fillLocked encodes q.packet and as many more as fit. It reports false if a payload could not be read.
func (q *queuePair) fillLocked(now time.Time, batch *udp.Batch) (ok bool) {
	p := &q.packet
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		p.Payload = nil
		switch cause := recover(); cause.(type) {
		case nil, interface{ Addr() uintptr }:
		default:
			panic(cause)
		}
	}()
	for more := true; more; more = batch.Fits(ib.MaxPacketLen) && q.machine.Next(now, p) {
		p.PKey = q.pkey
		q.from.encode(batch, &q.icrc, q.peer, p)
	}
	return true
}

// setActiveLocked counts q in activePeerQPs while it has packets in flight.
func (q *queuePair) setActiveLocked(inFlight bool) {
	switch {
	case inFlight == q.active:
	case inFlight:
		q.activePeerQPs.Add(1)
	default:
		q.activePeerQPs.Add(-1)
	}
	q.active = inFlight
}

func (q *queuePair) noteEndLocked() {
	if q.machine.Err() != nil && !q.ended {
		q.setActiveLocked(false)
		q.noteWindowsLocked()
		q.ended = true
		close(q.done)
	}
}

// expire handles the retransmission timer.
// It first reads what has come, as a reader that is behind looks just like a loss.
func (q *queuePair) expire() {
	q.mu.Lock()
	if due := q.machine.Deadline(); !due.IsZero() && !time.Now().Before(due) {
		q.mu.Unlock()
		q.e.reader.catchUp()
		q.mu.Lock()
		if q.machine.Deadline().Equal(due) {
			q.machine.Expire(time.Now())
		}
	}
	q.restoreAckLocked(time.Now())
	q.armed = time.Time{}
	q.sendAndUnlock()
}

// run serves the timer, and cleans up when the queue pair has ended.
func (q *queuePair) run() {
	for {
		select {
		case <-q.timer.C:
			q.expire()
		case <-q.done:
			q.timer.Stop()
			q.e.forget(q)
			q.mu.Lock()
			own := q.from
			q.from = q.e.shared() // for a last NAK
			q.completeLocked()
			q.mu.Unlock()
			if own.addr != q.e.local {
				_ = own.Close() // a UDP socket has nothing to flush
			}
			return
		}
	}
}
