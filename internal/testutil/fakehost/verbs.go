package fakehost

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Verbs is a machine whose adapters carry userspace sessions to two ports of the embedded target, which has one disk.
type Verbs struct {
	*Machine
	// Low and High are the target's ports. Their controller is random, because claims on port IDs span all the tests.
	Low, High fakefabric.Node
	// Gap is the LUN of the disk on the ports that are served from now on.
	Gap int

	t         *testing.T
	network   simnet.Network
	initiator *roce.Endpoint
	disk      *target.Disk
	served    map[mad.GID]*target.Target
	ports     int // that have ever been served

	mu sync.Mutex
	// addresses has the address on network of each target port, by its GID.
	addresses map[mad.GID]netip.Addr
	cut       map[[2]mad.GID]bool
	dials     int
}

// RunVerbs calls test in a synctest bubble. Both target ports run with cfg.
func RunVerbs(t *testing.T, cfg target.Config, test func(*testing.T, *Verbs)) {
	controller := mad.GUID(rand.Uint64() >> 24 << 8) // its vendor is none with a quirk
	v := &Verbs{
		Low: fakefabric.Node{LID: 3, GUID: 0x33, IOC: controller}, High: fakefabric.Node{LID: 4, GUID: 0x44, IOC: controller},
		served: make(map[mad.GID]*target.Target), addresses: make(map[mad.GID]netip.Addr), cut: make(map[[2]mad.GID]bool),
	}
	Run(t, func(t *testing.T, m *Machine) {
		v.Machine, v.t = m, t
		v.initiator = v.endpoint(testbed.InitiatorIP)
		v.disk, _ = testbed.Disk(t, 1<<20, target.DiskOptions{BlockSize: 512})
		v.ServeAt(v.Low.GID(), cfg)
		v.ServeAt(v.High.GID(), cfg)
		m.NewDialer = func(local netip.Addr, _ verbs.Config) localport.Dialer { return dialer{v, local.As16()} }
		test(t, v)
	}, v.Low, v.High)
}

func (v *Verbs) endpoint(addr netip.Addr) *roce.Endpoint {
	e, err := roce.New(v.network.Listen(addr), 1, roce.Config{})
	check.NoError(v.t, err)
	v.t.Cleanup(func() { check.NoError(v.t, e.Close()) })
	return e
}

// ServeAt gives the target a port at a GID or an IP address. One that was there is stopped, with its sessions.
func (v *Verbs) ServeAt(port mad.GID, cfg target.Config) {
	if old := v.served[port]; old != nil {
		check.NoError(v.t, old.Close())
	}
	cfg.Controllers = []target.Controller{{
		Slot: 1, Profile: ib.IOControllerProfile{GUID: v.Low.IOC},
		Services: []target.Service{{
			ID: ib.ServiceID(v.Low.IOC + 2), IDExt: ioc.Extension(v.Low.IOC + 1),
			Disks: append(make([]*target.Disk, v.Gap), v.disk),
		}},
	}}
	v.ports++
	addr := testbed.PortIP(v.ports)
	served := target.Serve(v.endpoint(addr), cfg)
	v.t.Cleanup(func() { check.NoError(v.t, served.Close()) })
	v.served[port] = served
	v.mu.Lock()
	defer v.mu.Unlock()
	v.addresses[port] = addr
}

// Controller returns the TARGET that needs a scan.
func (v *Verbs) Controller() string { return v.Low.IOC.String() }

// IDs returns the start of an add_target line.
func (v *Verbs) IDs() string { return fmt.Sprintf("id_ext=%v,ioc_guid=%v", v.Low.IOC+1, v.Low.IOC) }

// Stated returns the add_target line of a target port.
func (v *Verbs) Stated(port fakefabric.Node) string {
	return fmt.Sprintf("%s,dgid=%v,pkey=ffff,service_id=%v", v.IDs(), port.GID(), port.IOC+2)
}

// Cut says whether new connections fail between the local port with a number and a target port.
func (v *Verbs) Cut(local int, port fakefabric.Node, cut bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.cut[[2]mad.GID{fakefabric.Node{GUID: 0x10 + mad.GUID(local)}.GID(), port.GID()}] = cut
}

// Dials counts the connections that have been asked of the adapters.
func (v *Verbs) Dials() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.dials
}

type dialer struct {
	v     *Verbs
	local mad.GID
}

func (dialer) Windows() bool { return true }

func (d dialer) Dial(
	ctx context.Context, to mad.Addr, service connection.ServiceID, private []byte,
) (*connection.Conn, []byte, error) {
	d.v.mu.Lock()
	d.v.dials++
	addr, cut := d.v.addresses[to.GID], d.v.cut[[2]mad.GID{d.local, to.GID}]
	d.v.mu.Unlock()
	if cut || !addr.IsValid() {
		return nil, nil, fmt.Errorf("%w: no path", connection.ErrTimeout)
	}
	return d.v.initiator.CM().Dial(ctx, mad.Addr{GID: addr.As16()}, service, private)
}
