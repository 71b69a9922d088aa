package session_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/redial"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

var portB = netip.MustParseAddr("192.0.2.12")

const arraySize, blockSize = volatile.Size, volatile.BlockSize

// The ALUA groups of the two ports.
const groupA, groupB = 1, 2

// array is one disk behind two target ports that know nothing of each other's channels.
// Like Linux's target, it goes on with a write whose channel has closed, and orders tasks by disk.
type array struct {
	t     *testing.T
	bed   *testbed.Bed
	disk  *volatile.Disk
	tasks sync.WaitGroup

	mu         sync.Mutex
	channels   []*target.Channel
	toldOfLoss map[*target.Channel]bool
	lastWrite  time.Time // when the slowest write will have landed
	swallowed  map[srp.Tag]bool
	slow       time.Duration // for the next immediate write
	swallow    bool          // the next command
	fault      fault
	functions  []srp.Function
	unordered  bool // ORDERED counts as SIMPLE
	deaf       bool // task management goes unanswered
	emulated   bool // the targets delay, order and abort tasks themselves
	unmanaged  bool // they refuse task management
	hosts      byte
}

func newArray(t *testing.T, b *testbed.Bed) *array { return serveArray(t, b, target.Config{}) }

// newEmulatedArray leaves slow writes, ordering and task management to the embedded target.
func newEmulatedArray(t *testing.T, b *testbed.Bed, cfg target.Config) (a *array) {
	cfg.Delay = func(*srp.Cmd) (d time.Duration) {
		a.change(func() {
			d = a.slow
			a.slow = 0
		})
		return d
	}
	a = serveArray(t, b, cfg)
	a.emulated = true
	return a
}

func serveArray(t *testing.T, b *testbed.Bed, cfg target.Config) *array {
	a := &array{
		t: t, bed: b, disk: volatile.New(t),
		swallowed: make(map[srp.Tag]bool), toldOfLoss: make(map[*target.Channel]bool),
	}
	t.Cleanup(a.tasks.Wait)
	cfg.Intercept, cfg.Amend = a.intercept, a.disk.Completed
	for group, addr := range map[uint16]netip.Addr{groupA: testbed.TargetIP, groupB: portB} {
		cfg.Controllers = testbed.PortGroup(group, a.disk.Disk)
		served := target.Serve(b.Endpoint(addr, roce.Config{}), cfg)
		t.Cleanup(func() { _ = served.Close() })
	}
	return a
}

func (a *array) change(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
}

func (a *array) after(d time.Duration, f func()) {
	a.tasks.Go(func() {
		time.Sleep(d)
		f()
	})
}

func (a *array) intercept(ch *target.Channel, iu []byte) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.channels, ch) {
		a.channels = append(a.channels, ch)
	}
	c := &command{ch: ch, iu: bytes.Clone(iu)}
	var request srp.TskMgmt
	if err := request.Parse(iu); err == nil {
		c.Tag = request.Tag
		return a.manage(c, &request)
	}
	if err := c.Parse(iu); err != nil {
		return false
	}
	switch {
	case a.reportPowerOn(c):
	case a.fault != nil && a.fault(c):
	case a.swallow:
		a.swallow = false
		a.swallowed[c.Tag] = true
	case a.emulated:
		return false
	case c.Ordered && !a.unordered && time.Until(a.lastWrite) >= 0:
		a.after(time.Until(a.lastWrite)+time.Microsecond, c.execute)
	case a.slow > 0 && c.Format == srp.FormatImmediate:
		if lands := time.Now().Add(a.slow); lands.After(a.lastWrite) {
			a.lastWrite = lands
		}
		a.after(a.slow, func() {
			a.disk.Store(c.iu[ch.Login.ImmediateOffset:], int64(c.CDB.Extent().LBA)*blockSize)
			a.disk.Completed(&c.Cmd, &srp.Rsp{})
			c.respond(srp.Rsp{})
		})
		a.slow = 0
	default:
		return false
	}
	return true
}

// manage deals with a task management request, and reports whether it has. The array's lock must be held.
func (a *array) manage(c *command, request *srp.TskMgmt) bool {
	a.functions = append(a.functions, request.Function)
	code := srp.ResponseFailed
	switch {
	case a.emulated && !a.unmanaged:
		return false
	case a.emulated:
		code = srp.ResponseUnsupported
	case a.deaf:
		return true
	case a.swallowed[request.Task] || request.Function == srp.LUNReset:
		code = srp.ResponseOK
	}
	return c.respond(srp.Rsp{HasCode: true, Code: code})
}

// reset ends every channel from the target's side.
func (a *array) reset() {
	a.change(func() {
		for _, ch := range a.channels {
			ch.Abort(errors.New("reset"))
		}
		a.channels = nil
	})
}

// losePower drops the disk's cache and ends every channel. Writes that the disk holds still land later.
func (a *array) losePower(random *rand.Rand) {
	synctest.Wait() // so that no command is half done
	a.disk.DropCache(random)
	a.reset()
}

// reportPowerOn raises unit attention 29/01 once on each channel after a power loss.
// Telling only the first would not do, as that report can be lost with its channel.
func (a *array) reportPowerOn(c *command) bool {
	op := c.CDB.Opcode()
	if a.disk.PowerLosses() == 0 || a.toldOfLoss[c.ch] || op == scsi.OpInquiry || op == scsi.OpReportLUNs {
		return false
	}
	a.toldOfLoss[c.ch] = true
	return c.fail(scsi.UnitAttention, scsi.PowerOn)
}

// dialFunc logs in on one of several paths.
type dialFunc = func(ctx context.Context, path int) (*login.Conn, error)

// dialPorts returns a function that logs in from an endpoint to one of the ports.
func dialPorts(from *roce.Endpoint, ports ...netip.Addr) dialFunc {
	return func(ctx context.Context, path int) (*login.Conn, error) {
		entry := testbed.Entry
		entry.Addr.GID = ports[path].As16()
		return login.Dial(ctx, from.CM(), testbed.Identity, entry, login.Config{})
	}
}

// useRedialler makes r log in again on whichever of two paths works.
func useRedialler(r *session.Recovery, dial dialFunc) *redial.Dialer {
	dialer := redial.New(redial.Config{Paths: 2, Dial: dial})
	notify := r.Notify
	r.Redial = dialer.Redial
	r.Notify = func(state session.State, why error) {
		dialer.Notify(state, why)
		if notify != nil {
			notify(state, why)
		}
	}
	return dialer
}

// addHost makes r dial the two ports from a new endpoint, which has a recovering session's timeout.
func (a *array) addHost(r *session.Recovery) {
	endpoint := a.bed.Endpoint(a.nextHost(), roce.Config{PathTimeout: defaults.Silence})
	useRedialler(r, dialPorts(endpoint, testbed.TargetIP, portB))
}

// nextHost returns an address for a further initiator, from 192.0.2.3.
func (a *array) nextHost() netip.Addr {
	a.hosts++
	return netip.AddrFrom4([4]byte{192, 0, 2, 2 + a.hosts})
}

func (a *array) open(cfg session.Config, r session.Recovery) (*session.Session, *session.LUN) {
	a.addHost(&r)
	conn, err := r.Redial(a.t.Context())
	check.NoError(a.t, err)
	s := session.NewRecovering(conn, cfg, r)
	a.t.Cleanup(func() { _ = s.Close() })
	luns, err := s.LUNs(a.t.Context())
	check.NoError(a.t, err)
	return s, luns[0]
}

// resume takes disks over, from a new address.
func (a *array) resume(r session.Recovery, disks ...session.Info) (*session.Session, []*session.LUN) {
	a.addHost(&r)
	s, luns := session.Resume(disks, session.Config{}, r)
	a.t.Cleanup(func() { _ = s.Close() })
	return s, luns
}

// cut drops every datagram to or from some addresses.
func cut(addrs ...netip.Addr) simnet.Fault {
	return func(from, to netip.Addr, _ []byte) []time.Duration {
		if slices.Contains(addrs, from) || slices.Contains(addrs, to) {
			return nil
		}
		return simnet.Pass
	}
}

// holdUp delays all that goes to an address, and drops what comes from it.
func holdUp(addr netip.Addr, d time.Duration) simnet.Fault {
	return func(from, to netip.Addr, datagram []byte) []time.Duration {
		if to == addr {
			return []time.Duration{d}
		}
		return cut(addr)(from, to, datagram)
	}
}
