package roce

import "time"

// Our choices.
const (
	// ackDelay is well below the least timeout of a peer like us.
	ackDelay = 6 * time.Millisecond
	// minPeerTimeout is the least ACK timeout of another peer that leaves room for that delay and for a late timer.
	minPeerTimeout = 4 * ackDelay
	// maxLateAnswers bounds what the peer has to keep for lack of an ACK.
	maxLateAnswers = 7
)

// lateAck lets one ACK cover several answers, when messages are sent and answered one at a time.
// The peer is idle after such an answer, so it loses nothing by the wait. Both ends save a packet for each command.
type lateAck struct {
	unanswered int       // messages sent, less those received
	answered   bool      // this batch has brought a message
	answers    int       // that wait for the ACK
	due        time.Time // zero if none waits
}

func (l *lateAck) sent() { l.unanswered++ }

func (l *lateAck) received() {
	l.unanswered = max(l.unanswered-1, 0)
	l.answered = true
}

// endBatch reports whether the batch's ACK may wait.
func (l *lateAck) endBatch() bool {
	may := l.answered && l.unanswered == 0 && l.answers < maxLateAnswers
	l.answered = false
	return may
}

func (l *lateAck) withheld(now time.Time) {
	if l.answers == 0 {
		l.due = now.Add(ackDelay)
	}
	l.answers++
}

// ripe reports whether the ACK should leave with what is sent now: if it has waited for half of its time,
// or if the peer gets more than one message, for which it may need all its buffers.
func (l *lateAck) ripe(now time.Time) bool {
	return l.answers > 0 && (l.unanswered > 1 || l.due.Sub(now) <= ackDelay/2)
}

func (l *lateAck) end() { l.answers, l.due = 0, time.Time{} }

// peersCanWait reports whether the ACK timeout that we give our peers is long enough for a late ACK.
func (e *Endpoint) peersCanWait() bool { return e.cfg.CM.ACKTimeout >= minPeerTimeout }

// withholdAckLocked ends a batch, and keeps its ACK back if that is allowed and does no harm.
func (q *queuePair) withholdAckLocked(now time.Time, allowed bool) {
	harmless := q.late.endBatch()
	switch {
	case allowed && harmless && q.e.peersCanWait() && q.machine.AckMayWait():
		q.machine.WithholdAck()
		q.late.withheld(now)
	case q.machine.OwesAck():
		q.late.end()
	}
}

func (q *queuePair) restoreAckLocked(now time.Time) {
	if q.late.ripe(now) {
		q.late.end()
		q.machine.RestoreAck()
	}
}

// deadlineLocked returns when expire is due, or the zero time.
func (q *queuePair) deadlineLocked() time.Time {
	due, ack := q.machine.Deadline(), q.late.due
	if due.IsZero() || !ack.IsZero() && ack.Before(due) {
		return ack
	}
	return due
}
