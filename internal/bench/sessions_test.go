//go:build lab

package bench_test

import (
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/bench"
	"github.com/srpinit/srpinit/internal/check"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// logIn starts a target, and opens sessions to it from one socket, as the service does.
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
		conn, err := login.Dial(b.Context(), endpoint.CM(), login.Identity{GUID: mad.GUID(1 + i)}, target, login.Config{})
		check.NoError(b, err)
		s := session.New(conn, session.Config{})
		b.Cleanup(func() { _ = s.Close() })
		luns, err := s.LUNs(b.Context())
		check.NoError(b, err)
		disks = append(disks, luns[0])
	}
	return disks
}

// together returns the sum of the disks' IOPS, and the slowest one's share of their mean.
func (w work) together(b *testing.B, disks []*session.LUN) (iops, fairness float64) {
	operations, elapsed := make([]int64, len(disks)), make([]time.Duration, len(disks))
	var group errgroup.Group
	for i, disk := range disks {
		group.Go(func() error {
			r, err := bench.Run(b.Context(), disk, bench.Work{Size: fileSize, BlockSize: w.size, Depth: w.depth, Random: w.random, Duration: seconds * time.Second})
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

func BenchmarkSessions(b *testing.B) {
	disks := logIn(b, 64)
	for _, w := range []work{{4 << 10, 32, true}, large} {
		b.Run(fmt.Sprintf("%dKiB_depth%d", w.size>>10, w.depth), func(b *testing.B) {
			var shares []float64
			compare(b, "64-IOPS", func() float64 {
				iops, fairness := w.together(b, disks)
				shares = append(shares, fairness)
				return iops
			}, "1-IOPS", func() float64 { iops, _ := w.together(b, disks[:1]); return iops })
			b.ReportMetric(median(shares), "slowest/mean")
		})
	}
}

// BenchmarkOverhead counts the initiator's allocations under load, and its processor time without.
func BenchmarkOverhead(b *testing.B) {
	disks := logIn(b, 1)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	iops, _ := work{4 << 10, 32, true}.together(b, disks)
	runtime.ReadMemStats(&after)
	b.ReportMetric(float64(after.Mallocs-before.Mallocs)/(iops*seconds), "allocs/IO")

	used := func() time.Duration {
		var usage unix.Rusage
		check.NoError(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	const idle = 10 * time.Second
	began := used()
	time.Sleep(idle)
	b.ReportMetric(100*float64(used()-began)/float64(idle), "idle-%CPU")
	b.ReportMetric(0, "ns/op")
}
