package session

import (
	"fmt"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// receive handles an IU on the transport's goroutine. One that cannot
// be decoded ends the channel, because its credits and its command are lost.
func (s *Session) receive(conn *login.Conn, iu []byte) {
	s.heard.Store(true)
	if err := s.dispatch(conn, iu); err != nil {
		s.lose(conn, err)
	}
}

func (s *Session) dispatch(conn *login.Conn, iu []byte) error {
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
		return s.complete(conn, &rsp)
	case srp.TypeCredReq:
		var req srp.CredReq
		if err := req.Parse(iu); err != nil {
			return err
		}
		return s.acknowledge(conn, srp.TypeCredRsp, tag, req.Credits)
	case srp.TypeAERReq:
		var req srp.AERReq
		if err := req.Parse(iu); err != nil {
			return err
		}
		s.noteEvent(&req)
		return s.acknowledge(conn, srp.TypeAERRsp, tag, req.Credits)
	case srp.TypeTLogout:
		var logout srp.TLogout
		if err := logout.Parse(iu); err != nil {
			return err
		}
		return fmt.Errorf("%w: logout with reason %v", connection.ErrDisconnected, logout.Reason)
	default:
		s.dropped.Add(1)
		return nil
	}
}

// noteEvent records an asynchronous event. One without usable sense data counts as a unit attention.
func (s *Session) noteEvent(req *srp.AERReq) {
	var sense scsi.Sense
	if err := sense.Parse(req.Sense); err != nil {
		sense = scsi.Sense{Key: scsi.UnitAttention}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noteSenseLocked(req.LUN, sense)
}

// noteSenseLocked records what sense data says beyond its own command.
func (s *Session) noteSenseLocked(lun scsi.LUN, sense scsi.Sense) {
	if sense.Key == scsi.UnitAttention { // a target may tell only one unit that its LUNs have changed
		for _, state := range s.units {
			state.attentions.Add(1)
		}
	}
	switch state := s.units[lun]; {
	case state == nil:
	case sense.Code == scsi.LUNNotSupported:
		state.missing.Store(true)
		state.attentions.Add(1)
	default:
		// The report does not name its disk, so it counts for each that has been behind the unit.
		for _, cache := range state.caches {
			cache.note(sense)
		}
	}
}

// acknowledge takes the credits in a target's request and answers it, which costs none.
func (s *Session) acknowledge(conn *login.Conn, answer srp.Type, tag srp.Tag, credits int32) error {
	s.mu.Lock()
	if s.runsOnLocked(conn) {
		s.credits += int64(credits)
		s.wakeLocked()
	}
	s.mu.Unlock()
	return conn.Send(srp.AppendBare(nil, answer, tag), nil)
}

func (s *Session) complete(conn *login.Conn, rsp *srp.Rsp) error {
	s.mu.Lock()
	c, err := s.completeLocked(conn, rsp)
	s.mu.Unlock()
	if c != nil {
		c.reportSuccess()
	}
	return err
}

// completeLocked finishes a command, or returns it if [LUN.Start] sent it and nothing has gone wrong.
func (s *Session) completeLocked(conn *login.Conn, rsp *srp.Rsp) (succeeded *command, err error) {
	if !s.runsOnLocked(conn) {
		return nil, nil
	}
	defer s.wakeLocked()
	s.credits += int64(rsp.Credits) // whatever the tag
	slot := int(rsp.Tag & (1<<slotBits - 1))
	if slot >= len(s.slots) || s.slots[slot] == nil || s.slots[slot].Tag != rsp.Tag {
		s.dropped.Add(1)
		return nil, nil
	}
	c := s.slots[slot]
	moved, err := s.releaseLocked(slot)
	if err != nil {
		c.finish(outcome{err: s.channelErrorLocked(err)})
		return nil, err
	}
	o := newOutcome(c, rsp, moved)
	if o.status == scsi.CheckCondition {
		s.noteSenseLocked(c.LUN, o.sense)
	}
	s.countLocked(c, &o)
	if c.started.succeeded(&o) {
		return c, nil
	}
	c.finish(o)
	return nil, nil
}

// responseError is a response code other than success.
type responseError srp.ResponseCode

func (e responseError) Error() string {
	return fmt.Sprintf("the target could not process the request (response code %d)", uint8(e))
}

// newOutcome reads the response to c, of whose buffer the transport has moved that many bytes.
func newOutcome(c *command, rsp *srp.Rsp, moved int) outcome {
	if rsp.HasCode && rsp.Code != srp.ResponseOK {
		return outcome{err: responseError(rsp.Code)}
	}
	residual := rsp.In
	if c.Out {
		residual = rsp.Out
	}
	claimed := int64(c.length) - int64(residual)
	o := outcome{
		status:  rsp.Status,
		moved:   int(min(int64(moved), max(claimed, 0))),
		overrun: residual < 0,
		coded:   rsp.HasCode,
	}
	if rsp.Status != scsi.CheckCondition {
		return o
	}
	if err := o.sense.Parse(rsp.Sense); err != nil {
		o.sense = scsi.Sense{} // still an error, though an unexplained one
	}
	return o
}
