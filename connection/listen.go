package connection

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// caller identifies a REQ, and so its repetitions.
type caller struct {
	gid mad.GID
	lid mad.LID
	id  ib.CommID
}

// Listen passes each request for service to decide, on a goroutine of its own; nil stops listening.
// An offer that decide leaves unanswered is rejected. [Manager.Close] waits for decide to return.
func (m *Manager) Listen(service ServiceID, decide func(*Offer)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listeners[service] = decide
}

// Offer is a peer's request for a connection. It is valid until the listener returns.
type Offer struct {
	Peer mad.Addr
	// Private is the request's private data, padded with zeroes, without RDMA CM's header.
	Private []byte

	c        *managedLink
	msg      message
	req      ib.REQ
	answered bool
}

var errAnswered = errors.New("the offer has been answered")

func (m *Manager) receiveREQ(from mad.Addr, msg message) {
	o := &Offer{Peer: from, msg: msg}
	if o.req.Parse(msg.Data) != nil {
		m.dropped.Add(1)
		return
	}
	who := caller{from.GID, from.LID, o.req.Local}
	m.mu.Lock()
	decide, known, late := m.listeners[o.req.ServiceID], m.offered[who], slices.Contains(m.timewait, who)
	undecided := known != nil && !known.accepted
	var stale *managedLink
	for other, c := range m.offered {
		if other.gid == who.gid && other.lid == who.lid && c.remoteQPN == o.req.QPN {
			stale = c
		}
	}
	m.mu.Unlock()

	switch {
	case undecided:
		const aboutFourSeconds = 20
		ids := ib.CommIDs{Local: known.ids.Local, Remote: who.id}
		m.answer(from, msg, ib.AttrMRA, &ib.MRA{CommIDs: ids, ServiceTimeout: aboutFourSeconds})
	case known != nil:
		known.deliver(msg)
	case late:
		m.dropped.Add(1)
	case stale != nil: // the peer has restarted and reuses a queue pair
		stale.qp.Stop(ErrDisconnected)
		m.reject(o, &RejectError{Reason: ib.RejectStale})
	case decide == nil:
		m.reject(o, &RejectError{Reason: ib.RejectInvalidServiceID})
	default:
		if rej := m.offer(o, who, decide); rej != nil {
			m.reject(o, rej)
		}
	}
}

// offer starts the listener on a new request, unless the request cannot work.
func (m *Manager) offer(o *Offer, who caller, decide func(*Offer)) *RejectError {
	const fullMember = 0x8000 // or a limited member could not talk to us
	o.Private, o.Peer.PKey = o.req.Private, o.req.PKey|fullMember
	if o.req.Transport != 0 {
		return &RejectError{Reason: ib.RejectInvalidTransport}
	}
	if o.req.LocalGID != o.Peer.GID || o.req.RemoteGID != m.transport.GID() {
		return &RejectError{Reason: ib.RejectInvalidGID}
	}
	if ib.IsPortService(o.req.ServiceID) {
		if new(ib.IPHeader).Parse(o.Private) != nil {
			return &RejectError{Reason: ib.RejectConsumer}
		}
		o.Private = o.Private[ib.IPHeaderLen:]
	}
	c, err := m.newLink(o.Peer)
	if err != nil {
		return &RejectError{Reason: ib.RejectNoResources}
	}
	if limit := ib.MTUWithin(c.qp.MTU()); !o.req.MTU.Valid() || o.req.MTU > limit {
		rej := &RejectError{Reason: ib.RejectInvalidMTU, Info: []byte{byte(limit) << 4}}
		c.qp.Stop(rej)
		m.release(c)
		return rej
	}
	o.c = c
	c.caller = who
	c.ids.Remote = who.id
	c.remoteQPN = o.req.QPN
	m.mu.Lock()
	m.offered[who] = c
	m.mu.Unlock()
	m.running.Go(func() {
		decide(o)
		o.Reject(&RejectError{Reason: ib.RejectConsumer})
	})
	return nil
}

func (m *Manager) reject(o *Offer, rej *RejectError) {
	m.answer(o.Peer, o.msg, ib.AttrREJ, &ib.REJ{
		CommIDs: ib.CommIDs{Remote: o.req.Local}, Reason: rej.Reason, ARI: rej.Info, Private: rej.Private,
	})
}

// Reject refuses the offer, unless it has been answered.
func (o *Offer) Reject(rej *RejectError) {
	if o.answered {
		return
	}
	o.answered = true
	o.c.qp.Stop(rej)
	o.c.m.release(o.c)
	o.c.m.reject(o, rej)
}

// Accept replies with up to 196 bytes of private data, and waits until the peer is ready.
func (o *Offer) Accept(private []byte) (*Conn, error) {
	if o.answered {
		return nil, errAnswered
	}
	o.answered = true
	c := o.c
	c.m.mu.Lock()
	c.accepted = true
	c.m.mu.Unlock()
	if err := o.reply(private); err != nil {
		c.qp.Stop(err)
		c.giveUp(o.msg.TID)
		c.m.release(c)
		return nil, err
	}
	go c.serve()
	return c.conn(), nil
}

func (o *Offer) reply(private []byte) error {
	c, req := o.c, &o.req
	reads := min(req.ResponderResources, responderResources)
	err := c.qp.Connect(Params{
		RemoteQPN: req.QPN, SendPSN: req.StartingPSN, ReceivePSN: c.receivePSN,
		MTU: req.MTU.Bytes(), Reads: int(reads), RNRRetries: int(req.RNRRetryCount),
		TrafficClass: TrafficClass(req.TrafficClass),
	})
	if err != nil {
		return err
	}
	rep := &ib.REP{
		CommIDs: c.ids, QPN: c.qp.Number(), StartingPSN: c.receivePSN,
		ResponderResources: responderResources, InitiatorDepth: reads, FlowControl: true,
		RNRRetryCount: uint8(c.m.cfg.RNRRetryCount), CAGUID: c.m.transport.GUID(), Private: private,
	}
	timeout := min(max(req.LocalCMTimeout, c.m.timeout).Duration(), maxServiceWait)
	x := exchange{o.msg.TID, ib.AttrREP, rep, timeout, int(req.MaxCMRetries) + 1}
	return c.await(context.Background(), c.qp.Done(), x, func(msg message) (bool, error) {
		if msg.Attribute == ib.AttrREQ {
			c.m.answer(c.peer, msg, ib.AttrREP, rep)
			return false, nil
		}
		return msg.Attribute == ib.AttrRTU && msg.ids.Local == c.ids.Remote, c.handle(msg)
	})
}
