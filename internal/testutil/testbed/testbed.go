// Package testbed puts the real stack and the embedded target on a simulated network, for tests.
package testbed

import (
	"crypto/rand"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// The two ends. All IDs differ, unlike those of Linux's target.
var (
	InitiatorIP = netip.MustParseAddr("192.0.2.1")
	TargetIP    = netip.MustParseAddr("192.0.2.2")
	Identity    = login.Identity{GUID: 0x0102030405060708}
	Entry       = login.Target{
		Addr: mad.Addr{GID: TargetIP.As16()}, Service: connection.PortService(target.DefaultPort),
		IOCGUID: 0x1111222233334444, IDExt: 0xaaaabbbbccccdddd, Class: ioc.ClassSRP,
	}
)

// Bed is a network with an initiator's endpoint on it.
type Bed struct {
	simnet.Network
	Initiator *roce.Endpoint
	t         *testing.T
}

// Run runs test on a new bed in a synctest bubble, which fails it if a goroutine is left behind.
func Run(t *testing.T, test func(*testing.T, *Bed)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		b := &Bed{t: t}
		b.Initiator = b.Endpoint(InitiatorIP, roce.Config{})
		test(t, b)
	})
}

// Endpoint adds an endpoint for as long as the test runs.
func (b *Bed) Endpoint(addr netip.Addr, cfg roce.Config) *roce.Endpoint {
	b.t.Helper()
	e, err := roce.New(b.Listen(addr), Identity.GUID, cfg)
	check.NoError(b.t, err)
	b.t.Cleanup(func() { check.NoError(b.t, e.Close()) })
	return e
}

// Serve starts a target at TargetIP. Without controllers in cfg, it serves disks as Entry.
func (b *Bed) Serve(cfg target.Config, disks ...*target.Disk) *target.Target {
	if cfg.Controllers == nil {
		cfg.Controllers = Controllers(disks...)
	}
	served := target.Serve(b.Endpoint(TargetIP, roce.Config{}), cfg)
	b.t.Cleanup(func() { check.NoError(b.t, served.Close()) })
	return served
}

// PortIP returns the address of port i of ServePorts: 192.0.2.2, 192.0.2.12 and so on.
func PortIP(i int) netip.Addr {
	addr := TargetIP.As4()
	addr[3] += byte(10 * i)
	return netip.AddrFrom4(addr)
}

// PortEntry returns Entry at the address of port i.
func PortEntry(i int) login.Target {
	entry := Entry
	entry.Addr.GID = PortIP(i).As16()
	return entry
}

// ServePorts serves disks on n ports that have the same IDs, but know nothing of each other's channels.
// Port i is in the ALUA group i+1.
func (b *Bed) ServePorts(cfg target.Config, n int, disks ...*target.Disk) []*target.Target {
	var ports []*target.Target
	for i := range n {
		cfg.Controllers = PortGroup(uint16(i+1), disks...)
		served := target.Serve(b.Endpoint(PortIP(i), roce.Config{}), cfg)
		b.t.Cleanup(func() { check.NoError(b.t, served.Close()) })
		ports = append(ports, served)
	}
	return ports
}

// Controllers returns one controller that serves disks as Entry.
func Controllers(disks ...*target.Disk) []target.Controller {
	return []target.Controller{{
		Slot: 1, Profile: ib.IOControllerProfile{GUID: Entry.IOCGUID},
		Services: []target.Service{{ID: 0x66, IDExt: Entry.IDExt, Disks: disks}},
	}}
}

// PortGroup is like Controllers, for a port that has ALUA and is in that group.
func PortGroup(group uint16, disks ...*target.Disk) []target.Controller {
	controllers := Controllers(disks...)
	controllers[0].Services[0].PortGroup = group
	return controllers
}

// Settle lets what is on the wire arrive and be answered. Time in a bubble is not real, so this is exact.
func Settle() {
	time.Sleep(100 * simnet.Latency)
	synctest.Wait()
}

// Random returns n random bytes.
func Random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // it never fails
	return b
}

// Disk returns a disk of random data, and a function that reads the file behind it.
func Disk(t testing.TB, size int, options target.DiskOptions) (*target.Disk, func() []byte) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "disk.img")
	check.NoError(t, os.WriteFile(path, Random(size), 0o600))
	d, err := target.OpenDisk(path, options)
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, d.Close()) })
	return d, func() []byte {
		t.Helper()
		stored, err := os.ReadFile(path)
		check.NoError(t, err)
		return stored
	}
}
