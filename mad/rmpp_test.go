package mad_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

const getMulti = 0x14

var (
	server   = mad.Addr{LID: 1}
	getTable = mad.Message{Class: ib.ClassSA, Version: 2, Method: ib.MethodGetTable, Data: make([]byte, ib.SAHeaderLen)}
)

func payload(n int) []byte {
	b := make([]byte, ib.SAHeaderLen+n)
	for i := ib.RMPPHeaderLen; i < len(b); i++ {
		b[i] = byte(i % 251)
	}
	return b
}

func long(n int) mad.Message {
	return mad.Message{Class: ib.ClassSA, Version: 2, Method: getMulti, Data: payload(n), RMPP: true}
}

// pair is two engines. The server echoes a long request, and answers a plain one with Modifier bytes.
type pair struct {
	fakefabric.Subnet
	client, server *mad.Engine
	delay          time.Duration // of the server's answers
	served         chan error

	mu   sync.Mutex
	sent map[mad.LID][]ib.RMPPHeader
}

func runPair(t *testing.T, cfg mad.Config, test func(*testing.T, *pair)) {
	synctest.Test(t, func(t *testing.T) {
		var transfers sync.WaitGroup
		t.Cleanup(transfers.Wait)
		p := &pair{served: make(chan error, 100), sent: make(map[mad.LID][]ib.RMPPHeader)}
		p.client, p.server = p.Engine(t, 2, cfg), p.Engine(t, 1, cfg)
		p.drop(func(mad.LID, ib.RMPPHeader) bool { return false })
		serve := func(from mad.Addr, m mad.Message) {
			m.Method |= ib.MethodResponse
			if !m.RMPP {
				m.Data = payload(int(m.Modifier))
			}
			transfers.Go(func() {
				time.Sleep(p.delay)
				_, err := p.server.Transfer(context.Background(), from, m)
				p.served <- err
			})
		}
		p.server.Handle(ib.ClassSA, ib.MethodGetTable, serve)
		p.server.Handle(ib.ClassSA, getMulti, serve)
		test(t, p)
	})
}

func (p *pair) drop(drop func(from mad.LID, h ib.RMPPHeader) bool) {
	p.SetFilter(func(from, _ mad.LID, m *ib.MAD) bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.sent[from] = append(p.sent[from], m.RMPP())
		return drop(from, m.RMPP())
	})
}

// count returns how many datagrams of a type and segment a LID has sent.
func (p *pair) count(from mad.LID, kind ib.RMPPType, segment uint32) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, h := range p.sent[from] {
		if h.Type == kind && h.Segment == segment {
			n++
		}
	}
	return n
}

func (p *pair) wantLast(t *testing.T, from mad.LID, kind ib.RMPPType, status mad.RMPPStatus) {
	t.Helper()
	time.Sleep(ms)
	p.mu.Lock()
	defer p.mu.Unlock()
	last := p.sent[from][len(p.sent[from])-1]
	check.That(t, last.Type == kind && last.Status == status, "LID %d last sent %+v", from, last)
}

func (p *pair) table(ctx context.Context, n int) (mad.Result, error) {
	r := getTable
	r.Modifier = uint32(n)
	return p.client.Do(ctx, server, r)
}

func wantPayload(t *testing.T, r mad.Result, err error, n int) {
	t.Helper()
	check.NoError(t, err)
	check.That(t, r.Reply.RMPP && bytes.Equal(r.Reply.Data[ib.RMPPHeaderLen:], payload(n)[ib.RMPPHeaderLen:]),
		"got %d wrong bytes for %d", len(r.Reply.Data), n)
}

func TestTransfersUnderLoss(t *testing.T) {
	for seed := range uint64(20) {
		runPair(t, mad.Config{Attempts: 10}, func(t *testing.T, p *pair) {
			random := rand.New(rand.NewPCG(seed, 0))
			p.drop(func(mad.LID, ib.RMPPHeader) bool { return random.IntN(100) < int(seed%3)*5 })
			for _, n := range []int{0, 1, 199, 200, 201, 100_000} {
				r, err := p.table(t.Context(), n)
				wantPayload(t, r, err, n)
				r, err = p.client.Do(t.Context(), server, long(n))
				wantPayload(t, r, err, n)
				check.That(t, seed%3 != 0 || r.Retries == 0, "%d retries without loss", r.Retries)
			}
		})
	}
}

func TestRetryBudgetRefillsWithProgress(t *testing.T) {
	runPair(t, mad.Config{Attempts: 3}, func(t *testing.T, p *pair) {
		lost := make(map[uint32]int)
		p.drop(func(from mad.LID, h ib.RMPPHeader) bool { // two of three tries, in each of four windows
			if from != 2 || h.Type != ib.RMPPData || h.Segment%300 != 1 {
				return false
			}
			lost[h.Segment]++
			return lost[h.Segment] <= 2
		})
		r, err := p.client.Do(t.Context(), server, long(1000*200))
		wantPayload(t, r, err, 1000*200)
		check.Equal(t, r.Retries, 8)
		check.Equal(t, p.client.Stats().Retried, 8)
	})
}

func TestSenderGivesUp(t *testing.T) {
	runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
		p.drop(func(_ mad.LID, h ib.RMPPHeader) bool { return h.Type == ib.RMPPData && h.Segment == 3 })
		r, err := p.client.Do(t.Context(), server, long(1000))
		check.ErrorIs(t, err, mad.ErrTimeout)
		check.Equal(t, r.Retries, 6)
		p.wantLast(t, 2, ib.RMPPAbort, 126)

		_, err = p.table(t.Context(), 1000)
		check.Equal(t, *check.ErrorAs[*mad.AbortError](t, err), mad.AbortError{Status: 126, ByPeer: true})
	})
}

func TestReceiverHasADeadline(t *testing.T) {
	runPair(t, mad.Config{TransferTimeout: 2 * time.Second}, func(t *testing.T, p *pair) {
		p.drop(func(_ mad.LID, h ib.RMPPHeader) bool { return h.Type == ib.RMPPData && h.Segment == 3 })
		start := time.Now()
		r, err := p.table(t.Context(), 1000)
		check.ErrorIs(t, err, mad.ErrTimeout)
		check.That(t, time.Since(start).Round(ms) == 2*time.Second && r.Retries == 0,
			"got %+v after %v", r, time.Since(start))
		check.Equal(t, *check.ErrorAs[*mad.AbortError](t, <-p.served), mad.AbortError{Status: 118, ByPeer: true})

		_, err = p.client.Do(t.Context(), server, long(1000)) // an unsolicited transfer has one, too
		check.Equal(t, *check.ErrorAs[*mad.AbortError](t, err), mad.AbortError{Status: 118, ByPeer: true})
	})
}

func TestReceiverHasASizeLimit(t *testing.T) {
	for _, stated := range []bool{true, false} {
		runPair(t, mad.Config{MaxMessage: 10_000}, func(t *testing.T, p *pair) {
			if !stated {
				p.SetFilter(func(_, _ mad.LID, m *ib.MAD) bool {
					if m.RMPP().First {
						clear(m.Data[8:12])
					}
					return false
				})
			}
			r, err := p.table(t.Context(), 10_000)
			wantPayload(t, r, err, 10_000)
			check.NoError(t, <-p.served)
			for _, n := range []int{10_001, 1 << 20} {
				_, err = p.table(t.Context(), n)
				check.Equal(t, *check.ErrorAs[*mad.AbortError](t, err), mad.AbortError{Status: 1})
				check.Equal(t, *check.ErrorAs[*mad.AbortError](t, <-p.served), mad.AbortError{Status: 1, ByPeer: true})
			}
			if stated {
				p.wantLast(t, 2, ib.RMPPStop, 1)
				check.Equal(t, p.count(1, ib.RMPPData, 2), 2) // the longest was refused at its first segment
			}
		})
	}
}

func TestBadHeadersAreAborted(t *testing.T) {
	for _, tc := range []struct {
		kind    ib.RMPPType
		segment uint32
		spoil   func(*ib.RMPPHeader)
		want    mad.RMPPStatus
	}{
		{ib.RMPPData, 5, func(h *ib.RMPPHeader) { h.Length = 221 }, 119},
		{ib.RMPPData, 5, func(h *ib.RMPPHeader) { h.Length = 19 }, 119},
		{ib.RMPPData, 1, func(h *ib.RMPPHeader) { h.First = false }, 120},
		{ib.RMPPData, 2, func(h *ib.RMPPHeader) { h.First = true }, 120},
		{ib.RMPPData, 2, func(h *ib.RMPPHeader) { h.Type = 9 }, 121},
		{ib.RMPPAck, 1, func(h *ib.RMPPHeader) { h.Length = 0 }, 122},
		{ib.RMPPAck, 1, func(h *ib.RMPPHeader) { h.Segment = 2 }, 123},
		{ib.RMPPData, 2, func(h *ib.RMPPHeader) { h.Status = 1 }, 124},
		{ib.RMPPData, 1, func(h *ib.RMPPHeader) { h.Version = 2 }, 125},
	} {
		runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
			p.SetFilter(func(_, _ mad.LID, m *ib.MAD) bool {
				if h := m.RMPP(); h.Type == tc.kind && h.Segment == tc.segment {
					tc.spoil(&h)
					h.Append(m.Data[:0])
				}
				return false
			})
			_, err := p.table(t.Context(), 1000)
			check.Equal(t, *check.ErrorAs[*mad.AbortError](t, err),
				mad.AbortError{Status: tc.want, ByPeer: tc.kind == ib.RMPPAck})
			check.Equal(t, check.ErrorAs[*mad.AbortError](t, <-p.served).Status, tc.want)
		})
	}
}

func TestDirectionSwitchReplacesTheTimer(t *testing.T) {
	runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
		p.delay = 2 * time.Second
		r, err := p.client.Do(t.Context(), server, long(1000))
		wantPayload(t, r, err, 1000)
		check.Equal(t, p.count(2, ib.RMPPData, 5), 1) // the request was never repeated,
		check.Equal(t, p.count(2, ib.RMPPAck, 0), 4)  // but the switch was, at 0, 0.1, 0.5 and 1.4 s

		p.drop(func(from mad.LID, h ib.RMPPHeader) bool { return from == 2 && h.Type == ib.RMPPAck && h.Segment > 0 })
		start := time.Now()
		_, err = p.client.Do(t.Context(), server, long(1000))
		check.NoError(t, err)
		check.Equal(t, time.Since(start).Round(ms), p.delay) // the response used the switch's window, and needed no ACK
	})
}

func TestRepeatedFinalACKRepeatsTheSwitch(t *testing.T) {
	runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
		p.delay = 50 * ms
		var final []byte
		p.server.SetTap(func(sent bool, _ mad.Addr, b []byte) {
			if sent && final == nil {
				final = bytes.Clone(b)
			}
		})
		tx := p.client.Start(t.Context(), server, long(1))
		time.Sleep(ms)
		synctest.Wait()
		var m ib.MAD
		check.NoError(t, m.Parse(final))
		check.NoError(t, p.server.Send(mad.Addr{LID: 2}, mad.FromWire(m, false)))
		r, err := tx.Wait()
		wantPayload(t, r, err, 1)
		check.Equal(t, p.count(2, ib.RMPPAck, 0), 2)
	})
}

func TestLostFinalACKs(t *testing.T) {
	runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
		lost := 0
		p.drop(func(from mad.LID, h ib.RMPPHeader) bool {
			if from == 2 && h.Type == ib.RMPPAck && h.Segment == 5 {
				lost++
				return lost == 1
			}
			return from == 1 && h.Type == ib.RMPPAck && h.Segment == 5 // the response must stand in for these
		})
		r, err := p.client.Do(t.Context(), server, long(1000))
		wantPayload(t, r, err, 1000)
		check.Equal(t, r.Retries, 0)
		check.NoError(t, <-p.served) // after the transaction had ended
	})
}

func TestBusyAfterATransferIsAskedAfresh(t *testing.T) {
	for _, request := range []mad.Message{getTable, long(0)} {
		runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
			var first mad.TID
			p.SetFilter(func(from, _ mad.LID, m *ib.MAD) bool {
				first = cmp.Or(first, m.TID)
				if from == 1 && m.TID == first {
					m.Status = ib.StatusBusy
				}
				return false
			})
			r, err := p.client.Do(t.Context(), server, request)
			wantPayload(t, r, err, 0)
			check.Equal(t, r.Retries, 1)
		})
	}
}

func TestCancelAndCloseInterruptTransfers(t *testing.T) {
	runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
		p.drop(func(_ mad.LID, h ib.RMPPHeader) bool { return h.Type == ib.RMPPData && h.Segment == 3 })
		ctx, cancel := context.WithTimeout(t.Context(), 50*ms)
		defer cancel()
		_, err := p.table(ctx, 1000)
		check.ErrorIs(t, err, context.DeadlineExceeded)
		check.Equal(t, check.ErrorAs[*mad.AbortError](t, <-p.served).Status, 127)

		table := getTable
		table.Modifier = 1000
		receiving := p.client.Start(t.Context(), server, table)
		sending := p.client.Start(t.Context(), server, long(1000))
		time.Sleep(ms)
		start := time.Now()
		check.NoError(t, errors.Join(p.client.Close(), p.server.Close()))
		_, err = receiving.Wait()
		check.ErrorIs(t, err, net.ErrClosed)
		_, err = sending.Wait()
		check.ErrorIs(t, err, net.ErrClosed)
		check.ErrorIs(t, <-p.served, net.ErrClosed)
		check.Equal(t, time.Since(start), 0)
	})
}

func TestUnsolicitedTransfersAreBounded(t *testing.T) {
	runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
		p.drop(func(_ mad.LID, h ib.RMPPHeader) bool { return h.Type == ib.RMPPData && h.Segment == 2 })
		var stalled []*mad.Transaction
		for range 8 {
			stalled = append(stalled, p.client.Start(t.Context(), server, long(1000)))
		}
		time.Sleep(ms)
		_, err := p.client.Do(t.Context(), server, long(1))
		check.Equal(t, check.ErrorAs[*mad.AbortError](t, err).Status, 1)
		for _, tx := range stalled {
			tx.Cancel()
			_, _ = tx.Wait()
		}
		_, err = p.client.Do(t.Context(), server, long(1))
		check.NoError(t, err)
	})
}

func TestRMPPNeedsItsClassHeader(t *testing.T) {
	runPair(t, mad.Config{}, func(t *testing.T, p *pair) {
		for _, m := range []mad.Message{{Class: ib.ClassCM, Data: payload(0), RMPP: true}, {Class: ib.ClassSA, RMPP: true}} {
			_, err := p.client.Do(t.Context(), server, m)
			check.ErrorHas(t, err, "RMPP needs")
		}
	})
}
