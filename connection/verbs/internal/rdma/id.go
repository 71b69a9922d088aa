//go:build verbs

package rdma

/*
#cgo LDFLAGS: -lrdmacm -libverbs
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

static struct rdma_conn_param *event_param(struct rdma_cm_event *event) { return &event->param.conn; }
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"math"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// ID is one end of a connection in the kernel's connection manager, with a queue of events of its own.
type ID struct {
	*Waiter
	channel *C.struct_rdma_event_channel
	id      *C.struct_rdma_cm_id
}

// prepareLibrary must come before the first use of libibverbs. A program that has used it has made its own choices.
var prepareLibrary = sync.OnceFunc(func() {
	// Without this, the library keeps the descriptors and the memory of an adapter that has been removed.
	_ = os.Setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1") // the name is valid
	// Without this, an older kernel lets a child process take the adapter's pages.
	C.ibv_fork_init()
})

// NewID returns an ID for addresses from [IBAddress] if byGID is set, and otherwise from [IPAddress].
func NewID(byGID bool) (*ID, error) {
	prepareLibrary()
	channel, err := C.rdma_create_event_channel()
	if channel == nil {
		return nil, failure("rdma_create_event_channel", err)
	}
	id := &ID{channel: channel}
	var space C.enum_rdma_port_space = C.RDMA_PS_TCP
	if byGID {
		space = C.RDMA_PS_IB
	}
	var created *C.struct_rdma_cm_id
	code, err := C.rdma_create_id(channel, &created, nil, space)
	if code != 0 {
		id.Close()
		return nil, failure("rdma_create_id", err)
	}
	id.id = created
	id.Waiter, err = NewWaiter(int(channel.fd))
	if err != nil {
		id.Close()
		return nil, err
	}
	return id, nil
}

// Close also cancels a handshake or a disconnection that is under way. The queue pair must be closed first.
func (id *ID) Close() {
	if id.Waiter != nil {
		_ = id.Waiter.Close() // nothing is written through it
	}
	if id.id != nil {
		C.rdma_destroy_id(id.id)
	}
	C.rdma_destroy_event_channel(id.channel)
}

// Address is a socket address as librdmacm takes it.
type Address struct{ raw C.struct_sockaddr_storage }

// IPAddress returns an address for RDMA CM. zone is the index of a link-local address's interface.
func IPAddress(gid ib.GID, port uint16, zone int) *Address {
	a := new(Address)
	if [12]byte(gid[:]) == [12]byte{10: 0xff, 11: 0xff} {
		v4 := unix.RawSockaddrInet4{Family: unix.AF_INET, Port: bigEndian16(port), Addr: [4]byte(gid[12:])}
		*(*unix.RawSockaddrInet4)(unsafe.Pointer(&a.raw)) = v4
	} else {
		v6 := unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: bigEndian16(port), Addr: gid, Scope_id: uint32(zone)}
		*(*unix.RawSockaddrInet6)(unsafe.Pointer(&a.raw)) = v6
	}
	return a
}

// IBAddress returns an address for IB CM. A local one has the service ID 0.
func IBAddress(gid ib.GID, pkey ib.PKey, service ib.ServiceID) *Address {
	a := new(Address)
	raw := (*C.struct_sockaddr_ib)(unsafe.Pointer(&a.raw))
	raw.sib_family = unix.AF_IB
	raw.sib_pkey = C.__be16(bigEndian16(uint16(pkey)))
	*(*ib.GID)(unsafe.Pointer(&raw.sib_addr)) = gid
	if service != 0 {
		binary.BigEndian.PutUint64((*[8]byte)(unsafe.Pointer(&raw.sib_sid))[:], uint64(service))
		raw.sib_sid_mask = math.MaxUint64
	}
	return a
}

func bigEndian16(n uint16) uint16 { return binary.NativeEndian.Uint16([]byte{byte(n >> 8), byte(n)}) }

func (a *Address) pointer() *C.struct_sockaddr { return (*C.struct_sockaddr)(unsafe.Pointer(&a.raw)) }

// ResolveAddress binds the ID to the local port. [AddressResolved] follows.
func (id *ID) ResolveAddress(local, peer *Address, timeout time.Duration) error {
	code, err := C.rdma_resolve_addr(id.id, local.pointer(), peer.pointer(), C.int(timeout.Milliseconds()))
	if code != 0 {
		return failure("rdma_resolve_addr", err)
	}
	return nil
}

// ResolveRoute finds the path, which on InfiniBand is a query to the subnet manager. [RouteResolved] follows.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	code, err := C.rdma_resolve_route(id.id, C.int(timeout.Milliseconds()))
	if code != 0 {
		return failure("rdma_resolve_route", err)
	}
	return nil
}

// SetACKTimeout sets the retransmission timer. Linux has the option from 5.1 on.
func (id *ID) SetACKTimeout(timeout ib.Timeout) error {
	value := C.uint8_t(timeout)
	code, err := C.rdma_set_option(id.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_ACK_TIMEOUT, unsafe.Pointer(&value), 1)
	if code != 0 {
		return failure("rdma_set_option", err)
	}
	return nil
}

// Connect starts the handshake for the ID's queue pair, which then serves that many RDMA READs at once.
// [Established] follows.
func (id *ID) Connect(private []byte, reads, retries uint8) error {
	data := C.CBytes(private)
	defer C.free(data)
	param := C.struct_rdma_conn_param{
		private_data: data, private_data_len: C.uint8_t(len(private)),
		responder_resources: C.uint8_t(reads), initiator_depth: 1,
		flow_control: 1, retry_count: C.uint8_t(retries), rnr_retry_count: C.uint8_t(retries),
	}
	code, err := C.rdma_connect(id.id, &param)
	if code != 0 {
		return failure("rdma_connect", err)
	}
	return nil
}

// Disconnect asks the peer to disconnect, or confirms its request. [Disconnected] follows a request.
func (id *ID) Disconnect() error {
	code, err := C.rdma_disconnect(id.id)
	if code != 0 {
		return failure("rdma_disconnect", err)
	}
	return nil
}

// EventKind is what has happened to an ID.
type EventKind C.enum_rdma_cm_event_type

// The kinds that a caller can get, and must tell apart.
const (
	AddressResolved EventKind = C.RDMA_CM_EVENT_ADDR_RESOLVED
	AddressError    EventKind = C.RDMA_CM_EVENT_ADDR_ERROR
	RouteResolved   EventKind = C.RDMA_CM_EVENT_ROUTE_RESOLVED
	RouteError      EventKind = C.RDMA_CM_EVENT_ROUTE_ERROR
	Unreachable     EventKind = C.RDMA_CM_EVENT_UNREACHABLE
	Rejected        EventKind = C.RDMA_CM_EVENT_REJECTED
	Established     EventKind = C.RDMA_CM_EVENT_ESTABLISHED
	Disconnected    EventKind = C.RDMA_CM_EVENT_DISCONNECTED
	DeviceRemoved   EventKind = C.RDMA_CM_EVENT_DEVICE_REMOVAL
	AddressChanged  EventKind = C.RDMA_CM_EVENT_ADDR_CHANGE
)

func (k EventKind) String() string { return C.GoString(C.rdma_event_str(uint32(k))) }

// Event is an event of the connection manager.
type Event struct {
	Kind EventKind
	// Errno says why a step has failed. Reason replaces it in a REJ.
	Errno   unix.Errno
	Reason  ib.RejectReason
	Private []byte
}

// NextEvent waits for an event, or fails with [ErrWoken].
func (id *ID) NextEvent() (Event, error) {
	var raw *C.struct_rdma_cm_event
	var code C.int
	var errno error
	err := id.Until(func() bool {
		code, errno = C.rdma_get_cm_event(id.channel, &raw)
		return code == 0 || !errors.Is(errno, unix.EAGAIN)
	})
	if err != nil {
		return Event{}, err
	}
	if code != 0 {
		return Event{}, failure("rdma_get_cm_event", errno)
	}
	defer C.rdma_ack_cm_event(raw)
	e := Event{
		Kind: EventKind(raw.event), Errno: unix.Errno(max(-raw.status, 0)), Reason: ib.RejectReason(max(raw.status, 0)),
	}
	if param := C.event_param(raw); param.private_data != nil {
		e.Private = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	return e, nil
}

// ForgetRemovedDevices has librdmacm close the adapters that have gone. The removal of a software adapter waits for
// that. It also opens all others, and gives up for good any that it cannot open. So it is only for a removal.
func ForgetRemovedDevices() {
	if list := C.rdma_get_devices(nil); list != nil {
		C.rdma_free_devices(list)
	}
}
