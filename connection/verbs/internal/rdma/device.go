//go:build verbs

package rdma

/*
#include <rdma/rdma_cma.h>
#include "queue.h"
*/
import "C"

import (
	"errors"
	"path"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Device is an open adapter. All IDs on it have an equal one, which is valid while any of them is open.
type Device struct{ context *C.struct_ibv_context }

// Port is one port of a device.
type Port struct {
	Device
	number C.uint8_t
}

// Port returns the port that the ID is bound to, once its address has been resolved.
func (id *ID) Port() Port { return Port{Device{id.id.verbs}, id.id.port_num} }

// IsIWARP reports whether the adapter runs RDMA over TCP.
func (d Device) IsIWARP() bool { return d.context.device.transport_type == C.IBV_TRANSPORT_IWARP }

// IsLeaving reports whether the kernel has begun to remove the adapter. A driver that cannot revoke a program's
// access, such as soft RoCE, may say so only by deleting its entry in sysfs. It then waits for the program.
func (d Device) IsLeaving() bool {
	entry := C.GoString(&d.context.device.dev_path[0])
	return errors.Is(unix.Access(entry, unix.F_OK), unix.ENOENT) && unix.Access(path.Dir(entry), unix.F_OK) == nil
}

// Abilities is what an adapter can do.
type Abilities struct {
	// Windows says that it claims to have memory windows of type 2.
	Windows bool
	// Reads is how many RDMA READs a queue pair can serve at once.
	Reads int
}

// Abilities asks the adapter.
func (d Device) Abilities() (Abilities, error) {
	var attr C.struct_ibv_device_attr
	if err := result("ibv_query_device", C.ibv_query_device(d.context, &attr)); err != nil {
		return Abilities{}, err
	}
	const type2 = C.IBV_DEVICE_MEM_WINDOW_TYPE_2A | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B
	return Abilities{Windows: attr.device_cap_flags&type2 != 0, Reads: int(attr.max_qp_rd_atom)}, nil
}

// PortState is what a connection needs of its port. The LID is zero on Ethernet.
type PortState struct {
	Active bool
	LID    ib.LID
}

// State asks the adapter.
func (p Port) State() (PortState, error) {
	var attr C.struct_ibv_port_attr
	if err := result("ibv_query_port", C.query_port(p.context, p.number, &attr)); err != nil {
		return PortState{}, err
	}
	return PortState{Active: attr.state >= C.IBV_PORT_ACTIVE, LID: ib.LID(attr.lid)}, nil
}

// Events is an adapter's asynchronous events. A process has one queue of them, which also holds old ones.
type Events struct {
	*Waiter
	device Device
}

// Events returns the adapter's events, which the caller must close while the device is valid.
func (d Device) Events() (*Events, error) {
	w, err := NewWaiter(int(d.context.async_fd))
	return &Events{w, d}, err
}

// Next waits for an event, and drops it. It fails when the adapter has failed, or e has been closed.
func (e *Events) Next() error {
	var failed error
	err := e.Until(func() bool {
		var event C.struct_ibv_async_event
		code, errno := C.ibv_get_async_event(e.device.context, &event)
		switch {
		case code == 0:
			C.ibv_ack_async_event(&event)
		case errors.Is(errno, unix.EAGAIN):
			return false
		default:
			failed = failure("ibv_get_async_event", errno)
		}
		return true
	})
	return errors.Join(err, failed)
}
