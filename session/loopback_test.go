package session_test

import (
	"context"
	"net/netip"
	"os"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

// loopbackAddr returns a random loopback address, so that tests which run together do not share a UDP port.
func loopbackAddr() netip.Addr { return must(roce.Source(netip.MustParseAddr("127.0.0.1"))) }

// startTarget serves a disk of 1 MiB on loopback, for the examples.
func startTarget() (addr netip.Addr, stop func()) { return serveOnLoopback(scsi.AccessOptimized) }

// serveOnLoopback serves one disk of 1 MiB for each state.
func serveOnLoopback(states ...scsi.AccessState) (addr netip.Addr, stop func()) {
	var disks []*target.Disk
	var names []string
	for _, state := range states {
		file := must(os.CreateTemp("", "example"))
		mustSucceed(file.Truncate(1 << 20))
		mustSucceed(file.Close())
		disk := must(target.OpenDisk(file.Name(), target.DiskOptions{BlockSize: 512}))
		disk.SetAccess(groupA, state)
		disks = append(disks, disk)
		names = append(names, file.Name())
	}
	addr = loopbackAddr()
	endpoint := must(roce.Open(addr, roce.Config{}))
	served := target.Serve(endpoint, target.Config{Controllers: testbed.PortGroup(groupA, disks...)})
	return addr, func() {
		mustSucceed(served.Close())
		for i, disk := range disks {
			mustSucceed(disk.Close())
			mustSucceed(os.Remove(names[i]))
		}
	}
}

// startLogins returns a function that logs in to a new target with one disk, for the examples.
func startLogins() (dial func(context.Context) (*login.Conn, error), stop func()) {
	return loginsTo(scsi.AccessOptimized)
}

// startLoginsWithAStandbyLUN is like startLogins, but the target also has a LUN 1, which is on standby.
func startLoginsWithAStandbyLUN() (dial func(context.Context) (*login.Conn, error), stop func()) {
	return loginsTo(scsi.AccessOptimized, scsi.AccessStandby)
}

func loginsTo(states ...scsi.AccessState) (dial func(context.Context) (*login.Conn, error), stop func()) {
	addr, stopTarget := serveOnLoopback(states...)
	endpoint := must(roce.Open(loopbackAddr(), roce.Config{}))
	dial = func(ctx context.Context) (*login.Conn, error) { return dialPorts(endpoint, addr)(ctx, 0) }
	return dial, func() {
		mustSucceed(endpoint.Close())
		stopTarget()
	}
}

func must[T any](v T, err error) T {
	mustSucceed(err)
	return v
}

func mustSucceed(err error) {
	if err != nil {
		panic(err)
	}
}
