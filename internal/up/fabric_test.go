package up

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

var (
	first  = fakefabric.Node{LID: 3, GUID: 0x33, IOC: 0xa00}
	second = fakefabric.Node{LID: 4, GUID: 0x44, IOC: 0xb00}
	third  = fakefabric.Node{LID: 5, GUID: 0x55, IOC: 0xc00}
)

// node is a machine with one InfiniBand port, on a subnet whose SA knows three targets.
type node struct {
	*fakesys.Kernel
	fakefabric.Subnet
	t *testing.T

	mu      sync.Mutex
	log     bytes.Buffer
	nextLID mad.LID
}

func (n *node) Write(b []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.log.Write(b)
}

func (n *node) logged(text string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return strings.Count(n.log.String(), text)
}

func onFabric(t *testing.T, test func(*testing.T, *node), served ...fakefabric.Node) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(t.TempDir())}, t: t, nextLID: 100}
		n.SA(t, 1, first, second, third)
		for _, target := range served {
			n.Serve(t, target)
		}
		n.setPort()
		defer func() { t.Log(n.log.String()) }()
		test(t, n)
	})
}

func (n *node) setPort(items ...string) {
	check.NoError(n.t, n.AddPort(ibsrp.Port{Device: "mlx5_0", Number: 1}, 11, fakefabric.Node{GUID: 0x11}.GID(), items...))
}

func (n *node) machine(text string, set ...string) *Reconciler {
	return n.machineOf("config.yaml", text, set...)
}

func (n *node) machineOf(name, text string, set ...string) *Reconciler {
	root, ports := string(n.Tree), new(localport.Shared)
	file := filepath.Join(root, name)
	check.NoError(n.t, os.WriteFile(file, []byte(text), 0o600))
	cfg, err := config.Load(config.Sources{File: file, Set: set})
	check.NoError(n.t, err)
	return &Reconciler{
		Config: cfg, Desired: DesiredBy(cfg, file), Root: root, RunDir: filepath.Join(root, "run"),
		Console: n, NewHost: func(log io.Writer) (*attach.Host, error) {
			return attach.NewHost(cfg, attach.Env{
				Driver: n.Driver(), Shared: ports, Log: zerolog.New(log),
				Daemon: client.Client{Dir: rundir.Dir(filepath.Join(root, "run")), Supervised: true},
				OpenPort: func(umad.Info, mad.GID) (localport.Device, error) {
					n.mu.Lock()
					defer n.mu.Unlock()
					n.nextLID++ // umad gives each opener its own answers, and the fake each LID
					return n.Port(n.nextLID), nil
				},
			})
		},
	}
}

func (n *node) up(text string, set ...string) {
	n.t.Helper()
	_, err := n.try(n.machine(text, set...))
	check.NoError(n.t, err)
}

// try returns the steps of an up, and its verdict.
func (n *node) try(m *Reconciler) ([]Step, error) {
	n.t.Helper()
	ctx, cancel := errcode.WithTimeout(n.t.Context(), m.Config.Timeout)
	defer cancel()
	steps, err := m.Up(ctx)
	check.NoError(n.t, err)
	return steps, m.Verdict(steps)
}

// follow runs a daemon until the result is called.
func (n *node) follow(m *Reconciler) (stop func()) {
	ctx, cancel := context.WithCancel(n.t.Context())
	var following sync.WaitGroup
	following.Go(func() { m.Reconcile(ctx, func([]Step) {}) })
	return func() {
		cancel()
		following.Wait()
	}
}

func (n *node) wantSessions(controllers ...mad.GUID) {
	n.t.Helper()
	sessions, err := n.Driver().Sessions()
	check.NoError(n.t, err)
	got, want := make(map[mad.GUID]int), make(map[mad.GUID]int)
	for _, s := range sessions {
		got[s.IOCGUID]++
	}
	for _, guid := range controllers {
		want[guid]++
	}
	check.DeepEqual(n.t, got, want)
}

func TestLogsInOnlyToWhatIsNamedOrAllowed(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.up("deny: [{ioc_guid: c00}]")
		n.wantSessions()
		const file = "targets: [0000000000000a00]\nallow: [{ioc_guid: b00, queue_size: 9}]"
		steps, err := n.machine(file).Plan(t.Context())
		check.That(t, err == nil && len(steps) == 3 && steps[1].Action == LogIn && steps[2].Action == Skip &&
			len(n.Lines()) == 0, "got %+v, %v", steps, err)
		n.up(file)
		n.wantSessions(0xa00, 0xb00)
		check.Equal(t, strings.Count(strings.Join(n.Lines(), " "), "service_id=0000000000000b02,queue_size=9"), 1)
		check.Equal(t, n.logged("skipping id_ext 0000000000000c01"), 1)

		check.NoError(t, n.Put("", "rules.conf d ioc_guid=b00"))
		n.up("rules: rules.conf")
		n.wantSessions(0xa00, 0xc00)
		check.Equal(t, n.logged("rules.conf:1 denies it"), 1)
	}, first, second, third)
}

func TestWaitsForThePortTheSMAndTheTarget(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.setPort("state 1: DOWN", "phys_state 2: Polling")
		var done sync.WaitGroup
		done.Go(func() {
			time.Sleep(10 * time.Second)
			n.setPort("state 2: INIT", "sm_lid 0x0")
			time.Sleep(10 * time.Second)
			n.setPort()
			time.Sleep(20 * time.Second)
			n.Serve(t, first)
		})
		n.up("targets: [0000000000000a00]")
		done.Wait()
		n.wantSessions(0xa00)
		for _, phase := range []string{umad.ErrDown.Error(), umad.ErrNoSM.Error(), "has no controller"} {
			check.That(t, n.logged(phase) == 1, "%q is logged %d times", phase, n.logged(phase))
		}
	}, second, third)
}

func TestDownLeavesOthersSessions(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		check.NoError(t, n.Store(t.Context(), "srp-mlx5_0-1/add_target",
			"id_ext=0000000000000a01,ioc_guid=0000000000000a00,dgid="+first.GID().String()+
				",pkey=ffff,service_id=0000000000000a02"))
		const file = "targets: [0000000000000a00]\nallow: all"
		n.up(file)
		n.wantSessions(0xa00, 0xb00, 0xc00)
		steps, err := n.machine(file).Down(t.Context(), false, false)
		check.That(t, err == nil && len(steps) == 3 && steps[2].Action == Skip, "got %+v, %v", steps, err)
		n.wantSessions(0xa00)
	}, first, second, third)
}

func TestFollowAttachesWhatAppearsAndRespectsAHold(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		m := n.machine("allow: [{ioc_guid: a00}, {ioc_guid: b00}]\ndiscovery.rescan: 10s")
		ctx := t.Context()
		defer n.follow(m)()
		time.Sleep(30 * time.Second)
		n.wantSessions(0xa00)

		logOut := func(held bool) {
			check.NoError(t, m.withHost(func(h *attach.Host) error {
				all, err := h.Attached(ctx)
				check.NoError(t, SuppressedIn(m.RunDir).Set(all[0].Key(), held))
				h.Logout(ctx, all, true)
				return err
			}))
		}
		logOut(false) // as when the adapter is reset
		time.Sleep(30 * time.Second)
		n.wantSessions(0xa00)
		logOut(true)
		n.Serve(t, second)
		time.Sleep(30 * time.Second)
		n.wantSessions(0xb00)
		check.Equal(t, n.logged("no rule allows it"), 1)
	}, first, third)
}
