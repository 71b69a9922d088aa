package mad

import (
	"context"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad/internal/rmpp"
)

// transferID names the RMPP transfers of one transaction, in both directions.
type transferID struct {
	lid   LID
	gid   GID
	class Class
	tid   TID
	ours  bool // we are the requester
}

func newTransferID(peer Addr, m ib.MAD, ours bool) transferID {
	id := transferID{lid: peer.LID, class: m.Class, tid: m.TID, ours: ours}
	if peer.LID == 0 {
		id.gid = peer.GID
	}
	if ours {
		id.tid = TID(transactionID(m.TID))
	}
	return id
}

// Whatever a requester receives has the response bit, even the ACKs of its request, and nothing that it sends.
func receivedID(from Addr, m ib.MAD) transferID { return newTransferID(from, m, m.IsResponse()) }
func sentID(to Addr, m ib.MAD) transferID       { return newTransferID(to, m, !m.IsResponse()) }

// outbound is a message on its way out by RMPP.
type outbound struct {
	to          Addr
	headers     ib.MAD
	doubleSided bool
	changed     chan struct{} // capacity 1

	// Guarded by Engine.mu.
	sender   *rmpp.Sender
	released bool // by the response, or by err
	err      error
}

// Transfer sends m by RMPP under its own TID, and returns when the peer has acknowledged
// all of it. It is how a long response is sent. The result and errors are those of [Engine.Do].
// After [ErrTimeout] the peer may still have the whole response, because recent Linux does not repeat its last ACK.
func (e *Engine) Transfer(ctx context.Context, to Addr, m Message) (Result, error) {
	out, err := e.begin(to, m.mad(), false)
	if err != nil {
		return Result{}, err
	}
	defer e.forget(out)
	c := call{Engine: e}
	err = c.transmit(ctx, out)
	return Result{Retries: c.retries}, err
}

func (e *Engine) begin(to Addr, m ib.MAD, doubleSided bool) (*outbound, error) {
	if !m.Class.HasRMPP() || len(m.Data) < ib.ClassHeaderLen(m.Class) {
		return nil, fmt.Errorf("RMPP needs a class that has it, and that class's header: class 0x%02x has %d bytes",
			uint8(m.Class), len(m.Data))
	}
	id := sentID(to, m)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.outbound[id] != nil {
		return nil, fmt.Errorf("a transfer to %v with TID 0x%x is in progress", to, uint64(m.TID))
	}
	var window uint32
	if request := e.inbound.byID[id]; request != nil {
		window = request.replyWindow
	}
	out := &outbound{
		to: to, headers: m, doubleSided: doubleSided, changed: make(chan struct{}, 1), sender: rmpp.NewSender(m, window),
	}
	e.outbound[id] = out
	return out, nil
}

func (e *Engine) forget(out *outbound) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.outbound, sentID(out.to, out.headers))
}

// transmit sends until all is acknowledged. Each window has the full budget of attempts.
func (c *call) transmit(ctx context.Context, out *outbound) error {
	timer := time.NewTimer(c.wait(1))
	defer timer.Stop()
	var acked uint32
	for n := 1; ; {
		c.mu.Lock()
		ended := out.released || out.sender.Done()
		err := out.err
		progress := out.sender.Acked() > acked
		segment, allowed := out.sender.Next()
		acked = out.sender.Acked()
		c.mu.Unlock()
		if ended {
			return err
		}
		if progress {
			n = 1
		}
		if allowed || progress {
			timer.Reset(c.wait(n))
		}
		if allowed && ctx.Err() == nil {
			if err := c.send(out.to, segment, 0); err != nil {
				return err
			}
			continue
		}
		select {
		case <-out.changed:
		case <-timer.C:
			n++
			if !c.mayTry(n) {
				c.timedOut.Add(1)
				c.notify(out.to, rmpp.End(out.headers, ib.RMPPTooManyRetries))
				return fmt.Errorf("%w from %v to RMPP segment %d after %d attempts", ErrTimeout, out.to, acked+1, n-1)
			}
			c.countRetry()
			timer.Reset(c.wait(n)) // the peer may have shut the window
			c.mu.Lock()
			out.sender.Rewind()
			c.mu.Unlock()
		case <-ctx.Done():
			c.notify(out.to, rmpp.End(out.headers, ib.RMPPUnspecified))
			return context.Cause(ctx)
		case <-c.done:
			return c.err
		}
	}
}

// notify sends an ACK, STOP or ABORT. If that fails it counts as lost, which the peer's timers cover.
func (e *Engine) notify(to Addr, m ib.MAD) { _ = e.send(to, m, 0) }

// releaseLocked ends the sending of a message, if there is one. A response says that the request has arrived.
func (e *Engine) releaseLocked(id transferID, err error) (found bool) {
	out := e.outbound[id]
	if out != nil && !out.released {
		out.released, out.err = true, err
		out.wake()
	}
	return out != nil
}

func (out *outbound) wake() {
	select {
	case out.changed <- struct{}{}:
	default:
	}
}

// acknowledged takes an ACK.
func (e *Engine) acknowledged(from Addr, m ib.MAD) (wanted bool, fault ib.RMPPStatus) {
	id, h := receivedID(from, m), m.RMPP()
	e.mu.Lock()
	out, request := e.outbound[id], e.inbound.byID[id]
	repeated := out != nil && out.doubleSided && out.sender.Done() && h.Segment == out.sender.Acked()
	if out != nil {
		fault = out.sender.Ack(h)
		out.wake()
	} else if request != nil && h.Segment == 0 { // the direction switch, ahead of our response
		wanted = true
		request.replyWindow = h.Length
	}
	e.mu.Unlock()
	if repeated { // the peer has missed our direction switch
		_ = e.send(out.to, rmpp.Switch(out.headers), e.cfg.MaxTimeout) // the next attempt repeats it
	}
	return wanted || out != nil, fault
}
