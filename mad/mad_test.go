package mad_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

const ms = time.Millisecond

var (
	peer    = mad.Addr{LID: 3, QPN: 1, PKey: 0xffff}
	request = mad.Message{Class: ib.ClassDM, Version: 1, Method: ib.MethodGet, Attribute: 0x10}
)

type datagram struct {
	addr mad.Addr
	data []byte
}

// port hands what is sent to a script.
type port struct {
	script func(p *port, to mad.Addr, m mad.Message) error
	inbox  chan datagram
	closed chan struct{}
	start  time.Time

	mu     sync.Mutex
	sent   []time.Duration
	waited time.Duration
}

func (p *port) Send(to mad.Addr, b []byte, wait time.Duration) error {
	var m ib.MAD
	if err := m.Parse(b); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sent = append(p.sent, time.Since(p.start))
	p.waited += wait
	return p.script(p, to, mad.FromWire(m, false))
}

func (p *port) Recv(b []byte) (int, mad.Addr, error) {
	select {
	case d := <-p.inbox:
		return copy(b, d.data), d.addr, nil
	case <-p.closed:
		return 0, mad.Addr{}, errors.New("port closed")
	}
}

func (p *port) Close() error {
	close(p.closed)
	return nil
}

func (p *port) inject(from mad.Addr, m mad.Message) {
	p.inbox <- datagram{from, mad.Encode(m)}
}

func run(t *testing.T, script func(*port, mad.Addr, mad.Message) error, test func(*testing.T, *mad.Engine, *port)) {
	synctest.Test(t, func(t *testing.T) {
		p := &port{script: script, inbox: make(chan datagram, 1<<16), closed: make(chan struct{}), start: time.Now()}
		e := mad.New(p, mad.Config{})
		defer e.Close()
		test(t, e, p)
	})
}

func silence(*port, mad.Addr, mad.Message) error { return nil }

func TestWaitsGrowWithTheSquare(t *testing.T) {
	run(t, silence, func(t *testing.T, e *mad.Engine, p *port) {
		result, err := e.Do(t.Context(), peer, request)
		check.ErrorIs(t, err, mad.ErrTimeout)
		check.Equal(t, result.Retries, 6)
		check.DeepEqual(t, p.sent, []time.Duration{0, 100 * ms, 500 * ms, 1400 * ms, 2400 * ms, 3400 * ms, 4400 * ms})
		check.Equal(t, time.Since(p.start), 5400*ms)
		check.Equal(t, p.waited, 5400*ms)
		check.Equal(t, e.Stats(), mad.Stats{Sent: 7, Retried: 6, TimedOut: 1})
	})
}

func TestStraysAreCountedAndChangeNothing(t *testing.T) {
	script := func(p *port, to mad.Addr, m mad.Message) error {
		reply := m.Response(0, []byte{byte(len(p.sent))})
		if len(p.sent) == 1 {
			otherTID, otherClass, otherAttribute := reply, reply, reply
			otherTID.TID++
			otherClass.Class++
			otherAttribute.Attribute++
			for _, stray := range []mad.Message{otherTID, otherClass, otherAttribute} {
				p.inject(to, stray)
			}
			p.inject(mad.Addr{LID: 4}, reply)
			p.inbox <- datagram{to, mad.Encode(reply)[:255]}
			return nil
		}
		reply.TID |= 0xabcd << 32 // as umad does
		p.inject(to, reply)
		p.inject(to, m.Response(0, []byte{99}))
		return nil
	}
	run(t, script, func(t *testing.T, e *mad.Engine, p *port) {
		result, err := e.Do(t.Context(), peer, request)
		check.NoError(t, err)
		check.That(t, result.Reply.Data[0] == 2 && result.Retries == 1, "got %+v", result)
		check.Equal(t, time.Since(p.start), 100*ms)
		synctest.Wait()
		check.Equal(t, e.Stats().Dropped, 6)
	})
}

func TestBusyIsAskedAgainAfterAPause(t *testing.T) {
	for busyAnswers, want := range map[int]mad.Status{2: 0, 7: ib.StatusBusy} {
		script := func(p *port, to mad.Addr, m mad.Message) error {
			status := ib.StatusBusy
			if len(p.sent) > busyAnswers {
				status = 0
			}
			p.inject(to, m.Response(status, nil))
			return nil
		}
		run(t, script, func(t *testing.T, e *mad.Engine, p *port) {
			result, err := e.Do(t.Context(), peer, request)
			check.DeepEqual(t, p.sent[:3], []time.Duration{0, 100 * ms, 500 * ms})
			check.Equal(t, result.Retries, min(busyAnswers, 6))
			if want == 0 {
				check.NoError(t, err)
			} else {
				check.Equal(t, check.ErrorAs[*mad.StatusError](t, err).Status, want)
			}
		})
	}
}

func redirect(m mad.Message, r ib.Redirect) mad.Message {
	return m.Response(ib.StatusRedirect, r.Append(make([]byte, ib.ClassHeaderLen(m.Class))))
}

func TestRedirect(t *testing.T) {
	elsewhere := mad.Addr{LID: 9, QPN: 77, PKey: 0x8001, SL: 2}
	script := func(p *port, to mad.Addr, m mad.Message) error {
		if to == elsewhere {
			p.inject(to, m.Response(0, []byte{1}))
			return nil
		}
		for range 2 { // the duplicate must not answer the next hop
			p.inject(to, redirect(m, ib.Redirect{LID: 9, QPN: 77, PKey: 0x8001, SL: 2, QKey: ib.GSIQKey}))
		}
		return nil
	}
	run(t, script, func(t *testing.T, e *mad.Engine, p *port) {
		result, err := e.Do(t.Context(), peer, request)
		check.NoError(t, err)
		check.That(t, result.Reply.Data[0] == 1 && len(p.sent) == 2, "got %+v after %d sends", result, len(p.sent))
	})
}

func TestRedirectsThatCannotBeFollowed(t *testing.T) {
	for want, r := range map[string]ib.Redirect{"redirected": {LID: 3}, "Q_Key": {LID: 9, QKey: 5}} {
		script := func(p *port, to mad.Addr, m mad.Message) error {
			p.inject(to, redirect(m, r))
			return nil
		}
		run(t, script, func(t *testing.T, e *mad.Engine, p *port) {
			_, err := e.Do(t.Context(), peer, request)
			check.ErrorHas(t, err, want)
			check.That(t, len(p.sent) <= 5, "%d sends", len(p.sent))
		})
	}
}

func TestSendErrorIsReportedAsItself(t *testing.T) {
	script := func(p *port, _ mad.Addr, _ mad.Message) error {
		if len(p.sent) == 3 {
			return syscall.ENETDOWN
		}
		return nil
	}
	run(t, script, func(t *testing.T, e *mad.Engine, p *port) {
		result, err := e.Do(t.Context(), peer, request)
		check.ErrorIs(t, err, syscall.ENETDOWN)
		check.That(t, !errors.Is(err, mad.ErrTimeout) && result.Retries == 1 && time.Since(p.start) == 500*ms,
			"got %+v, %v", result, err)
	})
}

func TestContextBoundsTheRetries(t *testing.T) {
	run(t, silence, func(t *testing.T, e *mad.Engine, p *port) {
		ctx, cancel := context.WithTimeout(t.Context(), 700*ms)
		defer cancel()
		result, err := e.Do(ctx, peer, request)
		check.ErrorIs(t, err, context.DeadlineExceeded)
		check.That(t, result.Retries == 2 && time.Since(p.start) == 700*ms, "got %+v", result)
	})
}

func TestCloseWakesEveryWaiter(t *testing.T) {
	run(t, silence, func(t *testing.T, e *mad.Engine, p *port) {
		errs := make(chan error)
		for range 100 {
			go func() {
				_, err := e.Do(t.Context(), peer, request)
				errs <- err
			}()
		}
		synctest.Wait()
		check.NoError(t, e.Close())
		for range 100 {
			check.ErrorIs(t, <-errs, net.ErrClosed)
		}
		check.Equal(t, time.Since(p.start), 0)
	})
}

func TestUnsolicited(t *testing.T) {
	var answers []mad.Status
	script := func(_ *port, _ mad.Addr, m mad.Message) error {
		answers = append(answers, m.Status)
		return nil
	}
	run(t, script, func(t *testing.T, e *mad.Engine, p *port) {
		var got []uint32
		e.Handle(ib.ClassCM, ib.MethodSend, func(_ mad.Addr, m mad.Message) { got = append(got, m.Modifier) })
		p.inject(peer, mad.Message{Class: ib.ClassCM, Method: ib.MethodSend, Modifier: 1})
		p.inject(peer, mad.Message{Class: ib.ClassDM, Method: ib.MethodSend, Modifier: 2})
		p.inject(peer, request)
		synctest.Wait()
		check.DeepEqual(t, got, []uint32{1})
		check.DeepEqual(t, answers, []mad.Status{ib.StatusBadAttribute})
	})
}

// Each of many transactions in flight gets its own answer, once, and knows how often it asked.
func TestManyInFlightOverABadPort(t *testing.T) {
	const transactions = 2000
	for seed := range uint64(5) {
		random, asked := rand.New(rand.NewPCG(seed, 0)), make([]int, transactions)
		script := func(p *port, to mad.Addr, m mad.Message) error {
			asked[m.Modifier]++
			for range random.IntN(3) {
				time.AfterFunc(time.Duration(random.Int64N(int64(time.Second))), func() { p.inject(to, m.Response(0, nil)) })
			}
			return nil
		}
		run(t, script, func(t *testing.T, e *mad.Engine, _ *port) {
			results, errs := make([]mad.Result, transactions), make([]error, transactions)
			var wg sync.WaitGroup
			for i := range transactions {
				wg.Go(func() {
					r := request
					r.Modifier = uint32(i)
					results[i], errs[i] = e.Do(t.Context(), peer, r)
				})
			}
			wg.Wait()
			for i, r := range results {
				answered := errs[i] == nil && int(r.Reply.Modifier) == i
				check.That(t, answered || errors.Is(errs[i], mad.ErrTimeout) && asked[i] == 7,
					"seed %d: %d got %+v, %v", seed, i, r, errs[i])
				check.Equal(t, r.Retries, asked[i]-1)
			}
			check.That(t, e.Stats().TimedOut < transactions/100, "seed %d: %+v", seed, e.Stats())
		})
	}
}
