//go:build verbs

package rdma

/*
#cgo nocallback queue_post
#cgo nocallback queue_poll
#include "queue.h"
*/
import "C"

import (
	"unsafe"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// MaxBatch is the most work requests or messages that one call of C handles.
const MaxBatch = C.MAX_BATCH

// Sequence numbers the ops of a queue pair, from 1. They complete in that order.
type Sequence uint64

// Batched returns how many ops wait for [QueuePair.Post]. One may be added only while that is below [MaxBatch].
func (q *QueuePair) Batched() int { return q.ops }

func (q *QueuePair) add(op C.struct_op) Sequence {
	q.q.ops[q.ops] = op
	q.ops++
	return Sequence(q.q.posted) + Sequence(q.ops)
}

// Send adds an op that sends a piece of the [Sending] memory.
func (q *QueuePair) Send(addr uint64, length int) Sequence {
	return q.add(C.struct_op{kind: C.OP_SEND, addr: C.uint64_t(addr), length: C.uint32_t(length)})
}

// Bind adds an op that opens a piece of the [Windowed] memory to the peer. It gives w its next key.
func (q *QueuePair) Bind(w *Window, addr uint64, length int, write bool) Sequence {
	const own = 0xff // the adapter chooses the other bits
	w.Key = w.Key&^own | (w.Key+1)&own
	var access C.uint32_t = C.IBV_ACCESS_REMOTE_READ
	if write {
		access = C.IBV_ACCESS_REMOTE_WRITE
	}
	return q.add(C.struct_op{
		kind: C.OP_BIND, window: w.mw, key: C.uint32_t(w.Key), access: access,
		addr: C.uint64_t(addr), length: C.uint32_t(length),
	})
}

// Invalidate adds an op that closes a window.
func (q *QueuePair) Invalidate(key ib.RKey) Sequence {
	return q.add(C.struct_op{kind: C.OP_INVALIDATE, key: C.uint32_t(key)})
}

// SetReceiveSlots divides the [Receiving] memory. Messages arrive in its slots in turn, from the first on.
func (q *QueuePair) SetReceiveSlots(count, size int) {
	q.q.receive_slots, q.q.receive_size = C.uint32_t(count), C.uint32_t(size)
	q.receives = count
}

// Recycle says that the oldest message has been read, so that Post can offer its slot again.
func (q *QueuePair) Recycle() { q.receives++ }

// Post hands the free receive slots and then the ops to the adapter.
func (q *QueuePair) Post() error {
	for q.ops > 0 || q.receives > 0 {
		receives, ops := min(q.receives, MaxBatch), 0
		q.receives -= receives
		if q.receives == 0 {
			ops, q.ops = q.ops, 0
		}
		if err := result("post a work request", C.queue_post(q.q, C.int(receives), C.int(ops))); err != nil {
			return err
		}
	}
	return nil
}

// PollFlags is what [QueuePair.Poll] does before it looks for completed ops, in this order.
type PollFlags int

// The flags.
const (
	// TakeEvents empties [QueuePair.EventFD], which disarms the queues that had an event.
	TakeEvents PollFlags = C.TAKE_EVENTS
	// ArmReceives and ArmSends ask for an event when the next message arrives, or the next batch completes.
	ArmReceives PollFlags = C.ARM_RECEIVES
	ArmSends    PollFlags = C.ARM_SENDS
	// Receives looks for messages.
	Receives PollFlags = C.POLL_RECEIVES
)

// Poll returns the lengths of new messages, which are valid until the next Poll for [Receives].
// They have arrived before any error. A work request's failure is a [Status].
func (q *QueuePair) Poll(flags PollFlags) (lengths []uint32, err error) {
	n := C.queue_poll(q.q, C.int(flags))
	if n < 0 {
		return nil, result("poll for completions", n)
	}
	if q.q.status != C.IBV_WC_SUCCESS {
		err = Status(q.q.status)
	}
	return unsafe.Slice((*uint32)(&q.q.lengths[0]), n), err
}

// Completed returns the last op that Poll has seen complete.
func (q *QueuePair) Completed() Sequence { return Sequence(q.q.completed) }

// Idle reports whether Poll has seen all that was posted complete.
func (q *QueuePair) Idle() bool { return q.q.completed == q.q.posted }

// Status is how a work request has failed.
type Status C.enum_ibv_wc_status

// Some of the failures.
const (
	// Flushed says only that the queue pair had failed before.
	Flushed       Status = C.IBV_WC_WR_FLUSH_ERR
	RetryExceeded Status = C.IBV_WC_RETRY_EXC_ERR
)

func (s Status) Error() string { return C.GoString(C.ibv_wc_status_str(uint32(s))) }
