package session_test

import (
	"errors"
	"net/netip"
	"os"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
)

// startTarget serves a disk of 1 MiB on loopback, for the example.
func startTarget() (addr netip.Addr, stop func()) {
	file := must(os.CreateTemp("", "example"))
	must(0, errors.Join(file.Truncate(1<<20), file.Close()))
	disk := must(target.OpenDisk(file.Name(), target.DiskOptions{BlockSize: 512}))
	addr = must(roce.Source(netip.MustParseAddr("127.0.0.1")))
	served := target.Serve(must(roce.Open(addr, roce.Config{})), target.Config{Controllers: testbed.Controllers(disk)})
	return addr, func() { must(0, errors.Join(served.Close(), disk.Close(), os.Remove(file.Name()))) }
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
