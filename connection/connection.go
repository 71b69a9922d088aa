// Package connection sets up reliable RDMA connections with the InfiniBand
// connection manager's handshake, in its IB CM and RDMA CM flavours.
//
// A [Manager] runs the handshake over management datagrams. A [Transport],
// such as package roce, provides the queue pairs that carry the data.
// Package verbs leaves the handshake to the kernel, and is a [Dialer] by itself.
package connection

import (
	"errors"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

type (
	// ServiceID is the 64-bit name of a listener. It prints as 16 hex digits.
	ServiceID = ib.ServiceID
	// PSN is a 24-bit packet sequence number.
	PSN = ib.PSN
	// RKey is the 32-bit key to a registered buffer.
	RKey = ib.RKey
	// RejectReason is the 16-bit reason in a REJ.
	RejectReason = ib.RejectReason
)

// PortService returns the service ID of an RDMA-CM port.
// Dialling or listening on such an ID selects the RDMA CM flavour.
func PortService(port uint16) ServiceID { return ib.PortService(port) }

var (
	// ErrTimeout says that the peer stopped answering, or never began.
	ErrTimeout = errors.New("no answer")
	// ErrDisconnected says that the peer ended the connection.
	ErrDisconnected = errors.New("disconnected by the peer")
	// ErrFull says that a buffer can be registered only when others have been revoked. See [Conn.OnRoom].
	ErrFull = errors.New("the connection's registered memory is in use")
)

// RejectError is a peer's REJ.
type RejectError struct {
	Reason RejectReason
	// Info is the additional reject information, whose meaning depends on Reason.
	Info []byte
	// Private is the service's own explanation, padded with zeroes.
	Private []byte
}

func (e *RejectError) Error() string { return "connection rejected: reason " + e.Reason.String() }

// Access is what a peer may do with a registered buffer.
type Access uint8

// A buffer is open in one direction only.
const (
	RemoteRead Access = 1 + iota
	RemoteWrite
)

// Region is how a peer names a registered buffer, or a part of one.
type Region struct {
	Addr uint64
	Key  RKey
	Len  uint32
}

// Channel is the data path of a connection. It is safe for concurrent use.
//
// Operations are queued, and run in order. Callbacks may run on the transport's
// own goroutine: they may call any method here, but must not block.
type Channel interface {
	// Receive sets the function that gets each message, which is valid only during the call.
	// While there is none, the peer is told to try again later.
	Receive(handler func(message []byte))
	// Send queues head and body as one message, and keeps neither. A later failure ends the channel.
	Send(head, body []byte) error

	// Register opens buf to the peer under a key that was not used recently.
	Register(buf []byte, access Access) (Region, error)
	// Invalidate revokes a key, and returns how many leading bytes the peer is known to have
	// written or read. When it returns, even with an error, the buffer is no longer touched.
	Invalidate(key RKey) (moved int, err error)

	// Write copies buf into the peer's region, and Read the region into buf. Both move len(buf)
	// bytes. Unless they return an error, they hold buf until they have called done exactly once.
	Write(to Region, buf []byte, done func(error)) error
	Read(from Region, buf []byte, done func(error)) error

	// Done is closed when the channel has ended and every key is revoked. Err then says why.
	Done() <-chan struct{}
	Err() error
}

// Params is what the handshake settles for a queue pair.
type Params struct {
	RemoteQPN mad.QPN
	// SendPSN and ReceivePSN are the first sequence numbers in each direction.
	SendPSN, ReceivePSN PSN
	// MTU is the payload of one packet, in bytes.
	MTU int
	// Reads is how many RDMA READs the peer can serve at once.
	Reads int
	// RNRRetries is how often to resend to a peer that is not ready; 7 is for ever.
	RNRRetries int
	// TrafficClass is that of the connection's packets. The active side chooses it for both directions.
	TrafficClass TrafficClass
}

// TrafficClass is IPv6's traffic class or IPv4's type of service: a DSCP times four, plus the two ECN bits.
type TrafficClass uint8

// QueuePair is a Channel as its Manager sees it.
type QueuePair interface {
	Channel
	Number() mad.QPN
	// MTU returns the largest payload that the local end can put in a packet to the peer.
	MTU() int
	// Connect starts the queue pair. It is called at most once.
	Connect(Params) error
	// Stop ends the queue pair with cause, unless it has ended already. It does not block.
	Stop(cause error)
}

// Transport is a local port that can make queue pairs.
type Transport interface {
	GUID() mad.GUID
	GID() mad.GID
	// NewQueuePair returns a queue pair for peer, with a number that is hard to predict.
	NewQueuePair(peer mad.Addr) (QueuePair, error)
}
