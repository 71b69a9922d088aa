package mad_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

func TestCancel(t *testing.T) {
	run(t, silence, func(t *testing.T, e *mad.Engine, p *port) {
		tx := e.Start(t.Context(), peer, request)
		time.Sleep(200 * ms)
		tx.Cancel()
		result, err := tx.Wait()
		check.ErrorIs(t, err, context.Canceled)
		time.Sleep(time.Minute)
		check.That(t, result.Retries == 1 && len(p.sent) == 2, "got %+v after %d sends", result, len(p.sent))
	})
}

func TestSetTimeout(t *testing.T) {
	for _, timeout := range []time.Duration{50 * ms, time.Minute} { // shorter and longer than the attempts take
		run(t, silence, func(t *testing.T, e *mad.Engine, p *port) {
			tx := e.Start(t.Context(), peer, request)
			tx.SetTimeout(1010 * ms)
			time.Sleep(time.Second)
			tx.SetTimeout(timeout)
			_, err := tx.Wait()
			check.ErrorIs(t, err, mad.ErrTimeout)
			check.Equal(t, time.Since(p.start), time.Second+timeout)
			check.That(t, time.Since(p.start)-p.sent[len(p.sent)-1] <= time.Second, "it stopped trying: %v", p.sent)
			check.Equal(t, e.Stats().TimedOut, 1)
		})
	}
}

func TestLimitQueuesInOrder(t *testing.T) {
	var order []uint32
	script := func(p *port, to mad.Addr, m mad.Message) error {
		order = append(order, m.Modifier)
		time.AfterFunc(50*ms, func() { p.inject(to, m.Response(0, nil)) })
		return nil
	}
	run(t, script, func(t *testing.T, e *mad.Engine, p *port) {
		e.Limit(ib.ClassDM, mad.Limits{Outstanding: 1, Timeout: time.Minute})
		var txs []*mad.Transaction
		for i := range uint32(5) {
			r := request
			r.Modifier = i
			txs = append(txs, e.Start(t.Context(), peer, r))
			synctest.Wait()
		}
		txs[1].Cancel()
		txs[3].SetTimeout(75 * ms)
		for i, want := range []error{nil, context.Canceled, nil, mad.ErrTimeout, nil} {
			_, err := txs[i].Wait()
			check.ErrorIs(t, err, want)
		}
		check.DeepEqual(t, order, []uint32{0, 2, 4})
		check.DeepEqual(t, p.sent, []time.Duration{0, 50 * ms, 100 * ms})
		check.Equal(t, e.Stats().Queued, 4)
	})
}

func TestTapSeesEverything(t *testing.T) {
	script := func(p *port, to mad.Addr, m mad.Message) error {
		p.inbox <- datagram{to, []byte("junk")}
		p.inject(to, m.Response(0, nil))
		return nil
	}
	run(t, script, func(t *testing.T, e *mad.Engine, _ *port) {
		var seen []string
		e.SetTap(func(sent bool, peer mad.Addr, b []byte) { seen = append(seen, fmt.Sprint(sent, peer, len(b), b[3])) })
		_, err := e.Do(t.Context(), peer, request)
		check.NoError(t, err)
		check.DeepEqual(t, seen, []string{"true LID 3 256 1", "false LID 3 4 107", "false LID 3 256 129"})
	})
}
