package roce

import (
	"net"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce/internal/udp"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

const scriptedMTU = 256

// scripted is a queue pair whose peer the test plays. Its batches end as those of a driver do.
type scripted struct {
	net.PacketConn
	t    *testing.T
	q    *queuePair
	next ib.PSN      // of the peer's
	acks chan ib.PSN // that the queue pair has sent
	sent ib.PSN      // follows its last request
}

func withScripted(t *testing.T, test func(*testing.T, *scripted)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		s := &scripted{t: t, acks: make(chan ib.PSN, 100)}
		socket, err := udp.New(s, udp.Options{})
		check.NoError(t, err)
		addr := netip.MustParseAddrPort("192.0.2.1:4791")
		cfg := Config{PathTimeout: time.Minute, CM: connection.Config{ACKTimeout: defaults.ACKTimeout}}
		e := &Endpoint{cfg: cfg, socket: socket, local: addr}
		e.reader = newReader(e, nil)
		s.q = newQueuePair(e, addr, ib.DefaultPKey, scriptedMTU)
		check.NoError(t, s.q.Connect(connection.Params{MTU: scriptedMTU}))
		s.q.Receive(func([]byte) {})
		e.running.Go(s.q.run)
		defer e.running.Wait()
		defer s.q.Stop(net.ErrClosed)
		test(t, s)
	})
}

func (s *scripted) WriteTo(datagram []byte, _ net.Addr) (int, error) {
	var p ib.Packet
	err := p.Parse(datagram)
	if p.Opcode == ib.Acknowledge {
		s.acks <- p.PSN
	}
	return len(datagram), err
}

// ask sends a message, which the peer acknowledges.
func (s *scripted) ask() {
	check.NoError(s.t, s.q.Send(nil, nil))
	s.batch(ib.Packet{Opcode: ib.Acknowledge, PSN: s.sent, AETH: ib.AETH{Syndrome: ib.ACK}})
	s.sent++
}

func (s *scripted) answer() {
	s.batch(ib.Packet{Opcode: ib.SendOnly, PSN: s.next, AckReq: true})
	s.next++
}

// batch reports whether it has left an ACK for the driver's flush.
func (s *scripted) batch(p ib.Packet) (kept bool) {
	s.q.deliver(time.Now(), &p, false)
	_, kept = s.q.endBatch(time.Now(), true)
	s.q.flush()
	return kept
}

func (s *scripted) wantAcks(want ...ib.PSN) {
	s.t.Helper()
	synctest.Wait()
	check.Equal(s.t, len(s.acks), len(want))
	for _, psn := range want {
		check.Equal(s.t, <-s.acks, psn)
	}
}

func TestOneAckCoversSeveralAnswers(t *testing.T) {
	withScripted(t, func(_ *testing.T, s *scripted) {
		for range maxLateAnswers + 1 {
			s.wantAcks()
			s.ask()
			s.answer()
		}
		s.wantAcks(maxLateAnswers)
		time.Sleep(time.Second)
		s.wantAcks()
	})
}

func TestAPeerWithAShortTimeoutGetsItsAckAtOnce(t *testing.T) {
	withScripted(t, func(_ *testing.T, s *scripted) {
		s.q.e.cfg.CM.ACKTimeout = 4 * time.Millisecond
		s.ask()
		s.answer()
		s.wantAcks(0)
	})
}

func TestALateAckLeaves(t *testing.T) {
	for name, cause := range map[string]func(*scripted){
		"at its deadline": func(*scripted) { time.Sleep(ackDelay) },
		"with a later message": func(s *scripted) {
			time.Sleep(ackDelay / 2)
			s.ask()
		},
		"with a second message": func(s *scripted) {
			s.ask()
			s.ask()
		},
		"for a duplicate": func(s *scripted) { s.batch(ib.Packet{Opcode: ib.SendOnly, AckReq: true}) },
	} {
		t.Run(name, func(t *testing.T) {
			withScripted(t, func(_ *testing.T, s *scripted) {
				s.ask()
				s.answer()
				s.wantAcks()
				cause(s)
				s.wantAcks(0)
			})
		})
	}
}

func TestALateAckFollowsNoReadOrNAK(t *testing.T) {
	for _, p := range []ib.Packet{{Opcode: ib.ReadRequest, PSN: 1}, {Opcode: ib.SendOnly, PSN: 2}} {
		withScripted(t, func(_ *testing.T, s *scripted) {
			s.ask()
			s.answer()
			s.batch(p)
			for len(s.acks) > 0 { // the NAKs
				<-s.acks
			}
			time.Sleep(ackDelay)
			s.wantAcks()
		})
	}
}

func TestABusyPeerGetsItsAckAtOnce(t *testing.T) {
	withScripted(t, func(t *testing.T, s *scripted) {
		s.ask()
		s.ask()
		s.answer()
		s.wantAcks(0)
		kept := s.batch(ib.Packet{Opcode: ib.SendFirst, PSN: 1, AckReq: true, Payload: make([]byte, scriptedMTU)})
		check.That(t, !kept, "an ACK within a message has waited for the flush")
		s.wantAcks(1)
	})
}
