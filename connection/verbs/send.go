//go:build verbs

package verbs

import (
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
)

// maxBacklog is our choice. It is above the deepest queue, and bounds what a peer that acknowledges nothing can cost.
const maxBacklog = 8192

var errBacklog = errors.New("the peer does not take the messages that wait for it")

// outbox is the slots that messages are sent from, in turn.
type outbox struct {
	memory   *rdma.Memory
	slotSize int
	next     int // the offset of the next slot
	// sending has the op of each slot that is in use, and backlog the messages that wait for a slot.
	sending fifo[rdma.Sequence]
	backlog [][]byte
}

func (out *outbox) open(qp *rdma.QueuePair, slots, size int) (err error) {
	out.memory, err = qp.Register(slots*size, rdma.Sending)
	out.slotSize, out.sending = size, newFIFO[rdma.Sequence](slots)
	return err
}

// send copies a message into the next slot, which must be free.
func (out *outbox) send(qp *rdma.QueuePair, head, body []byte) {
	slot := out.memory.Bytes[out.next:][:out.slotSize]
	copy(slot, head)
	copy(slot[len(head):], body)
	out.sending.push(qp.Send(out.memory.Addr(out.next), len(head)+len(body)))
	out.next = (out.next + out.slotSize) % len(out.memory.Bytes)
}

func (out *outbox) retire(completed rdma.Sequence) {
	for !out.sending.empty() && out.sending.first() <= completed {
		out.sending.pop()
	}
}

func (l *link) Send(head, body []byte) error {
	if length := len(head) + len(body); length > l.cfg.MessageSize {
		return fmt.Errorf("a message of %d bytes exceeds the connection's %d", length, l.cfg.MessageSize)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch out := &l.outbox; {
	case l.err != nil:
	case len(out.backlog) == maxBacklog:
		l.abortLocked(errBacklog)
	case len(out.backlog) > 0 || out.sending.full():
		out.backlog = append(out.backlog, slices.Concat(head, body))
		l.awaitCompletionLocked()
	default:
		l.sendLocked(head, body)
	}
	l.postUnlessHeldLocked()
	return l.err
}

func (l *link) sendLocked(head, body []byte) {
	l.prepareBatchLocked()
	if l.err == nil {
		l.outbox.send(l.qp, head, body)
	}
}

func (l *link) sendBacklogLocked() {
	for out := &l.outbox; l.err == nil && len(out.backlog) > 0 && !out.sending.full(); {
		l.sendLocked(out.backlog[0], nil)
		out.backlog[0] = nil
		out.backlog = out.backlog[1:]
	}
}

// awaitCompletionLocked frees what has completed, and has the next completion wake the poller.
// Normally only messages do that.
func (l *link) awaitCompletionLocked() {
	if _, failure := l.completeLocked(rdma.ArmSends); failure != nil {
		l.abortLocked(failure)
	}
}

// Hold keeps new work from being posted until Release, so that it takes one call.
func (l *link) Hold() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.holds++
}

// Release ends a Hold. It posts even if another driver still holds, or two that take turns could keep everything back.
func (l *link) Release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.holds--
	l.postLocked()
}

// prepareBatchLocked is makeBatchRoomLocked for an op of a command. It may begin a new batch with invalidations.
func (l *link) prepareBatchLocked() {
	if l.err == nil && l.qp.Batched() == 0 && l.invalidationsAreDueLocked() {
		l.invalidateLocked()
	}
	l.makeBatchRoomLocked()
}

// makeBatchRoomLocked lets one more op be added, unless the link ends.
func (l *link) makeBatchRoomLocked() {
	if l.err == nil && l.qp.Batched() == rdma.MaxBatch {
		l.postLocked()
	}
}

func (l *link) postUnlessHeldLocked() {
	if l.holds == 0 {
		l.postLocked()
	}
}

func (l *link) postLocked() {
	if l.err != nil {
		return
	}
	if err := l.qp.Post(); err != nil {
		l.abortLocked(l.explainFailure(err))
	}
}
