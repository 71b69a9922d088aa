package connection

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// Our choices: the waits for a reply that nobody wants any more.
const (
	// withdrawTime is above the time that a busy target takes.
	withdrawTime = time.Second
	// closingTime is above the time that an idle one takes. It delays a program's exit.
	closingTime = 100 * time.Millisecond
)

// maxRedials bounds redirects, stale rejections and MTU changes together. It is our choice.
const maxRedials = 6

// dial is where the next REQ goes.
type dial struct {
	peer    mad.Addr
	service ServiceID
	private []byte
	mtu     ib.MTU
}

// Dial connects to a service, and returns the private data of the peer's reply.
// A REQ has room for 92 bytes of private data, or 56 for a [PortService].
//
// Dial follows redirects, starts afresh when told that the connection is stale, and lowers
// the MTU when told to. Any other refusal is a [*RejectError], and silence is [ErrTimeout].
func (m *Manager) Dial(ctx context.Context, peer mad.Addr, service ServiceID, private []byte) (*Conn, []byte, error) {
	d := dial{peer, service, private, ib.MTU4096}
	for redials := 0; ; redials++ {
		if err := context.Cause(ctx); err != nil {
			return nil, nil, err
		}
		c, err := m.newLink(d.peer)
		if err != nil {
			return nil, nil, err
		}
		d.mtu = min(d.mtu, ib.MTUWithin(c.qp.MTU()))
		tid := mad.TID(rand.Uint64())
		reply, unanswered, err := c.request(ctx, tid, d)
		if err == nil {
			go c.serve()
			return c.conn(), reply, nil
		}
		if unanswered {
			go c.withdraw(tid)
			return nil, nil, err
		}
		c.qp.Stop(err)
		m.release(c)
		rej, rejected := errors.AsType[*RejectError](err)
		if !rejected || redials == maxRedials {
			return nil, nil, err
		}
		if !d.adopt(rej) {
			return nil, nil, err
		}
	}
}

// adopt changes d as rej suggests, and reports whether another REQ is worth sending.
func (d *dial) adopt(rej *RejectError) bool {
	switch rej.Reason {
	case ib.RejectStale:
		return true
	case ib.RejectCMRedirect:
		peer, err := ib.Addr(d.peer).Redirected(rej.Info)
		d.peer = mad.Addr(peer)
		return err == nil
	case ib.RejectPortRedirect:
		if len(rej.Info) < len(d.peer.GID) {
			return false
		}
		d.peer = mad.Addr{GID: mad.GID(rej.Info), PKey: d.peer.PKey}
		return true
	case ib.RejectInvalidMTU:
		d.mtu--
		if len(rej.Info) > 0 && ib.MTU(rej.Info[0]>>4).Valid() {
			d.mtu = min(d.mtu, ib.MTU(rej.Info[0]>>4))
		}
		return d.mtu.Valid()
	default:
		return false
	}
}

// request runs the active side of one handshake. If its REQ stays unanswered, the caller must withdraw that.
func (c *managedLink) request(ctx context.Context, tid mad.TID, d dial) (reply []byte, unanswered bool, err error) {
	req, err := c.newREQ(d)
	if err != nil {
		return nil, false, err
	}
	x := exchange{tid, ib.AttrREQ, req, c.m.timeout.Duration(), c.m.cfg.Attempts}
	var answer message
	err = c.await(ctx, c.qp.Done(), x, func(msg message) (bool, error) {
		answer = msg
		return answersREQ(msg), nil
	})
	switch {
	case err != nil:
		return nil, true, err
	case answer.Attribute == ib.AttrREJ:
		return nil, false, rejection(answer)
	}
	rep, err := c.takeREP(answer)
	if err == nil {
		err = c.qp.Connect(Params{ // before the RTU, which the peer may answer at once with data
			RemoteQPN: rep.QPN, SendPSN: rep.StartingPSN, ReceivePSN: c.receivePSN,
			MTU: d.mtu.Bytes(), Reads: int(rep.ResponderResources), RNRRetries: int(rep.RNRRetryCount),
			TrafficClass: TrafficClass(req.TrafficClass),
		})
	}
	if err != nil {
		c.giveUp(tid)
		return nil, false, err
	}
	c.m.answer(c.peer, answer, ib.AttrRTU, &c.ids)
	return rep.Private, false, nil
}

func answersREQ(msg message) bool { return msg.Attribute == ib.AttrREP || msg.Attribute == ib.AttrREJ }

// takeREP learns the peer's IDs from its reply.
func (c *managedLink) takeREP(msg message) (rep ib.REP, err error) {
	if err := rep.Parse(msg.Data); err != nil {
		return rep, err
	}
	c.ids.Remote, c.remoteQPN = rep.Local, rep.QPN
	return rep, nil
}

// withdraw ends a handshake whose caller has left. Linux's target keeps a channel whose login is rejected after it
// has replied. So withdraw waits a little for a reply, and then disconnects.
func (c *managedLink) withdraw(tid mad.TID) {
	defer c.m.release(c)
	defer c.qp.Stop(net.ErrClosed)
	answer, answered := c.lateAnswer()
	if answered && answer.Attribute == ib.AttrREJ {
		return
	}
	if _, err := c.takeREP(answer); !answered || err != nil {
		c.giveUp(tid)
		return
	}
	c.m.answer(c.peer, answer, ib.AttrRTU, &c.ids)
	_ = c.disconnect() // nobody waits for the result
}

// lateAnswer waits for the answer to a REQ that is no longer sent. It keeps a manager that closes only briefly.
func (c *managedLink) lateAnswer() (answer message, answered bool) {
	expired, closing := time.After(withdrawTime), c.qp.Done()
	for {
		select {
		case msg := <-c.inbox:
			if answersREQ(msg) {
				return msg, true
			}
		case <-closing:
			expired, closing = time.After(closingTime), nil
		case <-expired:
			return message{}, false
		}
	}
}

// giveUp tells a peer that may hold half a connection to drop it, if it can be reached.
func (c *managedLink) giveUp(tid mad.TID) {
	_ = c.m.send(c.peer, tid, ib.AttrREJ, &ib.REJ{
		CommIDs: c.ids, Subject: ib.SubjectOther, Reason: ib.RejectTimeout,
		ARI: binary.BigEndian.AppendUint64(nil, uint64(c.m.transport.GUID())),
	})
}

func (c *managedLink) newREQ(d dial) (*ib.REQ, error) {
	const hopLimit, firstEphemeralPort = 64, 49152
	const ecnBits = 3 // soft RoCE would copy them into its packets, and it does not obey CNPs
	m, private := c.m, d.private
	if ib.IsPortService(d.service) {
		source := netip.AddrFrom16(m.transport.GID()).Unmap()
		header := ib.IPHeader{
			Src: netip.AddrPortFrom(source, firstEphemeralPort|uint16(c.ids.Local)),
			Dst: netip.AddrFrom16(d.peer.GID).Unmap(),
		}
		private = append(header.Append(nil), private...)
	}
	if len(private) > ib.REQPrivateLen {
		return nil, fmt.Errorf("%d bytes of private data do not fit a REQ", len(d.private))
	}
	return &ib.REQ{
		CommIDs:            c.ids,
		ServiceID:          d.service,
		CAGUID:             m.transport.GUID(),
		QPN:                c.qp.Number(),
		StartingPSN:        c.receivePSN,
		ResponderResources: responderResources,
		InitiatorDepth:     responderResources,
		FlowControl:        true,
		RemoteCMTimeout:    m.timeout,
		LocalCMTimeout:     m.timeout,
		MaxCMRetries:       uint8(m.cfg.Attempts - 1),
		RetryCount:         uint8(m.cfg.RetryCount),
		RNRRetryCount:      uint8(m.cfg.RNRRetryCount),
		PKey:               cmp.Or(d.peer.PKey, ib.DefaultPKey),
		MTU:                d.mtu,
		LocalLID:           ib.PermissiveLID,
		RemoteLID:          cmp.Or(d.peer.LID, ib.PermissiveLID),
		LocalGID:           m.transport.GID(),
		RemoteGID:          d.peer.GID,
		TrafficClass:       uint8(m.cfg.TrafficClass) &^ ecnBits,
		HopLimit:           hopLimit,
		SL:                 d.peer.SL,
		ACKTimeout:         ib.TimeoutAtLeast(m.cfg.ACKTimeout),
		Private:            private,
	}, nil
}
