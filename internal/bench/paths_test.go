//go:build lab

package bench_test

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/bench"
	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

func openEndpoint(b *testing.B, addr string) *roce.Endpoint {
	endpoint, err := roce.Open(netip.MustParseAddr(addr), roce.Config{})
	check.NoError(b, err)
	b.Cleanup(func() { _ = endpoint.Close() })
	return endpoint
}

// openOver returns one disk over a path to each address.
func openOver(b *testing.B, from *roce.Endpoint, guid mad.GUID, addrs ...string) (d *disk.Disk) {
	group := new(nexus.Group)
	for _, addr := range addrs {
		entry := testbed.Entry
		entry.Addr.GID = netip.MustParseAddr(addr).As16()
		dial := func(ctx context.Context, further bool) (*login.Conn, error) {
			return login.Dial(ctx, from.CM(), login.Identity{GUID: guid}, entry, login.Config{Multichannel: further})
		}
		n, err := nexus.Open(b.Context(), nexus.Config{Dial: dial, Group: group, Recovery: new(nexus.Recovery)})
		check.NoError(b, err)
		b.Cleanup(func() { _ = n.Close() })
		if d == nil {
			found, err := disk.Scan(b.Context(), n, disk.Config{})
			check.NoError(b, err)
			d = disk.New(found[0].Info, disk.Config{})
			b.Cleanup(d.Close)
		}
		_, err = d.AddPath(n, 0)
		check.NoError(b, err)
	}
	check.NoError(b, d.Confirm(b.Context()))
	return d
}

// BenchmarkPathsAddUp compares two paths with one, on loopback. tc limits each to far less than a processor moves.
func BenchmarkPathsAddUp(b *testing.B) {
	const megabits = 400
	ports := []string{"127.0.0.11", "127.0.0.12"}
	served, err := target.OpenDisk(randomFile(b), target.DiskOptions{BlockSize: 512})
	check.NoError(b, err)
	b.Cleanup(func() { _ = served.Close() })
	for _, addr := range ports {
		port := target.Serve(openEndpoint(b, addr), target.Config{Controllers: testbed.Controllers(served)})
		b.Cleanup(func() { _ = port.Close() })
	}
	output(b, "sh", "-ec", labtest.LimitRate("lo", megabits, ports...))
	defer output(b, "tc", "qdisc", "del", "dev", "lo", "root")
	from := openEndpoint(b, "127.0.0.2")
	both, one := openOver(b, from, 1, ports...), openOver(b, from, 2, ports[0])

	for _, direction := range []string{"read", "write"} {
		job := bench.Work{
			Size: fileSize, BlockSize: large.size, Depth: large.depth, Write: direction == "write", Duration: turn,
		}
		rate := func(d *disk.Disk) func() float64 {
			return func() float64 {
				result, err := bench.Run(b.Context(), d, job, job.Memory())
				check.NoError(b, err)
				return result.IOPS()
			}
		}
		name := fmt.Sprintf("two paths of %d Mbit/s: 1 MiB %s at depth %d", megabits, direction, large.depth)
		compare(b, table.Row{Work: name, Peer: "one path", Goal: 1.8}, rate(both), rate(one))
	}
}
