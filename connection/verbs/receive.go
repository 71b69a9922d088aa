//go:build verbs

package verbs

import (
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
	"github.com/srpinit/srpinit/internal/aio"
)

// This file is how the reader and the drivers take a link's completions, in batches.

// inbox is the slots that messages arrive in.
type inbox struct {
	memory *rdma.Memory
	// next is the offset of the oldest message that has not been handled, and lengths has those that have been polled.
	next    int
	lengths []uint32
}

func (in *inbox) open(qp *rdma.QueuePair, slots int) (err error) {
	in.memory, err = qp.Register(slots*receiveSize, rdma.Receiving)
	qp.SetReceiveSlots(slots, receiveSize)
	return err
}

func (in *inbox) take() []byte {
	length := min(int(in.lengths[0]), receiveSize)
	message := in.memory.Bytes[in.next:][:length:length]
	in.lengths = in.lengths[1:]
	in.next = (in.next + receiveSize) % len(in.memory.Bytes)
	return message
}

// Receive sets the handler. While there is none, messages wait in their slots.
func (l *link) Receive(handler func([]byte)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		l.handler = handler
		l.events.Wake()
	}
}

// read is the reader. It sleeps on the completion channel.
func (l *link) read() {
	drain := func() bool {
		for handled := l.poll(rdma.TakeEvents); handled > 1; { // under load, more come without an event
			handled = l.poll(0)
		}
		l.Flush()
		return false
	}
	for errors.Is(l.events.Until(drain), rdma.ErrWoken) {
		l.events.SetDeadline(time.Time{})
	}
}

// Poll handles one batch for a driver. Flush must follow.
func (l *link) Poll() { l.poll(rdma.TakeEvents) }

// Flush asks for an event. It also handles the messages that came too early for one.
func (l *link) Flush() {
	for full := true; full; {
		full = l.poll(rdma.ArmReceives) == rdma.MaxBatch
	}
}

func (l *link) Port() aio.Port { return l.handoff }

// poll handles one batch of completions, and then posts all that its callbacks have queued.
// It returns the count of messages.
func (l *link) poll(flags rdma.PollFlags) (handled int) {
	l.polling.Lock()
	defer l.polling.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return 0
	}
	if l.handler != nil && len(l.inbox.lengths) == 0 {
		flags |= rdma.Receives
	}
	l.holds++
	lengths, failure := l.completeLocked(flags)
	if flags&rdma.Receives != 0 {
		l.inbox.lengths = lengths
	}
	for ; len(l.inbox.lengths) > 0 && l.handler != nil && l.err == nil; handled++ {
		l.deliverLocked()
	}
	if failure != nil {
		l.abortLocked(failure)
	}
	l.offerRoomLocked()
	l.holds--
	l.postUnlessHeldLocked()
	return handled
}

// deliverLocked passes the oldest message to the handler, releasing mu meanwhile.
func (l *link) deliverLocked() {
	handler, message := l.handler, l.inbox.take()
	l.mu.Unlock()
	handler(message)
	l.mu.Lock()
	l.qp.Recycle()
}

// completeLocked polls the queues, and frees what the completed ops have held.
func (l *link) completeLocked(flags rdma.PollFlags) (lengths []uint32, failure error) {
	if len(l.outbox.backlog) > 0 {
		flags |= rdma.ArmSends
	}
	lengths, err := l.qp.Poll(flags)
	if err != nil {
		return lengths, l.explainFailure(err)
	}
	completed := l.qp.Completed()
	l.buffers.retire(completed)
	l.outbox.retire(completed)
	l.sendBacklogLocked()
	return lengths, nil
}

func (l *link) explainFailure(err error) error {
	switch {
	case errors.Is(err, rdma.RetryExceeded):
		return fmt.Errorf("%w from %v: the adapter has given up retransmitting", connection.ErrTimeout, l.peer)
	case errors.Is(err, rdma.Flushed) && l.isIWARP:
		return connection.ErrDisconnected
	case errors.Is(err, rdma.Flushed):
		return errors.New("the adapter has ended the connection, as it does when the peer breaks the limits of a key")
	}
	return fmt.Errorf("the adapter has ended the connection: %w", err)
}
