package rmpp

import (
	"bytes"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Receiver puts segments together, in whatever order they come within its window.
type Receiver struct {
	m           ib.MAD // the headers of segment 1, and the data so far
	limit       int
	have, acked uint32
	early       map[uint32]segment
	done        bool
}

type segment struct {
	data []byte
	last bool
}

// NewReceiver starts a transfer with the headers of first. Its data may have limit bytes.
func NewReceiver(first ib.MAD, limit int) *Receiver {
	first.Data = bytes.Clone(first.Data[:ib.ClassHeaderLen(first.Class)])
	return &Receiver{m: first, limit: limit, early: make(map[uint32]segment)}
}

// Add takes a DATA segment that has passed [Check], and may keep it.
// It returns whether an ACK is due, or else the status with which to end the transfer.
func (r *Receiver) Add(m ib.MAD) (ack bool, fault ib.RMPPStatus) {
	h := m.RMPP()
	switch {
	case r.done || h.Segment <= r.have: // the sender has missed an ACK
		return true, 0
	case h.Segment-r.acked > Window:
		return false, 0
	}
	header, room := sizes(r.m.Class)
	data := m.Data[ib.ClassHeaderLen(r.m.Class):]
	switch {
	case h.Last && (h.Length < uint32(header) || h.Length > ib.RMPPPayloadLen):
		return false, ib.RMPPBadLength
	case h.Last: // only its length counts, as on Linux: the first segment's may be "unknown"
		data = data[:int(h.Length)-header]
	case h.First && int64(h.Length/ib.RMPPPayloadLen)*int64(room) > int64(r.limit):
		return false, ib.RMPPNoResources
	}
	disorder := h.Segment != r.have+1 || len(r.early) > 0
	r.early[h.Segment] = segment{data, h.Last}
	if !r.advance() {
		return false, ib.RMPPNoResources
	}
	// Around a gap, every advance is told: the sender repeats only from the last ACK.
	return r.done || r.have > r.acked && (disorder || r.acked == 0 || r.have-r.acked >= Window/2), 0
}

// advance appends the segments that are now in order, and reports whether they fit.
func (r *Receiver) advance() bool {
	for !r.done {
		s, ok := r.early[r.have+1]
		if !ok {
			break
		}
		if len(r.m.Data)-ib.ClassHeaderLen(r.m.Class)+len(s.data) > r.limit {
			return false
		}
		delete(r.early, r.have+1)
		r.m.Data = append(r.m.Data, s.data...)
		r.have++
		r.done = s.last
	}
	return true
}

// Ack returns the ACK of all that has come in order, and moves the window.
func (r *Receiver) Ack() ib.MAD {
	r.acked = r.have
	return frame(Reverse(r.m), ib.RMPPHeader{Type: ib.RMPPAck, Segment: r.have, Length: r.have + Window}, nil)
}

// End returns the STOP or ABORT that ends the transfer.
func (r *Receiver) End(status ib.RMPPStatus) ib.MAD { return End(Reverse(r.m), status) }

// Done reports whether the message is whole.
func (r *Receiver) Done() bool { return r.done }

// Take returns the whole message, once. The receiver keeps only what it needs to repeat its ACK.
func (r *Receiver) Take() ib.MAD {
	m := r.m
	r.m.Data = bytes.Clone(m.Data[:ib.ClassHeaderLen(m.Class)])
	r.early = nil
	return m
}
