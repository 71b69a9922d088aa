//go:build verbs

package rdma

/*
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include "queue.h"
*/
import "C"

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// maxInline is the size of a command with one buffer. An adapter can take that much with the work request.
const maxInline = 64

// QueuePair is a reliable connection's queues, with a protection domain and memory of its own.
// It is not safe for concurrent use.
type QueuePair struct {
	id      *ID
	pd      *C.struct_ibv_pd
	q       *C.struct_queue
	memory  []*Memory
	windows []*C.struct_ibv_mw
	// ops counts those that are ready to be posted, and receives the slots.
	ops, receives int
}

// NewQueuePair makes the queue pair of an ID, with room for that many work requests in each direction.
func NewQueuePair(id *ID, ops, receives int) (*QueuePair, error) {
	q := &QueuePair{id: id, q: (*C.struct_queue)(C.calloc(1, C.sizeof_struct_queue))}
	if q.q == nil {
		return nil, failure("calloc", unix.ENOMEM)
	}
	if err := q.create(ops, receives); err != nil {
		q.Close()
		return nil, err
	}
	return q, nil
}

func (q *QueuePair) create(ops, receives int) (err error) {
	context := q.id.id.verbs
	q.pd, err = C.ibv_alloc_pd(context)
	if q.pd == nil {
		return failure("ibv_alloc_pd", err)
	}
	q.q.events, err = C.ibv_create_comp_channel(context)
	if q.q.events == nil {
		return failure("ibv_create_comp_channel", err)
	}
	if err := unix.SetNonblock(q.EventFD(), true); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	vector := q.q.events.fd % max(context.num_comp_vectors, 1) // so that connections use different interrupts
	q.q.send_cq, err = C.ibv_create_cq(context, C.int(ops), nil, q.q.events, vector)
	if q.q.send_cq == nil {
		return failure("ibv_create_cq", err)
	}
	q.q.receive_cq, err = C.ibv_create_cq(context, C.int(receives), nil, q.q.events, vector)
	if q.q.receive_cq == nil {
		return failure("ibv_create_cq", err)
	}
	for _, inline := range []C.uint32_t{maxInline, 0} { // no call says how much an adapter takes
		attr := C.struct_ibv_qp_init_attr{
			qp_type: C.IBV_QPT_RC, send_cq: q.q.send_cq, recv_cq: q.q.receive_cq,
			cap: C.struct_ibv_qp_cap{
				max_send_wr: C.uint32_t(ops), max_recv_wr: C.uint32_t(receives),
				max_send_sge: 1, max_recv_sge: 1, max_inline_data: inline,
			},
		}
		var code C.int
		code, err = C.rdma_create_qp(q.id.id, q.pd, &attr)
		if code == 0 {
			q.q.qp, q.q.max_inline = q.id.id.qp, inline
			return nil
		}
	}
	return failure("rdma_create_qp", err)
}

// EventFD returns the descriptor that is readable while an armed queue has an event.
func (q *QueuePair) EventFD() int { return int(q.q.events.fd) }

// Stop makes the adapter send nothing more, and refuse the peer's requests. It fails only if the adapter has.
func (q *QueuePair) Stop() {
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}
	C.ibv_modify_qp(q.q.qp, &attr, C.IBV_QP_STATE)
}

// Close destroys the queue pair, and unmaps its memory. In this order, no call has a reason to fail.
func (q *QueuePair) Close() {
	for _, w := range q.windows { // one that is bound holds the queue pair and the memory
		C.ibv_dealloc_mw(w)
	}
	if q.q.qp != nil {
		C.rdma_destroy_qp(q.id.id)
	}
	for _, m := range q.memory {
		C.ibv_dereg_mr(m.mr)
		_ = unix.Munmap(m.Bytes)
	}
	for _, cq := range []*C.struct_ibv_cq{q.q.send_cq, q.q.receive_cq} {
		if cq != nil {
			C.ibv_destroy_cq(cq)
		}
	}
	if q.q.events != nil {
		C.ibv_destroy_comp_channel(q.q.events)
	}
	if q.pd != nil {
		C.ibv_dealloc_pd(q.pd)
	}
	C.free(unsafe.Pointer(q.q))
	*q = QueuePair{}
}

// Use is what registered memory is for.
type Use int

// The uses. A queue pair has at most one memory for each.
const (
	Sending Use = iota
	Receiving
	// Windowed is closed to the peer, but for the windows that are bound to it.
	Windowed
	// PeerReads and PeerWrites are open to the peer in that direction, under [Memory.Key].
	PeerReads
	PeerWrites
)

var accessFlags = [...]C.uint{
	Receiving:  C.IBV_ACCESS_LOCAL_WRITE,
	Windowed:   C.IBV_ACCESS_LOCAL_WRITE | C.IBV_ACCESS_MW_BIND,
	PeerReads:  C.IBV_ACCESS_REMOTE_READ,
	PeerWrites: C.IBV_ACCESS_LOCAL_WRITE | C.IBV_ACCESS_REMOTE_WRITE,
}

// Memory is pinned memory outside Go's heap. It is valid until its queue pair is closed.
type Memory struct {
	Bytes []byte
	mr    *C.struct_ibv_mr
}

// Addr returns the address by which the adapter and the peer know a byte.
func (m *Memory) Addr(offset int) uint64 { return uint64(uintptr(m.mr.addr)) + uint64(offset) }

// Key returns the peer's key.
func (m *Memory) Key() ib.RKey { return ib.RKey(m.mr.rkey) }

// Register maps and pins zeroed memory. It fails with ENOMEM if that would exceed the memlock limit.
func (q *QueuePair) Register(size int, use Use) (*Memory, error) {
	mapped, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	mr, err := C.register_memory(q.pd, unsafe.Pointer(&mapped[0]), C.size_t(size), accessFlags[use])
	if mr == nil {
		_ = unix.Munmap(mapped) // the registration's failure is the one to report
		return nil, failure("ibv_reg_mr", err)
	}
	m := &Memory{mapped, mr}
	q.memory = append(q.memory, m)
	switch use {
	case Sending:
		q.q.send_mr = mr
	case Receiving:
		q.q.receive_mr = mr
	case Windowed:
		q.q.data = mr
	default:
	}
	return m, nil
}

// Window is a memory window of type 2. It is valid until its queue pair is closed.
type Window struct {
	mw *C.struct_ibv_mw
	// Key is that of its last binding.
	Key ib.RKey
}

// NewWindow returns a window that is not bound.
func (q *QueuePair) NewWindow() (Window, error) {
	mw, err := C.ibv_alloc_mw(q.pd, C.IBV_MW_TYPE_2)
	if mw == nil {
		return Window{}, failure("ibv_alloc_mw", err)
	}
	q.windows = append(q.windows, mw)
	return Window{mw, ib.RKey(mw.rkey)}, nil
}
