// Package mad runs InfiniBand management datagram transactions over a [Port].
//
// An [Engine] matches responses to requests, retries, follows redirects and hands
// unsolicited messages to handlers. It speaks RMPP, so a message may span many datagrams.
package mad

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

type (
	// GUID is a 64-bit name of a node, a port or a controller. It prints as 16 hex digits.
	GUID = ib.GUID
	// GID is a port's 16-byte address. On RoCEv2 it is [netip.Addr.As16].
	GID = ib.GID
	// LID is a port's 16-bit address within an InfiniBand subnet.
	LID = ib.LID
	// QPN is a 24-bit queue pair number.
	QPN = ib.QPN
	// PKey is a 16-bit partition key.
	PKey = ib.PKey
	// Class is a management class.
	Class = ib.Class
	// Method is a management method.
	Method = ib.Method
	// Attribute identifies an attribute within its class.
	Attribute = ib.Attribute
	// TID is a transaction ID.
	TID = ib.TID
	// Status is a response's status word.
	Status = ib.Status
	// RMPPStatus is the reason in an RMPP STOP or ABORT.
	RMPPStatus = ib.RMPPStatus
)

// Addr is a remote management endpoint. A RoCE address needs only GID.
type Addr struct {
	LID LID
	GID GID
	// QPN is queue pair 1 if zero.
	QPN QPN
	// PKey is the default partition if zero.
	PKey PKey
	SL   uint8
}

func (a Addr) String() string {
	if a.LID != 0 {
		return fmt.Sprintf("LID %d", a.LID)
	}
	return netip.AddrFrom16(a.GID).Unmap().String()
}

func (a Addr) samePort(b Addr) bool {
	if a.LID != 0 {
		return a.LID == b.LID
	}
	return a.GID == b.GID
}

// Port carries datagrams, and may lose, repeat or reorder them.
type Port interface {
	// Send transmits one datagram and does not keep b. It is called concurrently. A response is
	// awaited for wait, or not at all if that is zero. After that, a request may be repeated unchanged.
	Send(to Addr, b []byte, wait time.Duration) error
	// Recv waits for one datagram. Any error ends the engine.
	Recv(b []byte) (n int, from Addr, err error)
	// Close makes Recv return an error.
	Close() error
}

// Message is a management datagram, or all those of one RMPP transfer.
type Message struct {
	Class     Class
	Version   uint8
	Method    Method
	Status    Status
	TID       TID
	Attribute Attribute
	Modifier  uint32
	// Data is all that follows the common header: up to 232 bytes, padded with zeroes.
	Data []byte
	// RMPP says that the message travels by RMPP, so Data has any length and no padding.
	// It still starts with the whole class header, whose first 12 bytes are the engine's.
	RMPP bool
}

func message(m ib.MAD, rmpp bool) Message {
	return Message{m.Class, m.Version, m.Method, m.Status, m.TID, m.Attribute, m.Modifier, m.Data, rmpp}
}

func (m Message) mad() ib.MAD {
	return ib.MAD{
		Class: m.Class, Version: m.Version, Method: m.Method, Status: m.Status,
		TID: m.TID, Attribute: m.Attribute, Modifier: m.Modifier, Data: m.Data,
	}
}

// Response returns the GetResp that answers m.
func (m Message) Response(status Status, data []byte) Message {
	m.Method = ib.MethodGetResp
	m.Status = status
	m.Data = data
	m.RMPP = false
	return m
}

// ErrTimeout says that every attempt went unanswered.
var ErrTimeout = errors.New("no answer")

// StatusError is a response with a status other than success.
type StatusError struct {
	Status Status
}

func (e *StatusError) Error() string { return "MAD status " + e.Status.String() }

// AbortError is an RMPP transfer that one end has stopped or aborted.
type AbortError struct {
	Status RMPPStatus
	ByPeer bool
}

func (e *AbortError) Error() string {
	if e.ByPeer {
		return "the peer ended the RMPP transfer with status " + e.Status.String()
	}
	return "ended the RMPP transfer with status " + e.Status.String()
}
