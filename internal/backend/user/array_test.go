package user_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// port is one address of an array on loopback, with faults that a test can switch on.
type port struct {
	net.PacketConn
	address string
	served  *target.Target

	silent, losesLargeIn, losesLargeOut atomic.Bool
	// poweredOn makes the next command on any channel report that.
	poweredOn atomic.Bool
	// refusal, unless it is zero, answers each login. With onlyFurther, it answers only those for a further channel.
	refusal     atomic.Uint32
	onlyFurther atomic.Bool
	// logins counts all requests, and evicting those that close other channels.
	logins, evicting atomic.Int64
	channel          atomic.Pointer[target.Channel] // the last one that has described a disk
}

const largePacket = 1500

func (p *port) WriteTo(b []byte, addr net.Addr) (int, error) {
	if p.silent.Load() || p.losesLargeOut.Load() && len(b) > largePacket {
		return len(b), nil
	}
	return p.PacketConn.WriteTo(b, addr)
}

func (p *port) ReadFrom(b []byte) (int, net.Addr, error) {
	for {
		n, addr, err := p.PacketConn.ReadFrom(b)
		lost := p.silent.Load() || p.losesLargeIn.Load() && n > largePacket
		if err != nil || !lost {
			return n, addr, err
		}
	}
}

func (p *port) screen(req *srp.LoginReq) *connection.RejectError {
	p.logins.Add(1)
	if !req.Multichannel {
		p.evicting.Add(1)
	}
	if reason := p.refusal.Load(); reason != 0 && (req.Multichannel || !p.onlyFurther.Load()) {
		return target.Refusal(req, srp.RejectReason(reason))
	}
	return nil
}

func (p *port) intercept(ch *target.Channel, iu []byte) bool {
	var cmd srp.Cmd
	if cmd.Parse(iu) != nil {
		return false
	}
	if cmd.CDB.Opcode() == scsi.OpModeSense6 { // no probe sends that
		p.channel.Store(ch)
	}
	if cmd.CDB.Opcode() == scsi.OpInquiry || !p.poweredOn.Swap(false) {
		return false
	}
	sense := scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOn}
	rsp := srp.Rsp{Tag: cmd.Tag, Credits: 1, Status: scsi.CheckCondition, Sense: sense.Append(nil)}
	return ch.Send(rsp.Append(nil), nil) == nil
}

func (p *port) refuse(reason srp.RejectReason) { p.refusal.Store(uint32(reason)) }

func (p *port) disconnect() { p.channel.Load().Abort(net.ErrClosed) }

// array is a target without a barrier, with one disk behind several ports, and an initiator for it.
type array struct {
	t        *testing.T
	disk     *target.Disk
	contents func() []byte
	ports    []*port
	emulate  target.Emulation
	backend  *user.Backend

	mu  sync.Mutex
	log bytes.Buffer
}

// newArray starts that many ports. Each has a port group of its own, counted from 1.
func newArray(t *testing.T, ports int, settings ...string) *array {
	t.Parallel()
	a := &array{t: t, emulate: target.SeparateTaskSets}
	a.disk, a.contents = testbed.Disk(t, 1<<20, target.DiskOptions{BlockSize: 512})
	for range ports {
		a.addPort(a.disk)
	}
	machine := fakehost.Machine{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(t.TempDir())}}
	// Claims on port IDs span all the tests on this machine.
	guid := fmt.Sprintf("initiator_guid=%x", rand.Uint64())
	settings = append(settings, guid, "cm.attempts=6", "path.timeout=2s", "recovery.packet_lifetime=1ms")
	a.backend = machine.Host(t, settings...).User
	a.backend.Drains = resolve.DrainsIn(t.TempDir())
	check.NoError(t, os.MkdirAll(string(a.backend.Drains), 0o700))
	return a
}

func (a *array) addPort(disk *target.Disk) *port {
	return a.serve(testbed.PortGroup(uint16(len(a.ports)+1), disk))
}

// addService adds a port with other port IDs than the first.
func (a *array) addService(controller mad.GUID, disks ...*target.Disk) *port {
	controllers := testbed.PortGroup(uint16(len(a.ports)+1), disks...)
	controllers[0].Profile.GUID = controller
	controllers[0].Services[0].IDExt += ioc.Extension(len(a.ports))
	return a.serve(controllers)
}

func (a *array) serve(controllers []target.Controller) *port {
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(a.t, err)
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, ib.RoCEPort)))
	check.NoError(a.t, err)
	p := &port{PacketConn: udp, address: netip.AddrPortFrom(addr, target.DefaultPort).String()}
	endpoint, err := roce.New(p, testbed.Identity.GUID, roce.Config{MTU: 4096})
	check.NoError(a.t, err)
	a.ports = append(a.ports, p)
	p.served = target.Serve(endpoint, target.Config{
		Controllers: controllers, Emulate: a.emulate, Vendor: "ACME",
		Screen: p.screen, Intercept: p.intercept,
	})
	a.t.Cleanup(func() { check.NoError(a.t, p.served.Close()) })
	return p
}

// Write takes a line of the log.
func (a *array) Write(line []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.log.Write(line)
}

func (a *array) logged(text string) int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return strings.Count(a.log.String(), text)
}

func (a *array) recovery() user.RecoveryOptions {
	return user.RecoveryOptions{Recover: true, Persist: true, Log: zerolog.New(a)}
}

// open logs in with all ports as paths.
func (a *array) open(ro user.RecoveryOptions) *user.Session {
	a.t.Helper()
	sessions, failures := a.login(ro)
	check.That(a.t, len(sessions) == 1, "got %d sessions: %v", len(sessions), errors.Join(failures...))
	a.awaitLogins(sessions[0])
	return sessions[0]
}

// awaitLogins waits for what a login waits only briefly for.
func (a *array) awaitLogins(s *user.Session) {
	await(a.t, "the first logins", func() bool {
		return !slices.ContainsFunc(s.Attachment().PathStates, func(p backend.PathState) bool {
			return p.Reason == "it has not answered yet"
		})
	})
}

// login names all ports.
func (a *array) login(ro user.RecoveryOptions) ([]*user.Session, []error) {
	var targets []config.Target
	for _, p := range a.ports {
		targets = append(targets, fakehost.Parse(a.t, p.address)...)
	}
	sessions, failures := a.backend.Login(a.t.Context(), targets, resolve.Options{}, ro)
	for _, s := range sessions {
		a.t.Cleanup(func() { _ = s.Close() })
	}
	return sessions, failures
}

// writers keep writing to a disk, each to a place of its own.
type writers struct {
	stop  context.CancelFunc
	group errgroup.Group
	last  [8][]byte
}

func startWriters(t *testing.T, d *user.Disk) *writers {
	const size = 8 << 10
	w := new(writers)
	ctx, stop := context.WithCancel(t.Context())
	w.stop = stop
	for i := range w.last {
		w.group.Go(func() (err error) {
			for err == nil && (ctx.Err() == nil || w.last[i] == nil) {
				w.last[i] = testbed.Random(size)
				_, err = d.WriteAt(w.last[i], int64(i*size))
			}
			return err
		})
	}
	return w
}

// finish asserts that no write has failed, and that the last of each writer is stored.
func (w *writers) finish(t *testing.T, contents func() []byte) {
	t.Helper()
	w.stop()
	check.NoError(t, w.group.Wait())
	check.That(t, bytes.HasPrefix(contents(), bytes.Join(w.last[:], nil)), "a write was lost")
}

// awaitWrites waits for further writes on each of some paths.
func awaitWrites(t *testing.T, d *user.Disk, paths ...int) {
	t.Helper()
	before := d.IO()
	for _, i := range paths {
		await(t, fmt.Sprint("writes on path ", i), func() bool { return d.IO()[i].Writes > before[i].Writes+16 })
	}
}

// drain replaces the table of drains.
func (a *array) drain(ports ...*port) {
	var table resolve.DrainTable
	for _, p := range ports {
		table = append(table, resolve.Drain{Port: p.address, Since: time.Now()})
	}
	check.NoError(a.t, a.backend.Drains.Write(table))
}

// await polls for a condition.
func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		check.That(t, time.Now().Before(deadline), "gave up waiting for %s", what)
	}
}

func states(a backend.Attachment) string {
	var names []string
	for _, p := range a.PathStates {
		names = append(names, p.State)
	}
	return strings.Join(names, " ")
}

func awaitStates(t *testing.T, s *user.Session, want string) backend.Attachment {
	t.Helper()
	var a backend.Attachment
	await(t, want, func() bool {
		s.CheckPaths(t.Context())
		a = s.Attachment()
		return states(a) == want
	})
	return a
}

func wantText(t *testing.T, text, part string) {
	t.Helper()
	check.That(t, strings.Contains(text, part), "%q is missing from %q", part, text)
}
