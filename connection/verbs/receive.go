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
		l.Poll()
		for l.busy.Load() {
			l.poll(0)
		}
		l.Flush()
		return false
	}
	for errors.Is(l.events.Until(drain), rdma.ErrWoken) {
		l.events.SetDeadline(time.Time{})
	}
}

// Poll handles one batch after an event. Flush must follow.
// Under load it does not ask for the next event yet, since more messages will come before Flush.
func (l *link) Poll() {
	if l.busy.Load() {
		l.poll(rdma.TakeEvents)
	} else {
		l.poll(rdma.TakeEvents | rdma.ArmReceives)
	}
}

// Flush asks for an event, unless Poll has. It also handles the messages that came too early for one.
func (l *link) Flush() {
	for !l.settled.Load() {
		l.poll(rdma.ArmReceives)
	}
}

func (l *link) Port() aio.Port { return l.handoff }

// poll handles one batch of completions, and then posts all that its callbacks have queued.
func (l *link) poll(flags rdma.PollFlags) {
	l.polling.Lock()
	defer l.polling.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		l.busy.Store(false)
		l.settled.Store(true)
		return
	}
	if l.handler != nil && len(l.inbox.lengths) == 0 {
		flags |= rdma.Receives
	}
	l.holds++
	lengths, failure := l.completeLocked(flags)
	if flags&rdma.Receives != 0 {
		l.inbox.lengths = lengths
	}
	emptied := flags&rdma.Receives != 0 && len(lengths) < rdma.MaxBatch
	l.settled.Store(flags&rdma.ArmReceives != 0 && emptied || l.handler == nil)
	l.busy.Store(len(lengths) > 1)
	for len(l.inbox.lengths) > 0 && l.handler != nil && l.err == nil {
		l.deliverLocked()
	}
	if failure != nil {
		l.abortLocked(failure)
	}
	l.offerRoomLocked()
	l.holds--
	l.postUnlessHeldLocked()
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
		return errors.New("the adapter has ended the connection: it cannot send, or the peer has misused a key")
	}
	return fmt.Errorf("the adapter has ended the connection: %w", err)
}
