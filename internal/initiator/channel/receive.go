package channel

import (
	"bytes"
	"fmt"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// receive handles an IU on the transport's goroutine. One that cannot
// be decoded ends the channel, because its credits and its command are lost.
func (ch *Channel) receive(iu []byte) {
	ch.heard.Store(true)
	if err := ch.dispatch(iu); err != nil {
		ch.End(err)
	}
}

func (ch *Channel) dispatch(iu []byte) error {
	kind, tag, err := srp.Peek(iu)
	if err != nil {
		return err
	}
	switch kind {
	case srp.TypeRsp:
		var rsp srp.Rsp
		if err := rsp.Parse(iu); err != nil {
			return err
		}
		return ch.complete(&rsp)
	case srp.TypeCredReq:
		var req srp.CredReq
		if err := req.Parse(iu); err != nil {
			return err
		}
		return ch.acknowledge(srp.TypeCredRsp, tag, req.Credits)
	case srp.TypeAERReq:
		var req srp.AERReq
		if err := req.Parse(iu); err != nil {
			return err
		}
		ch.noteEvent(&req)
		return ch.acknowledge(srp.TypeAERRsp, tag, req.Credits)
	case srp.TypeTLogout:
		var logout srp.TLogout
		if err := logout.Parse(iu); err != nil {
			return err
		}
		return fmt.Errorf("%w: logout with reason %v", connection.ErrDisconnected, logout.Reason)
	default:
		ch.cfg.Counters.Dropped.Add(1)
		return nil
	}
}

// noteEvent records an asynchronous event. One without usable sense data counts as a unit attention.
func (ch *Channel) noteEvent(req *srp.AERReq) {
	var sense scsi.Sense
	if err := sense.Parse(req.Sense); err != nil {
		sense = scsi.Sense{Key: scsi.UnitAttention}
	}
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.cfg.Nexus.NoteSense(req.LUN, sense)
}

// acknowledge takes the credits in a target's request and answers it, which costs none.
func (ch *Channel) acknowledge(answer srp.Type, tag srp.Tag, credits int32) error {
	ch.mu.Lock()
	ch.credits += int64(credits)
	ch.wakeLocked()
	ch.mu.Unlock()
	return ch.conn.Send(srp.AppendBare(nil, answer, tag), nil)
}

func (ch *Channel) complete(rsp *srp.Rsp) error {
	ch.mu.Lock()
	c, err := ch.completeLocked(rsp)
	ch.mu.Unlock()
	if c != nil {
		c.finish()
	}
	return err
}

// completeLocked returns the command that rsp ends, if any.
func (ch *Channel) completeLocked(rsp *srp.Rsp) (*Command, error) {
	if ch.err != nil {
		return nil, nil
	}
	defer ch.wakeLocked()
	ch.credits += int64(rsp.Credits) // whatever the tag
	slot := int(rsp.Tag & (1<<slotBits - 1))
	if slot >= len(ch.slots) || ch.slots[slot] == nil || ch.slots[slot].cmd.Tag != rsp.Tag {
		ch.cfg.Counters.Dropped.Add(1)
		return nil, nil
	}
	c := ch.slots[slot]
	residual := rsp.In
	if c.Out {
		residual = rsp.Out
	}
	claimed := residual.Used(len(c.Data))
	moved, err := ch.releaseLocked(slot, claimed)
	o := newOutcome(rsp, min(moved, claimed), residual.Overrun())
	if o.Status == scsi.CheckCondition {
		ch.cfg.Nexus.NoteSense(c.LUN, o.Sense)
	}
	if err != nil { // the command has ended, but what it has moved is not known
		o = Outcome{Err: ErrLost}
	}
	c.record(o)
	return c, err
}

// responseError is a response code other than success.
type responseError srp.ResponseCode

func (e responseError) Error() string {
	return fmt.Sprintf("the target could not process the request (response code %d)", uint8(e))
}

// newOutcome reads the response to a command that has moved that many bytes.
func newOutcome(rsp *srp.Rsp, moved, overrun int) Outcome {
	if rsp.HasCode && rsp.Code != srp.ResponseOK {
		return Outcome{Err: responseError(rsp.Code)}
	}
	o := Outcome{Status: rsp.Status, Moved: moved, Overrun: overrun, coded: rsp.HasCode}
	if rsp.Status != scsi.CheckCondition {
		return o
	}
	o.RawSense = bytes.Clone(rsp.Sense)
	if err := o.Sense.Parse(rsp.Sense); err != nil {
		o.Sense = scsi.Sense{} // still an error, though an unexplained one
	}
	return o
}
