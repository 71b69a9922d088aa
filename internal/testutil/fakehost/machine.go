// Package fakehost gives tests an [attach.Host] on a fake InfiniBand fabric, or beside the embedded target.
package fakehost

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

const (
	// Controller is the GUID of the controller behind Left and Right.
	Controller = "0000000000000a00"
	// Stated is a TARGET that reaches Left without discovery.
	Stated = "id_ext=a01,ioc_guid=a00,dgid=fe80::33,service_id=a02"
	// OnePort is the setting that leaves only the first local port.
	OnePort = "via=mlx5_0:1"
)

// Left and Right are two ports of one target, and Other is another target.
var (
	Left  = fakefabric.Node{LID: 3, GUID: 0x33, IOC: 0xa00, PKeys: []mad.PKey{0x8001}}
	Right = fakefabric.Node{LID: 4, GUID: 0x44, IOC: 0xa00}
	Other = fakefabric.Node{LID: 5, GUID: 0x55, IOC: 0xb00}
)

// Machine has the ports mlx5_0:1 and mlx5_0:2, at LIDs 11 and 12 of one subnet.
type Machine struct {
	*fakesys.Kernel
	fakefabric.Subnet
	Log bytes.Buffer
	// Neighbour is the LID that stands for every IP address, when a port on Ethernet sends a datagram.
	Neighbour mad.LID
	// Unplugged is an IP address that such datagrams do not reach.
	Unplugged netip.Addr
	// Knock, if set, stands in for the hosts that srpinit's own RoCE knocks at.
	Knock func(ctx context.Context, l localport.Link, pkey mad.PKey) error
	// NewDialer, if set, gives the machine verbs. NoUmad keeps its user from the management datagrams.
	NewDialer func(local netip.Addr, cfg verbs.Config) localport.Dialer
	NoUmad    bool
	// Memlock is the limit in bytes, if there is one.
	Memlock int64
	// RunDir is the daemon's directory, if it has one.
	RunDir string

	ethernetPorts atomic.Uint32
	// logWriter is the one lock on Log for all the machine's hosts.
	logWriter io.Writer
	logOnce   sync.Once
}

// Run calls test in a synctest bubble, with a machine whose subnet has these target ports.
func Run(t *testing.T, test func(*testing.T, *Machine), nodes ...fakefabric.Node) {
	synctest.Test(t, func(t *testing.T) {
		m := &Machine{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(t.TempDir())}}
		m.SA(t, 1, nodes...)
		for _, n := range nodes {
			m.Serve(t, n)
		}
		m.SetPort(t, 1)
		m.SetPort(t, 2)
		test(t, m)
	})
}

// SetPort writes a local port to sysfs. Each item, "NAME VALUE", overrides an attribute.
func (m *Machine) SetPort(t *testing.T, number int, items ...string) {
	gid := fakefabric.Node{GUID: 0x10 + mad.GUID(number)}.GID()
	check.NoError(t, m.AddPort(ibsrp.Port{Device: "mlx5_0", Number: number}, mad.LID(10+number), gid, items...))
}

// Host returns a host with these tunables, each KEY=VALUE. It is closed when the test ends.
func (m *Machine) Host(t *testing.T, set ...string) *attach.Host {
	cfg, err := config.Load(config.Sources{Set: set})
	check.NoError(t, err)
	cfg.Verbs.Disabled = cfg.Verbs.Disabled || verbs.Built && m.NewDialer == nil // it must not use real adapters
	m.logOnce.Do(func() { m.logWriter = zerolog.SyncWriter(&m.Log) })
	h, err := attach.NewHost(cfg, attach.Env{
		Driver: m.Driver(), Log: zerolog.New(m.logWriter), Knock: m.Knock, NewDialer: m.NewDialer,
		Daemon: client.Client{Dir: rundir.Dir(m.RunDir), Log: io.Discard},
		CheckMemlock: func(need int64) error {
			if m.Memlock != 0 && need > m.Memlock {
				return &verbs.MemlockError{Limit: m.Memlock, Need: need}
			}
			return nil
		},
		OpenPort: func(info umad.Info, _ mad.GID) (localport.Device, error) {
			if m.NoUmad {
				return nil, fs.ErrPermission
			}
			if info.RoCE {
				lid := ethernetLID + mad.LID(m.ethernetPorts.Add(1))
				return &ethernetPort{Port: m.Port(lid), neighbour: m.Neighbour, unplugged: m.Unplugged}, nil
			}
			return m.Port(info.LID), nil
		},
	})
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, h.Close()) })
	return h
}

// Each open port on Ethernet has a LID of its own above ethernetLID, so that it gets only its own replies.
const ethernetLID = 99

// ethernetPort sends all its datagrams to one neighbour.
type ethernetPort struct {
	*fakefabric.Port
	neighbour mad.LID
	unplugged netip.Addr
	asked     atomic.Pointer[mad.Addr]
}

func (p *ethernetPort) Send(to mad.Addr, b []byte, wait time.Duration) error {
	if netip.AddrFrom16(to.GID).Unmap() == p.unplugged {
		return nil
	}
	p.asked.Store(&to)
	return p.Port.Send(mad.Addr{LID: p.neighbour}, b, wait)
}

func (p *ethernetPort) Recv(b []byte) (int, mad.Addr, error) {
	n, from, err := p.Port.Recv(b)
	if err == nil {
		from = *p.asked.Load()
	}
	return n, from, err
}

// Login attaches one TARGET through a new host.
func (m *Machine) Login(t *testing.T, target string, o resolve.Options, set ...string) ([]backend.Attachment, []error) {
	parsed, err := config.ParseTarget(target)
	check.NoError(t, err)
	return m.Host(t, set...).Attach(t.Context(), []config.Target{parsed}, o, backend.AttachOptions{Frontend: backend.Auto})
}

// WantLines checks all that has been written to add_target, sorted.
func (m *Machine) WantLines(t *testing.T, want ...string) {
	t.Helper()
	check.DeepEqual(t, slices.Sorted(slices.Values(m.Lines())), want)
}

// Line returns a write to add_target for Controller, as [Machine.WantLines] takes it.
func Line(port int, dgid, pkey, rest string) string {
	return fmt.Sprintf("srp-mlx5_0-%d "+
		"id_ext=0000000000000a01,ioc_guid=%s,dgid=fe80%028s,pkey=%s,service_id=0000000000000a02%s",
		port, Controller, dgid, pkey, rest)
}

// WantLog checks that the hosts' log has part.
func (m *Machine) WantLog(t *testing.T, part string) {
	t.Helper()
	check.That(t, strings.Contains(m.Log.String(), part), "%q is missing from %s", part, &m.Log)
}
