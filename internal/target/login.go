package target

import (
	"sync/atomic"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

const formats = srp.FormatsDirect | srp.FormatsIndirect

// arrivals numbers the logins of all targets, since those may share a disk.
var arrivals atomic.Uint64

// Refusal returns the rejection that carries an SRP reason.
func Refusal(req *srp.LoginReq, reason srp.RejectReason) *connection.RejectError {
	rej := srp.LoginRej{Tag: req.Tag, Reason: reason, Formats: formats}
	return &connection.RejectError{Reason: ib.RejectConsumer, Private: rej.Append(nil)}
}

// login accepts or refuses a request, and returns when its channel has ended. id is nil over RDMA CM.
func (t *Target) login(o *connection.Offer, req *srp.LoginReq, id *ib.ServiceID) {
	log := t.cfg.Log.With().Stringer("initiator", req.Initiator).Stringer("from", o.Peer).Logger()
	service := t.service(req.Target, id)
	rej := t.checkLogin(req, service)
	if rej != nil {
		log.Warn().Stringer("target", req.Target).Msg("login refused")
		o.Reject(rej)
		return
	}
	ch := &Channel{t: t, Login: *req, disks: service.Disks, port: service.port(req.Target), arrival: arrivals.Add(1)}
	ch.Login.Immediate = req.Immediate && !t.cfg.NoImmediateData && req.ImmediateOffset >= srp.MinImmediateOffset
	rsp := srp.LoginRsp{
		Tag: req.Tag, RequestLimit: t.cfg.Credits, MaxITIULen: req.MaxIULen, MaxTIIULen: req.MaxIULen,
		Formats: formats, Immediate: ch.Login.Immediate,
	}
	conn, err := o.Accept(rsp.Append(nil))
	if err != nil {
		log.Warn().Err(err).Msg("login not completed")
		return
	}
	ch.Conn = conn
	leaveDisks := ch.useDisks()
	defer leaveDisks()
	evicted := t.join(ch)
	for _, old := range evicted {
		old.logout(srp.LogoutMultichannel)
	}
	log.Info().Msg("logged in")
	ch.Receive(ch.receive)
	<-ch.Done()
	t.mu.Lock()
	delete(t.channels, ch)
	t.mu.Unlock()
	log.Info().AnErr("reason", ch.Err()).Msg("logged out")
}

func (t *Target) service(port srp.PortID, id *ib.ServiceID) *Service {
	for _, c := range t.cfg.Controllers {
		for i, s := range c.Services {
			own, ok := c.portID(&s)
			if ok && own == port && (id == nil || *id == s.ID) {
				return &c.Services[i]
			}
		}
	}
	return nil
}

// checkLogin returns why a login is refused, or nil.
func (t *Target) checkLogin(req *srp.LoginReq, service *Service) *connection.RejectError {
	if t.cfg.Screen != nil {
		rej := t.cfg.Screen(req)
		if rej != nil {
			return rej
		}
	}
	switch {
	case service == nil:
		return Refusal(req, srp.RejectUnableToAssociate)
	case req.MaxIULen < srp.MinIULen || req.MaxIULen > t.cfg.MessageSize:
		return Refusal(req, srp.RejectIUTooLarge)
	case req.Formats&^formats != 0:
		return Refusal(req, srp.RejectUnsupportedFormat)
	}
	return nil
}

// join records ch, and returns the channels that it replaces.
// That includes ch, if a later plain login has joined first.
func (t *Target) join(ch *Channel) (evicted []*Channel) {
	t.mu.Lock()
	defer t.mu.Unlock()
	overtaken := false
	for other := range t.channels {
		overtaken = overtaken || other.replaces(ch)
		if ch.replaces(other) {
			evicted = append(evicted, other)
		}
	}
	if overtaken {
		evicted = append(evicted, ch)
	}
	t.channels[ch] = struct{}{}
	return evicted
}

func (ch *Channel) replaces(old *Channel) bool {
	sameIDs := old.Login.Initiator == ch.Login.Initiator && old.Login.Target == ch.Login.Target
	return sameIDs && !ch.Login.Multichannel && old.arrival < ch.arrival
}
