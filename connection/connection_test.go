package connection_test

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

const service connection.ServiceID = 0x66

var peer = testbed.Entry.Addr

// accept listens at addr, replies with the first bytes of each request, and yields the connections.
func accept(b *testbed.Bed, addr netip.Addr, id connection.ServiceID, cfg roce.Config) <-chan *connection.Conn {
	conns := make(chan *connection.Conn, 16)
	b.Endpoint(addr, cfg).CM().Listen(id, func(o *connection.Offer) {
		if c, err := o.Accept(o.Private[:5]); err == nil {
			conns <- c
		}
	})
	return conns
}

func dial(t *testing.T, b *testbed.Bed, id connection.ServiceID) *connection.Conn {
	t.Helper()
	c, reply, err := b.Initiator.CM().Dial(t.Context(), peer, id, []byte("hello"))
	check.NoError(t, err)
	check.Equal(t, string(reply[:5]), "hello")
	return c
}

func wantDelivery(t *testing.T, from, to *connection.Conn) {
	t.Helper()
	got := make(chan []byte, 1)
	to.Receive(func(message []byte) { got <- append([]byte{}, message...) })
	want := testbed.Random(10000)
	check.NoError(t, from.Send(want, nil))
	check.DeepEqual(t, <-got, want)
}

// watch passes each CM message to fate.
func watch(b *testbed.Bed, fate func(m ib.MAD) []time.Duration) {
	b.SetFault(func(_, _ netip.Addr, datagram []byte) []time.Duration {
		var p ib.Packet
		var m ib.MAD
		if p.Parse(datagram) != nil || p.Opcode != ib.UDSendOnly || m.Parse(p.Payload) != nil {
			return simnet.Pass
		}
		return fate(m)
	})
}

func TestBothFlavours(t *testing.T) {
	for _, id := range []connection.ServiceID{service, connection.PortService(5555)} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			conns := accept(b, testbed.TargetIP, id, roce.Config{})
			active, passive := dial(t, b, id), <-conns
			wantDelivery(t, active, passive)
			wantDelivery(t, passive, active)
			check.NoError(t, active.Close())
			check.ErrorIs(t, passive.Err(), connection.ErrDisconnected)
			check.ErrorIs(t, active.Send(nil, nil), net.ErrClosed)

			_, _, err := b.Initiator.CM().Dial(t.Context(), peer, id+1, nil)
			check.Equal(t, check.ErrorAs[*connection.RejectError](t, err).Reason, ib.RejectInvalidServiceID)
		})
	}
}

func TestEachMessageMayBeLostOrRepeated(t *testing.T) {
	for _, attribute := range []mad.Attribute{ib.AttrREQ, ib.AttrREP, ib.AttrRTU, ib.AttrDREQ, ib.AttrDREP} {
		for _, fate := range [][]time.Duration{nil, {simnet.Latency, 2 * simnet.Latency, time.Second, time.Minute}} {
			testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
				conns, met := accept(b, testbed.TargetIP, service, roce.Config{}), false
				watch(b, func(m ib.MAD) []time.Duration {
					if m.Attribute != attribute || met {
						return simnet.Pass
					}
					met = true
					return fate
				})
				active, passive := dial(t, b, service), <-conns
				time.Sleep(10 * time.Second)
				wantDelivery(t, active, passive)
				check.NoError(t, active.Close())
				offers := 0
				watch(b, func(m ib.MAD) []time.Duration {
					if m.Attribute == ib.AttrREP {
						offers++
					}
					return simnet.Pass
				})
				time.Sleep(2 * time.Minute)
				b.SetFault(nil)
				check.That(t, met && offers == 0, "attribute %x: a late copy began %d connections", attribute, offers)
			})
		}
	}
}

func TestCrossingDisconnects(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		conns := accept(b, testbed.TargetIP, service, roce.Config{})
		active := dial(t, b, service)
		passive := <-conns
		start := time.Now()
		passive.Abort(net.ErrClosed)
		check.NoError(t, active.Close())
		check.NoError(t, passive.Close())
		check.Equal(t, time.Since(start), simnet.Latency)
	})
}

func TestSilence(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		distinct, start := make(map[string]int), time.Now()
		watch(b, func(m ib.MAD) []time.Duration {
			if m.Attribute == ib.AttrREQ {
				distinct[string(m.Append(nil))]++
			}
			return nil
		})
		_, _, err := b.Initiator.CM().Dial(t.Context(), peer, service, nil)
		check.ErrorIs(t, err, connection.ErrTimeout)
		check.ErrorHas(t, err, "16 attempts")
		check.That(t, len(distinct) == 1 && time.Since(start) == 16*ib.Timeout(16).Duration(),
			"%d different REQs in %v", len(distinct), time.Since(start))

		b.SetFault(nil)
		accept(b, testbed.TargetIP, service, roce.Config{})
		c := dial(t, b, service)
		watch(b, func(ib.MAD) []time.Duration { return nil })
		check.ErrorIs(t, c.Close(), connection.ErrTimeout)
	})
}

func TestMRAExtendsTheWaitButNotForEver(t *testing.T) {
	for delay, want := range map[time.Duration]error{20 * time.Second: nil, time.Hour: connection.ErrTimeout} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			b.Endpoint(testbed.TargetIP, roce.Config{}).CM().Listen(service, func(o *connection.Offer) {
				time.Sleep(delay)
				_, _ = o.Accept(nil)
			})
			_, _, err := b.Initiator.CM().Dial(t.Context(), peer, service, nil)
			check.ErrorIs(t, err, want)
		})
	}
}

func cancelDial(t *testing.T, b *testbed.Bed) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), simnet.Latency*3/2)
	defer cancel()
	_, _, err := b.Initiator.CM().Dial(ctx, peer, service, nil)
	check.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestCancelledDialDisconnectsAPeerThatHasReplied(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		conns := accept(b, testbed.TargetIP, service, roce.Config{})
		cancelDial(t, b)
		testbed.Settle()
		check.Equal(t, len(conns), 1)
		check.ErrorIs(t, (<-conns).Err(), connection.ErrDisconnected)
	})
}

func TestEveryDialThatEndsEarlyDisconnectsAPeerThatReplies(t *testing.T) {
	const slow = 50 * time.Millisecond
	for name, end := range map[string]func(*testing.T, *testbed.Bed){
		"out of attempts": func(t *testing.T, b *testbed.Bed) {
			cfg := roce.Config{CM: connection.Config{Timeout: slow / 5, Attempts: 1}}
			_, _, err := b.Endpoint(netip.MustParseAddr("192.0.2.9"), cfg).CM().Dial(t.Context(), peer, service, nil)
			check.ErrorIs(t, err, connection.ErrTimeout)
		},
		"closed": func(t *testing.T, b *testbed.Bed) {
			cancelDial(t, b)
			check.NoError(t, b.Initiator.Close())
		},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
				conns := accept(b, testbed.TargetIP, service, roce.Config{})
				b.SetFault(func(from, _ netip.Addr, _ []byte) []time.Duration {
					if from == testbed.TargetIP {
						return []time.Duration{slow}
					}
					return simnet.Pass
				})
				end(t, b)
				conn := <-conns
				<-conn.Done()
				check.ErrorIs(t, conn.Err(), connection.ErrDisconnected)
			})
		})
	}
}

func TestCancelledDialRejectsAPeerThatHasNot(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		accepted := make(chan error)
		b.Endpoint(testbed.TargetIP, roce.Config{}).CM().Listen(service, func(o *connection.Offer) {
			time.Sleep(2 * time.Second)
			_, err := o.Accept(nil)
			accepted <- err
		})
		cancelDial(t, b)
		check.Equal(t, check.ErrorAs[*connection.RejectError](t, <-accepted).Reason, ib.RejectTimeout)
	})
}

func TestRejectionsThatSuggestAnotherTry(t *testing.T) {
	elsewhere := netip.MustParseAddr("192.0.2.9")
	gid := elsewhere.As16()
	for _, rej := range []connection.RejectError{
		{Reason: ib.RejectCMRedirect, Info: (&ib.Redirect{GID: gid, QPN: 1, PKey: 0xffff}).Append(nil)},
		{Reason: ib.RejectPortRedirect, Info: gid[:]},
	} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			b.Endpoint(testbed.TargetIP, roce.Config{}).CM().Listen(service, func(o *connection.Offer) { o.Reject(&rej) })
			conns := accept(b, elsewhere, service, roce.Config{MTU: 1024}) // which rejects our MTU first
			wantDelivery(t, dial(t, b, service), <-conns)
		})
	}
}

func TestRedialsAreFreshAndBounded(t *testing.T) {
	self := testbed.TargetIP.As16()
	for _, tc := range []struct {
		rej  connection.RejectError
		want int
	}{
		{connection.RejectError{Reason: ib.RejectStale}, 7},
		{connection.RejectError{Reason: ib.RejectPortRedirect, Info: self[:]}, 7},
		{connection.RejectError{Reason: ib.RejectPortRedirect}, 1},
		{connection.RejectError{Reason: ib.RejectCMRedirect, Info: self[:]}, 1},
		{connection.RejectError{Reason: ib.RejectInvalidMTU}, 5},
		{connection.RejectError{Reason: ib.RejectConsumer, Private: []byte{9}}, 1},
	} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			b.Endpoint(testbed.TargetIP, roce.Config{}).CM().Listen(service, func(o *connection.Offer) { o.Reject(&tc.rej) })
			var reqs []ib.REQ
			watch(b, func(m ib.MAD) []time.Duration {
				if req := new(ib.REQ); m.Attribute == ib.AttrREQ && req.Parse(m.Data) == nil {
					reqs = append(reqs, *req)
				}
				return simnet.Pass
			})
			_, _, err := b.Initiator.CM().Dial(t.Context(), peer, service, nil)
			got := check.ErrorAs[*connection.RejectError](t, err)
			check.Equal(t, got.Reason, tc.rej.Reason)
			check.DeepEqual(t, got.Private[:len(tc.rej.Private)], tc.rej.Private)
			check.Equal(t, len(reqs), tc.want)
			first, last := reqs[0], reqs[len(reqs)-1]
			check.That(t, tc.want == 1 ||
				first.Local != last.Local && first.QPN != last.QPN && first.StartingPSN != last.StartingPSN, "IDs were reused")
		})
	}
}

func TestOnlyThePeerCanDisconnect(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		var req ib.REQ
		var rep ib.REP
		dreps := 0
		watch(b, func(m ib.MAD) []time.Duration {
			switch m.Attribute {
			case ib.AttrREQ:
				_ = req.Parse(m.Data)
			case ib.AttrREP:
				_ = rep.Parse(m.Data)
			case ib.AttrDREP:
				dreps++
			}
			return simnet.Pass
		})
		conns := accept(b, testbed.TargetIP, service, roce.Config{})
		active, passive := dial(t, b, service), <-conns
		send := func(from *roce.Endpoint, attribute mad.Attribute, data []byte) {
			check.NoError(t, from.MAD().Send(peer, mad.Message{
				Class: ib.ClassCM, Version: 2, Method: ib.MethodSend, Attribute: attribute, Data: data,
			}))
			testbed.Settle()
		}
		ids := ib.CommIDs{Local: req.Local, Remote: rep.Local}
		send(b.Endpoint(netip.MustParseAddr("192.0.2.9"), roce.Config{}), ib.AttrDREQ,
			(&ib.DREQ{CommIDs: ids, RemoteQPN: rep.QPN}).Append(nil))
		send(b.Initiator, ib.AttrDREQ, (&ib.DREQ{CommIDs: ids, RemoteQPN: rep.QPN + 1}).Append(nil))
		wantDelivery(t, active, passive)
		check.Equal(t, dreps, 1) // an unknown connection gets its DREP

		req.Local++ // a restarted peer that reuses its queue pair
		send(b.Initiator, ib.AttrREQ, req.Append(nil))
		check.ErrorIs(t, active.Err(), connection.ErrDisconnected)
	})
}
