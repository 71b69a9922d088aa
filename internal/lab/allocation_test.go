//go:build lab

package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

const countedIOs = 8192

// countAllocations serves a ublk device in the client, and prints its allocations for an fio job that
// follows one like it.
func countAllocations() (err error) {
	ctx := context.Background()
	endpoint, err := roce.Open(netip.MustParseAddr("192.0.2.3"), roce.Config{})
	if err != nil {
		return err
	}
	defer endpoint.Close()
	conn, err := login.Dial(ctx, endpoint.CM(), login.Identity{GUID: 1}, realTarget, login.Config{})
	if err != nil {
		return err
	}
	s := session.New(conn, session.Config{})
	defer s.Close()
	luns, err := s.LUNs(ctx)
	err = errors.Join(err, ublk.Load(ctx))
	if err != nil {
		return err
	}
	info := luns[0].Info()
	device, err := ublk.Create(ctx, ublk.Config{
		Backend: "allocations", Disk: luns[0], Size: info.Size, BlockSize: info.BlockSize, MaxTransfer: info.MaxTransfer,
		Depth: 128, Pool: bufpool.NewBounded(16 << 20),
	})
	if err != nil {
		return err
	}
	defer device.Wait()
	defer func() { err = errors.Join(err, device.Remove()) }()
	job := fmt.Sprintf("--name=mix --filename=%s --allow_file_create=0 --direct=1 --ioengine=libaio --iodepth=32 "+
		"--rw=randrw --bssplit=4k/90:32k/10 --number_ios=%d",
		device.Path(), countedIOs)
	var before, after runtime.MemStats
	for range 2 {
		runtime.ReadMemStats(&before)
		if out, err := exec.CommandContext(ctx, "fio", strings.Fields(job)...).CombinedOutput(); err != nil {
			return fmt.Errorf("fio: %w\n%s", err, out)
		}
		runtime.ReadMemStats(&after)
	}
	fmt.Println(after.Mallocs - before.Mallocs)
	return nil
}

// allocations includes those of starting fio.
func allocations(t testing.TB) (n int) {
	_, err := fmt.Sscan(on(t, "client", roleCommand(t, "allocations")), &n)
	check.NoError(t, err)
	return n
}

func TestUblkDoesNotAllocateForEachIO(t *testing.T) {
	n := allocations(t)
	check.That(t, n < countedIOs/10, "%d allocations for %d I/Os", n, countedIOs)
}

func BenchmarkPathAllocations(b *testing.B) {
	table.Note(b, "A process that serves a ublk device allocates %d times for %d reads and writes, with the start of fio.",
		allocations(b), countedIOs)
}
