package srpinit_test

import (
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"sync"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

const diskSize = 1 << 20

// array is a controller with two disks, whose ports are embedded targets on loopback.
// Its GUID is random, because claims on port IDs span all the tests on this machine.
type array struct {
	t     check.Cleaner
	guid  mad.GUID
	disks []*target.Disk
	files []string
}

func newArray(t check.Cleaner) *array {
	dir, err := os.MkdirTemp("", "srpinit")
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, os.RemoveAll(dir)) })
	a := &array{t: t, guid: mad.GUID(rand.Uint64())}
	for _, name := range []string{"lun0", "lun1"} {
		file := filepath.Join(dir, name)
		check.NoError(t, os.WriteFile(file, make([]byte, diskSize), 0o600))
		disk, err := target.OpenDisk(file, target.DiskOptions{BlockSize: 512})
		check.NoError(t, err)
		t.Cleanup(func() { check.NoError(t, disk.Close()) })
		a.disks = append(a.disks, disk)
		a.files = append(a.files, file)
	}
	return a
}

// port is one address of an array.
type port struct {
	*target.Target
	addr netip.Addr
	name string // as a TARGET
	stop func()
}

// freeAddr returns an address of loopback on which nothing listens.
func freeAddr(t check.T) netip.Addr {
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	return addr
}

func (a *array) serve() *port { return a.serveAt(freeAddr(a.t), target.Config{}) }

func (a *array) serveAt(addr netip.Addr, cfg target.Config) *port {
	endpoint, err := roce.Open(addr, roce.Config{})
	check.NoError(a.t, err)
	cfg.Controllers = []target.Controller{{
		Slot: 1, Profile: ib.IOControllerProfile{GUID: a.guid},
		Services: []target.Service{{ID: 1, IDExt: 1, Disks: a.disks, PortGroup: 1}},
	}}
	p := &port{Target: target.Serve(endpoint, cfg), addr: addr, name: addr.String() + ":5555"}
	p.stop = sync.OnceFunc(func() { check.NoError(a.t, p.Close()) })
	a.t.Cleanup(p.stop)
	return p
}

// startTarget serves two disks of 1 MiB, for the examples.
func startTarget() (address string, stop func()) {
	scope := new(check.Scope)
	return newArray(scope).serve().name, scope.Close
}

// startTwoPorts is like startTarget, for a target with two addresses. unplugFirst takes one away.
func startTwoPorts() (addresses []string, unplugFirst, stop func()) {
	scope := new(check.Scope)
	a := newArray(scope)
	first := a.serve()
	second := a.serve()
	return []string{first.name, second.name}, first.stop, scope.Close
}
