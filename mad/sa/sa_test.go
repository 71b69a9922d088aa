package sa_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
)

var sm = mad.Addr{LID: 1}

// replay answers every request with the same datagrams.
func replay(t *testing.T, test func(*testing.T, *sa.Client), answers ...ib.MAD) {
	synctest.Test(t, func(t *testing.T) {
		var subnet fakefabric.Subnet
		server := subnet.Engine(t, 1, mad.Config{})
		for _, method := range []mad.Method{ib.MethodGet, ib.MethodGetTable} {
			server.Handle(ib.ClassSA, method, func(from mad.Addr, m mad.Message) {
				for _, a := range answers {
					m.Method = a.Method
					m.Status = a.Status
					m.Data = a.Data
					check.NoError(t, server.Send(from, m))
				}
			})
		}
		test(t, sa.New(subnet.Engine(t, 2, mad.Config{}), sm, sa.Config{}))
	})
}

func TestOpenSMsTables(t *testing.T) {
	mads := wiretest.OpenSM(t)
	replay(t, func(t *testing.T, c *sa.Client) {
		nodes, err := c.Nodes(t.Context())
		check.NoError(t, err)
		var names []string
		for _, n := range nodes {
			names = append(names, n.Description)
		}
		check.DeepEqual(t, names, []string{"h1", "leaf0", "spine", "h2", "h3", "h4"})
	}, mads[1:5]...)
	replay(t, func(t *testing.T, c *sa.Client) {
		ports, err := c.Ports(t.Context(), sa.IsDM)
		check.That(t, err == nil && len(ports) == 2 && ports[1].LID == 4, "got %v, %v", ports, err)
	}, mads[10])
}

func TestOddTables(t *testing.T) {
	table := func(status mad.Status, stride, length int) ib.MAD {
		data := (&ib.SAHeader{Stride: stride}).Append(nil)
		(&ib.RMPPHeader{
			Version: 1, Type: ib.RMPPData, Active: true, First: true, Last: true, Segment: 1, Length: uint32(20 + length),
		}).Append(data[:0])
		return ib.MAD{Method: 0x92, Status: status, Data: data}
	}
	for _, tc := range []struct {
		answer  ib.MAD
		records int
		err     error
	}{
		{table(0, 0, 0), 0, nil},
		{table(0, 0, 200), 0, nil},
		{table(ib.StatusNoRecords, 112, 0), 0, nil},
		{table(0, 112, 108), 1, nil},
		{table(0, 112, 200), 1, nil},
		{table(0, 8, 200), 0, wire.ErrTruncated},
	} {
		replay(t, func(t *testing.T, c *sa.Client) {
			nodes, err := c.Nodes(t.Context())
			check.ErrorIs(t, err, tc.err)
			check.Equal(t, len(nodes), tc.records)
		}, tc.answer)
	}
	replay(t, func(t *testing.T, c *sa.Client) {
		_, err := c.Path(t.Context(), sa.PathRecord{SLID: 2, DLID: 9})
		check.ErrorIs(t, err, sa.ErrNoRecords)
	}, ib.MAD{Method: ib.MethodGetResp, Status: ib.StatusNoRecords})
}

func TestCongestionControl(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const service, timeout = 60 * time.Millisecond, 200 * time.Millisecond
		var subnet fakefabric.Subnet
		var inSA, most atomic.Int64
		server := subnet.Engine(t, 1, mad.Config{})
		client := subnet.Engine(t, 2, mad.Config{})
		server.Handle(ib.ClassSA, ib.MethodGet, func(from mad.Addr, m mad.Message) {
			most.Store(max(most.Load(), inSA.Add(1)))
			time.AfterFunc(service, func() {
				inSA.Add(-1)
				_ = server.Send(from, m.Response(0, nil))
			})
		})
		start := time.Now()
		answered, err := fanout.Collect(100, make([]int, 100), func(int) (sa.ClassPortInfo, error) {
			return sa.New(client, sm, sa.Config{Outstanding: 4, Timeout: timeout}).ClassPortInfo(t.Context())
		})
		check.ErrorIs(t, err, mad.ErrTimeout)
		check.ErrorHas(t, err, "queued behind 4 requests")
		check.Equal(t, len(answered), 4*int(timeout/service))
		check.Equal(t, time.Since(start), timeout) // the time in the queue has counted
		check.Equal(t, most.Load(), 4)
		stats := client.Stats()
		check.That(t, stats.Sent == 16 && stats.Queued == 96, "what expired in the queue was sent: %+v", stats)
		time.Sleep(service)
	})
}

func TestSlowSAGetsLittleMoreLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const latency, requests = 6 * time.Second, 100
		var subnet fakefabric.Subnet
		server := subnet.Engine(t, 1, mad.Config{})
		client := subnet.Engine(t, 2, mad.Config{})
		server.Handle(ib.ClassSA, ib.MethodGet, func(from mad.Addr, m mad.Message) {
			time.AfterFunc(latency, func() { _ = server.Send(from, m.Response(0, nil)) })
		})
		c := sa.New(client, sm, sa.Config{Timeout: 10 * time.Minute})
		_, err := c.ClassPortInfo(t.Context())
		check.NoError(t, err)
		_, err = fanout.Collect(requests, make([]int, requests), func(int) (sa.ClassPortInfo, error) {
			return c.ClassPortInfo(t.Context())
		})
		check.NoError(t, err)
		check.Equal(t, client.Stats().Retried, 3) // all before its pace was known
		time.Sleep(latency)
	})
}
