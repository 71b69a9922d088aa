package rmpp

import "github.com/srpinit/srpinit/internal/wire/ib"

// Sender cuts a message into segments, and follows the receiver's window.
type Sender struct {
	m                          ib.MAD
	total, sent, acked, window uint32
}

// NewSender starts a transfer. The window is 1, unless the receiver has stated another.
// m.Data must hold its class header.
func NewSender(m ib.MAD, window uint32) *Sender {
	_, room := sizes(m.Class)
	payload := len(m.Data) - ib.ClassHeaderLen(m.Class)
	return &Sender{m: m, total: uint32(max(1, (payload+room-1)/room)), window: max(1, window)}
}

// Next returns the next segment, if the window allows one.
func (s *Sender) Next() (ib.MAD, bool) {
	if s.sent >= min(s.total, s.window) {
		return ib.MAD{}, false
	}
	header, room := sizes(s.m.Class)
	payload := s.m.Data[ib.ClassHeaderLen(s.m.Class):]
	rest := payload[int(s.sent)*room:]
	s.sent++
	h := ib.RMPPHeader{Type: ib.RMPPData, Segment: s.sent, First: s.sent == 1, Last: s.sent == s.total}
	if h.Last {
		h.Length = uint32(header + len(rest))
	} else if h.First {
		h.Length = s.total*uint32(header) + uint32(len(payload))
	}
	return frame(s.m, h, rest[:min(room, len(rest))]), true
}

// Ack takes an ACK that has passed [Check], and returns what is wrong with it, or zero.
func (s *Sender) Ack(h ib.RMPPHeader) ib.RMPPStatus {
	if h.Segment > min(s.total, s.window) {
		return ib.RMPPSegmentTooBig
	}
	// A late ACK takes nothing back.
	s.acked, s.window = max(s.acked, h.Segment), max(s.window, h.Length)
	s.sent = max(s.sent, s.acked)
	return 0
}

// Rewind makes Next start again after the last acknowledged segment.
func (s *Sender) Rewind() { s.sent = s.acked }

// Acked returns the last acknowledged segment.
func (s *Sender) Acked() uint32 { return s.acked }

// Done reports whether every segment is acknowledged.
func (s *Sender) Done() bool { return s.acked == s.total }
