package mad

import (
	"container/list"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad/internal/rmpp"
)

// Our choices. The first two bound what peers can make us hold; the last is Linux's.
const (
	maxUnsolicited = 8
	maxRemembered  = 1024
	remembered     = 10 * time.Second
)

// inbound is a message on its way in by RMPP. All but id, from and ended is guarded by Engine.mu.
type inbound struct {
	id    transferID
	from  Addr
	ended chan struct{} // closed when it is whole or has failed

	receiver    *rmpp.Receiver
	exchange    *exchange // nil if it is unsolicited
	replyWindow uint32    // from the direction switch
	finished    time.Time // when it became whole
}

// inboundTable holds the transfers in progress, and for a while the finished ones, whose last ACK may be lost.
type inboundTable struct {
	byID        map[transferID]*inbound
	finished    list.List // of *inbound, oldest first
	unsolicited int       // in progress
}

// end takes a transfer out of progress, and reports whether it was.
func (t *inboundTable) end(in *inbound) bool {
	if t.byID[in.id] != in || !in.finished.IsZero() {
		return false
	}
	close(in.ended)
	if in.exchange == nil {
		t.unsolicited--
	}
	in.exchange = nil
	if in.receiver.Done() {
		in.finished = time.Now()
		t.finished.PushBack(in)
	} else {
		delete(t.byID, in.id)
	}
	return true
}

func (t *inboundTable) expire() {
	for t.finished.Len() > 0 {
		in, _ := t.finished.Front().Value.(*inbound)
		if t.finished.Len() <= maxRemembered && time.Since(in.finished) < remembered {
			return
		}
		t.finished.Remove(t.finished.Front())
		delete(t.byID, in.id)
	}
}

func (e *Engine) dispatchRMPP(from Addr, m ib.MAD) (wanted bool) {
	h := m.RMPP()
	fault := rmpp.Check(h)
	switch {
	case h.Type == ib.RMPPStop || h.Type == ib.RMPPAbort: // never answered, or two ends could go on for ever
		return e.fail(from, m, &AbortError{h.Status, true})
	case fault != 0:
	case h.Type == ib.RMPPAck:
		wanted, fault = e.acknowledged(from, m)
	default:
		wanted, fault = e.reassemble(from, m)
	}
	if fault != 0 {
		e.notify(from, rmpp.End(rmpp.Reverse(m), fault))
		return e.fail(from, m, &AbortError{fault, false})
	}
	return wanted
}

// fail ends whatever m is part of, and reports whether there was anything.
func (e *Engine) fail(from Addr, m ib.MAD, err error) (found bool) {
	id := receivedID(from, m)
	e.mu.Lock()
	defer e.mu.Unlock()
	found = e.releaseLocked(id, err)
	if in := e.inbound.byID[id]; in != nil && e.inbound.end(in) {
		found = true
	}
	if x := e.findLocked(from, m); x != nil && id.ours {
		e.finishLocked(x, outcome{err: err})
		found = true
	}
	return found
}

// reassemble takes a DATA segment.
func (e *Engine) reassemble(from Addr, m ib.MAD) (wanted bool, fault ib.RMPPStatus) {
	e.mu.Lock()
	e.inbound.expire()
	in, first := e.inbound.byID[receivedID(from, m)], false
	if in == nil {
		in, fault = e.acceptLocked(from, m)
		if in == nil {
			e.mu.Unlock()
			// A lone Get or Set is refused like any other.
			return fault == 0 && m.RMPP().First && !m.IsResponse() && e.deliver(from, message(m, true)), fault
		}
		first = true
	}
	var ack, whole ib.MAD
	due, fault := in.receiver.Add(m)
	if due {
		ack = in.receiver.Ack()
	}
	complete := in.receiver.Done() && e.inbound.end(in)
	if complete {
		whole = in.receiver.Take()
	} else if first {
		e.running.Go(func() { e.enforceDeadline(in) })
	}
	e.mu.Unlock()

	if due {
		e.notify(from, ack)
	}
	if complete {
		return e.deliver(from, message(whole, true)), 0
	}
	return true, fault
}

// acceptLocked starts a transfer if m is the first segment of a message that someone wants.
func (e *Engine) acceptLocked(from Addr, m ib.MAD) (*inbound, ib.RMPPStatus) {
	var x *exchange
	switch {
	case !m.RMPP().First:
		return nil, 0
	case m.IsResponse():
		x = e.findLocked(from, m)
		if x == nil || !x.accepts(m) {
			return nil, 0
		}
	case e.handlers[route{m.Class, m.Method}] == nil:
		return nil, 0
	case e.inbound.unsolicited == maxUnsolicited:
		return nil, ib.RMPPNoResources
	}
	in := &inbound{
		id: receivedID(from, m), from: from, ended: make(chan struct{}), receiver: rmpp.NewReceiver(m, e.cfg.MaxMessage),
		exchange: x,
	}
	e.inbound.byID[in.id] = in
	if x == nil {
		e.inbound.unsolicited++
	} else {
		x.response = in
		e.releaseLocked(in.id, nil)
	}
	return in, 0
}

func (e *Engine) enforceDeadline(in *inbound) {
	select {
	case <-in.ended:
	case <-e.done:
	case <-time.After(e.cfg.TransferTimeout):
		abort := &AbortError{ib.RMPPTooLong, false}
		err := fmt.Errorf("%w from %v in full within %v: %w", ErrTimeout, in.from, e.cfg.TransferTimeout, abort)
		e.giveUp(in, ib.RMPPTooLong, err)
	}
}

// giveUp aborts a transfer, and fails its exchange with err, unless the transfer has ended.
func (e *Engine) giveUp(in *inbound, status ib.RMPPStatus, err error) {
	e.mu.Lock()
	x, abort := in.exchange, in.receiver.End(status)
	inProgress := e.inbound.end(in)
	e.mu.Unlock()
	if !inProgress {
		return
	}
	e.notify(in.from, abort)
	if status == ib.RMPPTooLong {
		e.timedOut.Add(1)
	}
	if x != nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.finishLocked(x, outcome{err: err})
	}
}
