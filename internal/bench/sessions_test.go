//go:build lab

package bench_test

import (
	"context"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/bench"
	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// logIn starts a target, and opens sessions to it from one socket, as the daemon does.
func logIn(b *testing.B, sessions int) (disks []*session.LUN) {
	program, disk := prepare(b)
	serve(b, program, "target", "--listen", "127.0.0.1", disk)
	endpoint, err := roce.Open(netip.MustParseAddr("127.0.0.2"), roce.Config{})
	check.NoError(b, err)
	b.Cleanup(func() { _ = endpoint.Close() })
	addr := mad.Addr{GID: netip.MustParseAddr("127.0.0.1").As16()}
	controllers, err := ioc.Query(b.Context(), endpoint.MAD(), addr)
	check.NoError(b, err)
	target := login.NewTarget(addr, controllers[0], controllers[0].Services[0])
	target.Service = connection.PortService(5555)
	for i := range sessions {
		dial := func(ctx context.Context) (*login.Conn, error) {
			return login.Dial(ctx, endpoint.CM(), login.Identity{GUID: mad.GUID(1 + i)}, target, login.Config{})
		}
		conn, err := dial(b.Context())
		check.NoError(b, err)
		s := session.NewRecovering(conn, session.Config{}, session.Recovery{Redial: dial})
		b.Cleanup(func() { _ = s.Close() })
		luns, err := s.LUNs(b.Context())
		check.NoError(b, err)
		disks = append(disks, luns[0])
	}
	return disks
}

// together returns the sum of the disks' IOPS, and the slowest one's share of their mean.
func (w work) together(b *testing.B, disks []*session.LUN) (iops, fairness float64) {
	operations := make([]int64, len(disks))
	elapsed := make([]time.Duration, len(disks))
	job := bench.Work{Size: fileSize, BlockSize: w.size, Depth: w.depth, Random: w.random, Duration: turn}
	memory := make([][]byte, len(disks))
	for i := range memory {
		memory[i] = job.Memory()
	}
	var group errgroup.Group
	for i, disk := range disks {
		group.Go(func() error {
			r, err := bench.Run(b.Context(), disk, job, memory[i])
			operations[i], elapsed[i] = r.Operations, r.Elapsed
			return err
		})
	}
	check.NoError(b, group.Wait())
	var total float64
	for _, n := range operations {
		total += float64(n)
	}
	return total / slices.Max(elapsed).Seconds(), float64(slices.Min(operations)) * float64(len(disks)) / total
}

func BenchmarkPathSessions(b *testing.B) {
	disks := logIn(b, 64)
	for _, w := range []work{small, large} {
		var shares table.Rounds
		compare(b, table.Row{Work: "64 sessions: " + w.String(), Peer: "one session", Goal: 0.7}, func() float64 {
			iops, fairness := w.together(b, disks)
			shares = append(shares, fairness)
			return iops
		}, func() float64 {
			iops, _ := w.together(b, disks[:1])
			return iops
		})
		table.Note(b, "The slowest of 64 sessions gets %v of their mean, with a %v.", shares, w)
	}
}
